package hosts

import (
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/stats"
)

const keptChanges = 10

// State is an upstream's state, or, after Drained, news of its pool.
type State string

// The states. Each is also the name of the event that announces it.
const (
	Healthy       State = "healthy"
	FailsRequests State = "failing"
	Unhealthy     State = "unhealthy"
	NotReady      State = "not_ready"
	Ejected       State = "ejected"
	Draining      State = "draining"
	Drained       State = "drained"

	FailingOpen   State = "failing_open"
	FailOpenEnded State = "fail_open_ended"
	Overloaded    State = "overloaded"
	OverloadEnded State = "overload_ended"
	LookupFailed  State = "lookup_failed"
	Switching     State = "switching"
	Switched      State = "switched"
	RolledBack    State = "rolled_back"
	SwitchEnded   State = "switch_ended"
)

// States lists the states that an upstream can be in.
var States = []State{Healthy, FailsRequests, Unhealthy, NotReady, Ejected, Draining, Drained}

// Change is a change of state.
type Change struct {
	At       time.Time `json:"at"`
	State    State     `json:"state"`
	Reason   string    `json:"reason,omitempty"`
	Previous State     `json:"-"`
	Address  string    `json:"-"` // "" for news of the pool
}

// state returns the state that everything known about the host adds up to, and the reason.
func (h *Host) state() (State, string) {
	switch failure := h.failedCheck(); {
	case h.drained && h.Load > 0:
		return Draining, h.whyDrained()
	case h.drained:
		return Drained, h.whyDrained()
	case h.pause.active:
		return NotReady, h.pause.reason
	case h.verdicts[Readiness].notReady:
		return NotReady, "ready_uri: status 503"
	case failure != "":
		return Unhealthy, failure
	case h.verdicts[Readiness].awaited:
		return NotReady, "waiting for the first readiness result"
	case h.isSilentLastResort():
		return FailsRequests, h.Ejection.Reason
	case h.Ejection.Cause != outlier.None:
		return Ejected, h.Ejection.Reason
	case h.latest.failure != "":
		return FailsRequests, h.latest.failure
	}
	return Healthy, ""
}

func (h *Host) whyDrained() string {
	if failure := h.failedCheck(); failure != "" {
		return "drain requested, and it fails its check: " + failure
	} else if h.Down != nil {
		return "drain requested, and it cannot be reached"
	}
	return "drain requested"
}

// FailsClients reports whether the requests that the host gets mostly fail.
func (h *Host) FailsClients() bool { return h.Ejection.Cause != outlier.None || h.latest.failure != "" }

// review takes note of a change to h.
func (h *Host) review(now time.Time) {
	h.restate(now)
	h.registry.Changed()
}

// restate applies what time has done to h, and records any change of state.
func (h *Host) restate(now time.Time) {
	h.passive.expire(now)
	if !h.pause.until.IsZero() && !now.Before(h.pause.until) {
		h.pause = pause{}
	}
	h.Ejection.Due = h.Ejection.Cause != outlier.None && !now.Before(h.Ejection.Until)
	if h.Ejection.Due && h.pingEjected(now) {
		h.Ejection.Extend(now)
	}
	h.schedule(now)
	h.restateReach(now)

	state, reason := h.state()
	shown := &h.shown
	shown.Reason = reason
	if state == shown.State {
		return
	}
	if state == Healthy && h.registry.Picks > 0 && (shown.State != FailsRequests || shown.wasEjected) {
		h.warmingSince = now
	}
	change := Change{At: now, State: state, Reason: reason, Previous: shown.State, Address: h.Address}
	shown.State, shown.Since, shown.wasEjected = state, now, h.Ejection.Cause != outlier.None
	shown.Changes = append(shown.Changes[max(0, len(shown.Changes)+1-keptChanges):], change)
	if h.listings > 0 && !h.PerRequest {
		h.registry.Announce(change)
	}
}

// schedule sets the timer for the next change that only takes time.
func (h *Host) schedule(now time.Time) {
	deadlines := []time.Time{h.pause.until, h.Ejection.Until}
	if len(h.passive.marks) > 0 {
		deadlines = append(deadlines, h.passive.marks[0].until)
	}
	deadlines = slices.DeleteFunc(deadlines, func(t time.Time) bool { return !t.After(now) })
	if h.timer != nil {
		h.timer.Stop()
	}
	if len(deadlines) == 0 || h.listings == 0 {
		return
	}
	h.timer = time.AfterFunc(slices.MinFunc(deadlines, time.Time.Compare).Sub(now), func() {
		h.registry.Lock()
		defer h.registry.Unlock()
		h.review(time.Now())
	})
}

// Status is an upstream's state at one moment.
type Status struct {
	Address string `json:"address"`
	// Backend is its Key's.
	Backend string `json:"-"`
	stateHistory
	Work
	MaxRequests int `json:"max_requests,omitempty"`
	Limit       int `json:"limit,omitempty"`
	stats.Stats
	Recent stats.Recent `json:"recent"`
}

type stateHistory struct {
	State   State     `json:"state"`
	Reason  string    `json:"reason"`
	Since   time.Time `json:"since"`
	Changes []Change  `json:"changes,omitempty"`

	wasEjected bool // or else failing has kept no request away, and needs no slow start
}

// State is the host's state as last announced.
func (h *Host) State() State { return h.shown.State }

// Status reports the host's state. Those that requests name share one address and one set of counters.
func (h *Host) Status(now time.Time) Status {
	s := Status{Address: h.Address, Backend: h.Backend, stateHistory: h.shown, Work: h.Work(), Limit: h.Limit.Size(), Stats: h.stats.Snapshot(), Recent: h.stats.Recent(now)}
	s.Changes = slices.Clone(s.Changes)
	if h.PerRequest {
		s.Address, s.Backend, s.stateHistory = "(per request)", "", stateHistory{State: Healthy, Since: s.Since}
	}
	return s
}
