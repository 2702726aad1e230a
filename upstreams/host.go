package upstreams

import (
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wire"
)

const keptChanges = 10

// State is an upstream's state, or, for the last three, news of its pool.
type State string

// The states. Each is also the name of the event that announces it.
const (
	Healthy   State = "healthy"
	Unhealthy State = "unhealthy"
	NotReady  State = "not_ready"
	Ejected   State = "ejected"
	Draining  State = "draining"
	Drained   State = "drained"

	FailingOpen   State = "failing_open"
	FailOpenEnded State = "fail_open_ended"
	LookupFailed  State = "lookup_failed"
)

// States lists the states that an upstream can be in.
var States = []State{Healthy, Unhealthy, NotReady, Ejected, Draining, Drained}

// Change is a change of state.
type Change struct {
	At       time.Time `json:"at"`
	State    State     `json:"state"`
	Reason   string    `json:"reason,omitempty"`
	Previous State     `json:"-"`
	Address  string    `json:"-"` // "" for news of the pool
}

// Host is everything that a pool knows about one upstream address.
// The ledger's lock guards its unexported fields.
type Host struct {
	Address  string
	Endpoint *wire.Endpoint

	canonical  string
	perRequest bool // a request's placeholders named it
	listings   int  // by the views of open pools
	removed    bool // by a reload
	name       nameStatus

	drained, drainedEverywhere bool
	drainedAt, resumedAt       time.Time

	verdicts      [2]verdict
	backOff       backOff
	passiveFails  []time.Time // when each stops counting
	passiveReason string
	ejection      ejection
	warmingSince  time.Time
	record        trackRecord

	inFlight int
	wanted   bool // a request has found it full
	streams  map[*Stream]struct{}
	stats    *Stats

	state   State
	reason  string
	since   time.Time
	changes []Change
	timer   *time.Timer // for the next change that only takes time
}

// load counts what max_requests limits.
func (h *Host) load() int { return h.inFlight + len(h.streams) }

// declines reports a deliberate no, which nothing overrides.
func (h *Host) declines() bool {
	return h.drained || h.backOff.active || h.verdicts[Readiness].notReady || h.verdicts[Readiness].awaited
}

// failedCheck says which check the host fails, or "".
func (h *Host) failedCheck(p *Pool) string {
	for _, v := range h.verdicts {
		if v.failure != "" {
			return v.failure
		}
	}
	if p.Passive.FailDuration > 0 && len(h.passiveFails) >= max(p.Passive.MaxFails, 1) {
		return h.passiveReason
	}
	return ""
}

func (h *Host) standing(p *Pool) (State, string) {
	switch failure := h.failedCheck(p); {
	case h.drained && h.load() > 0:
		return Draining, "drain requested"
	case h.drained:
		return Drained, "drain requested"
	case h.backOff.active:
		return NotReady, h.backOff.reason
	case h.verdicts[Readiness].notReady:
		return NotReady, "ready_uri: status 503"
	case failure != "":
		return Unhealthy, failure
	case h.verdicts[Readiness].awaited:
		return NotReady, "waiting for the first readiness result"
	case h.ejection.kind != notEjected:
		return Ejected, h.ejection.reason
	}
	return Healthy, ""
}

// review takes note of a change to h.
func (l *ledger) review(h *Host, now time.Time) {
	l.restate(h, now)
	l.changed()
}

// restate applies what time has done to h, and records any change of state.
func (l *ledger) restate(h *Host, now time.Time) {
	h.passiveFails = slices.DeleteFunc(h.passiveFails, func(end time.Time) bool { return !now.Before(end) })
	if !h.backOff.until.IsZero() && !now.Before(h.backOff.until) {
		h.backOff = backOff{}
	}
	h.ejection.due = h.ejection.kind != notEjected && !now.Before(h.ejection.until)
	l.schedule(h, now)

	state, reason := h.standing(l.current)
	h.reason = reason
	if state == h.state {
		return
	}
	if state == Healthy && l.picks > 0 {
		h.warmingSince = now
	}
	change := Change{At: now, State: state, Reason: reason, Previous: h.state, Address: h.Address}
	h.state, h.since = state, now
	h.changes = append(h.changes[max(0, len(h.changes)+1-keptChanges):], change)
	if h.listings > 0 && !h.perRequest {
		l.news = append(l.news, change)
	}
}

func (l *ledger) schedule(h *Host, now time.Time) {
	deadlines := []time.Time{h.backOff.until, h.ejection.until}
	if len(h.passiveFails) > 0 {
		deadlines = append(deadlines, h.passiveFails[0])
	}
	deadlines = slices.DeleteFunc(deadlines, func(t time.Time) bool { return !t.After(now) })
	if h.timer != nil {
		h.timer.Stop()
	}
	if len(deadlines) == 0 || h.listings == 0 {
		return
	}
	h.timer = time.AfterFunc(slices.MinFunc(deadlines, time.Time.Compare).Sub(now), func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.review(h, time.Now())
	})
}

// failPassively counts one failure for stock's fail_duration.
func (p *Pool) failPassively(h *Host, why string, now time.Time) {
	const kept = 100 // beyond max_fails, they only show in a placeholder
	if p.Passive.FailDuration <= 0 {
		return
	}
	oldest := max(0, len(h.passiveFails)+1-max(kept, p.Passive.MaxFails))
	h.passiveFails = append(h.passiveFails[oldest:], now.Add(time.Duration(p.Passive.FailDuration)))
	h.passiveReason = "passive: " + why
	p.review(h, now)
}

// warmth is the part of its full share that slow start allows the host.
func (h *Host) warmth(slowStart time.Duration, now time.Time) float64 {
	const least = 0.1
	if h.warmingSince.IsZero() {
		return 1
	}
	return min(1, least+(1-least)*float64(now.Sub(h.warmingSince))/float64(slowStart))
}
