package members

import (
	"net/http"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outage"
)

const (
	pingsPerStep = 4
	// IdleStep is for when no request is on hold, and a return need not be found so soon.
	IdleStep = 4 * outage.Step
)

// Recovery looks for the return of the sets that requests want, and then lets those through.
type Recovery struct {
	sets  []*Set
	turn  int // among their hosts that are down
	timer *time.Timer
	brisk bool // the next step is due within outage.Step
}

// Watch includes the set in the steps until the given time, and for as long as requests wait.
func (r *Recovery) Watch(set *Set, until time.Time) {
	registry, queue := set.Source.Registry, set.Source.Queue
	if r.timer == nil {
		r.timer = time.AfterFunc(IdleStep, func() {
			registry.Lock()
			defer registry.Unlock()
			r.step(queue, time.Now())
		})
	}
	if len(r.sets) == 0 || set.Outage.Pacing() && !r.brisk {
		r.brisk = true
		r.timer.Reset(time.Millisecond)
	}
	if set.watchedUntil.IsZero() {
		r.sets = append(r.sets, set)
	}
	if until.After(set.watchedUntil) {
		set.watchedUntil = until
	}
}

func (r *Recovery) step(queue *admission.Queue, now time.Time) {
	held := queue.Count(admission.Restarting)
	var down []*hosts.Host
	widened := false
	r.sets = slices.DeleteFunc(r.sets, func(set *Set) bool {
		set.Sort()
		o, away := &set.Outage, !set.AwaySince.IsZero()
		if o.Pacing() && (held == 0 || !away && !o.Full()) {
			o.EndPacing(now, set.Source.Hold)
		} else if o.Pacing() && !away {
			o.Widen(now)
			widened = widened || !o.Full()
		}
		if !o.Pacing() && (set.Dropped || now.After(set.watchedUntil)) && (!away || queue.Count(admission.Unavailable) == 0) {
			set.watchedUntil = time.Time{}
			return true
		}
		down = append(down, set.lookForReturn(now)...)
		return false
	})
	if widened {
		queue.Dispatch(func(admission.Reason) bool { return false })
	}
	for range min(len(down), pingsPerStep) {
		r.turn = (r.turn + 1) % len(down)
		down[r.turn].Hurry(now)
	}
	r.brisk = held > 0
	if r.brisk {
		r.timer.Reset(outage.Step)
	} else if len(r.sets) > 0 {
		r.timer.Reset(IdleStep)
	}
}

// lookForReturn hurries the set's lookups if requests are on hold, and returns the hosts to try.
func (set *Set) lookForReturn(now time.Time) (down []*hosts.Host) {
	awaited := set.Outage.Pacing() && !set.AwaySince.IsZero()
	if awaited {
		set.HurryLookups(2*outage.Step, now)
	}
	for h := range set.Hosts {
		if h.Down != nil && (awaited || set.Source.Probing.Ping != nil && !h.PerRequest) {
			down = append(down, h)
		}
	}
	return down
}

// Ended implements hosts.Backend.
func (set *Set) Ended(a *hosts.Attempt, status int, now time.Time) {
	if status != 0 {
		set.Outage.NoteResponse(status < http.StatusInternalServerError, a.Start, now, set.Source.Hold)
	}
	if !a.Paced && !set.Outage.Pacing() {
		return
	}
	switch prompt, late := a.Timing(now); {
	case status != 0 && a.Paced:
		set.Outage.NoteAnswer(prompt, late, now)
	case a.Paced && !a.Unreached:
		set.Outage.NoteLoss(now)
	case status != 0 && status < http.StatusBadRequest && prompt && set.Outage.Full():
		set.Outage.NoteRoom()
	case !a.Paced:
		return
	}
	if a.Paced {
		a.Paced = false
		set.Outage.End()
	}
	set.Sort()
	if set.AwaySince.IsZero() && !set.Outage.Full() {
		set.Source.Queue.Dispatch(func(admission.Reason) bool { return set.Outage.Full() })
	}
}
