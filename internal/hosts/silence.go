package hosts

import (
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

const (
	watchInterval = 100 * time.Millisecond
	notAnswering  = "not answering"
	minRescues    = 32 // in each
	// FirstDoubt is the least silence after which a host MayBeFrozen.
	FirstDoubt = 50 * time.Millisecond
)

// Request is what an attempt is made for. It is called with the lock held.
type Request interface {
	// UploadedAt is when its body had all been read, or zero if it has none. ok is false until then.
	UploadedAt() (at time.Time, ok bool)
	// Stuck is called, again and again, while an attempt is overdue at a host that is not answering or has failed a check.
	// It reports whether the request is looking for another upstream.
	Stuck() bool
}

// silence is the attempts that await a host's response. A frozen upstream gives no other sign.
type silence struct {
	awaited    attempts
	answered   attempts // and yet open, since a host can freeze between a header and its body
	givenUp    int      // that were overdue, since its last answer
	watched    bool
	watchTimer *time.Timer
}

// Await has the attempt watched until it is reported. It needs the lock held, and the attempt must not move.
func (a *Attempt) Await(request Request) {
	h := a.Host
	if rules := &h.registry.rules; !rules.HidesFaults && !rules.LearnsLimit || request == nil {
		return
	}
	a.request = request
	h.awaited.add(a)
	if h.watchTimer == nil {
		h.watchTimer = time.AfterFunc(watchInterval, h.watch)
	} else if !h.watched {
		h.watchTimer.Reset(watchInterval)
	}
	h.watched = true
}

// overdue reports whether the attempt has waited far too long, counting from no earlier than since.
func (a *Attempt) overdue(since, now time.Time, least time.Duration) bool {
	waited := min(now.Sub(a.begun), now.Sub(since))
	if a.list == nil || !a.judged.Route.Overdue(waited, least) {
		return false
	}
	uploadedAt, ok := a.request.UploadedAt()
	return ok && a.judged.Route.Overdue(min(waited, now.Sub(uploadedAt)), least)
}

// noteWait tells the attempt's route how long it took, once. A long poll's first request counts too, though it had no route of its own.
func (a *Attempt) noteWait(took time.Duration) {
	switch {
	case a.waitNoted:
	case took >= outlier.MinPatience:
		a.Host.registry.routes.Get(a.route).NoteWait(took)
	default:
		a.judged.Route.NoteWait(took)
	}
	a.waitNoted = true
}

// NoteBodyWait takes how long after its header a body began. A route with quick headers can still be slow.
func (a *Attempt) NoteBodyWait(took time.Duration) {
	if r := a.Host.registry; took >= outlier.MinPatience {
		r.Lock()
		defer r.Unlock()
		r.routes.Get(a.route).NoteWait(took)
	}
}

// noteLongWaits learns that a route is slow before its requests end, which a long poll's may not for minutes.
func (h *Host) noteLongWaits(now time.Time) {
	for a := h.awaited.oldest; a != nil && h.Record.Outwaited(now.Sub(a.begun), now); a = a.newer {
		if a.waitNoted {
			continue
		}
		if uploadedAt, ok := a.request.UploadedAt(); ok && h.Record.Outwaited(now.Sub(uploadedAt), now) {
			a.noteWait(now.Sub(a.begun))
		}
	}
}

// noteSilence takes an attempt's result, before it ends.
func (a *Attempt) noteSilence(err *outcome.Error, now time.Time) {
	switch h := a.Host; {
	case err == nil:
		h.Record.NoteAnswer(now)
		h.givenUp = 0
		if h.Ejection.Cause == outlier.Silent {
			h.restore(now)
			h.review(now)
		}
	case a.overdue(h.Record.AnsweredAt, now, outlier.MinPatience):
		h.givenUp++
	}
}

func (h *Host) watch() {
	h.registry.Lock()
	defer h.registry.Unlock()
	now := time.Now()
	if h.registry.rules.LearnsLimit {
		h.expirePlaces(now)
	}
	h.reviewLimit(now)
	h.watched = h.awaited.oldest != nil || h.answered.oldest != nil || h.limited
	if h.watched {
		h.watchTimer.Reset(watchInterval)
	}
	if h.registry.rules.HidesFaults {
		h.watchSilence(now)
	}
}

func (h *Host) watchSilence(now time.Time) {
	h.noteLongWaits(now)
	silent := h.hasOverdue(outlier.OverdueRequests, outlier.MinPatience, now)
	if silent && h.registry.rules.EjectUnreachable && !h.Ejection.Cause.Down() {
		h.Ejection.Begin(outlier.Silent, notAnswering, now)
		h.review(now)
	}
	failed := h.shown.State == Unhealthy
	// A few go at a time, so that a queue at their peer shows before the rest do.
	left := max(minRescues, h.Load/20)
	for _, a := range []*Attempt{h.answered.oldest, h.awaited.oldest} {
		for ; a != nil && left > 0 && (silent || failed); a = a.newer {
			if (silent || a.begun.Before(h.shown.Since)) && a.overdue(a.begun, now, outlier.MinPatience) &&
				h.registry.routes.MayRescue(a.judged.Route, a.begun, now) && a.request.Stuck() {
				left--
			}
		}
	}
}

// BeginRescue counts a rescue of the stuck attempt, if one may go now. It needs the lock held.
func (a *Attempt) BeginRescue(now time.Time) bool {
	return a.Host.registry.routes.BeginRescue(a.judged.Route, a.begun, now)
}

// UndoRescue follows BeginRescue if there was no upstream for it. It needs the lock held.
func (a *Attempt) UndoRescue() { a.Host.registry.routes.UndoRescue(a.judged.Route) }

// EndRescue takes how a rescue ended, unless it was cancelled.
func (a *Attempt) EndRescue(err *outcome.Error, now time.Time) {
	a.Host.registry.Lock()
	defer a.Host.registry.Unlock()
	switch {
	case err == nil:
		a.Host.registry.routes.NoteRescueAnswer(a.judged.Route, now.Sub(a.begun), now)
	case err.Class != outcome.Timeout: // after which a worker may still be at it
		a.UndoRescue()
	}
}

// MayBeFrozen reports whether the host will be ejected as not answering, unless it answers soon.
func (h *Host) MayBeFrozen(now time.Time) bool {
	rules := &h.registry.rules
	return h.awaited.oldest != nil && rules.HidesFaults && rules.EjectUnreachable && h.Ejection.Cause == outlier.None && h.hasOverdue(outlier.OverdueRequests, FirstDoubt, now)
}

// Stalled reports whether even one request is overdue here.
func (h *Host) Stalled(now time.Time) bool { return h.hasOverdue(1, outlier.MinPatience, now) }

// hasOverdue reports whether n attempts have waited for at least that long since the host's last answer.
func (h *Host) hasOverdue(n int, least time.Duration, now time.Time) bool {
	overdue, answeredAt := h.givenUp, h.Record.AnsweredAt
	for a := h.awaited.oldest; a != nil && overdue < n && now.Sub(answeredAt) >= least; a = a.newer {
		if a.overdue(answeredAt, now, least) {
			overdue++
		}
	}
	return overdue >= n
}

// Quick reports whether the route with that key is known to be answered promptly.
func (r *Registry) Quick(route uint64) bool { return r.routes.Peek(route).Quick() }
