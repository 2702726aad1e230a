package deploy

import (
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/rollout"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
)

// A suspect backend stays at the last step for as long again as the switch, and at least this.
const leastExtension = 10 * time.Second

// advanceTrial returns the state that a gradual switch should now have. inherited is true if it began before its store was opened.
func (m *Manager) advanceTrial(f *fleet, e Entry, inherited bool, opened time.Time) (_ hosts.State, reason string) {
	live, _, known := f.others()
	anyPeer := func(says func(heartbeat, report) bool) bool {
		return slices.ContainsFunc(live, func(peer heartbeat) bool { return says(peer, peer.Reports[e.ID]) })
	}
	trial := m.trials[e.ID]
	if trial == nil && inherited && !anyPeer(func(peer heartbeat, r report) bool { return r.Trying && peer.At.After(opened) }) {
		if known && (live == nil || time.Since(opened) > liveFor) { // no instance has been judging it
			return hosts.RolledBack, "a restart interrupted it"
		}
		return hosts.Switching, ""
	}
	if trial == nil {
		trial = &rollout.Trial{ID: e.ID, Backend: e.Backend, Start: e.At, Over: e.Over}
		m.trials[e.ID] = trial
		wake.Up(m.wake)
	}
	verdict, figures := trial.Judge()
	if f != nil {
		figures += ", on " + f.name
	}
	unsure := verdict == rollout.Suspect || !known || anyPeer(func(_ heartbeat, r report) bool { return r.Suspect })
	switch past := time.Since(e.At) - e.Over; {
	case verdict == rollout.Worse:
		return hosts.RolledBack, figures
	case past < 0, unsure && past < max(e.Over, leastExtension):
		return hosts.Switching, ""
	}
	return hosts.Switched, figures
}

// SwitchStatus is a pool's switch, as the API shows it.
type SwitchStatus struct {
	Backend string      `json:"backend"`
	State   hosts.State `json:"state"`
	Since   time.Time   `json:"since"`
	// Share is the part of its priority's traffic that the switch gives the backend.
	Share  float64 `json:"share"`
	Reason string  `json:"reason"`
}

// SwitchOf returns the pool's switch, or nil.
func (m *Manager) SwitchOf(p Pool) *SwitchStatus {
	m.mu.Lock()
	defer m.mu.Unlock()
	var e *Entry
	for _, s := range m.stores() {
		entries, _ := s.entries()
		for i := range entries {
			if entries[i].Kind == switchKind && entries[i].isFor(p) {
				e = &entries[i]
			}
		}
	}
	if e == nil {
		return nil
	}
	status := &SwitchStatus{Backend: e.Backend, State: e.State, Since: e.At, Reason: e.Reason}
	if trial := m.trials[e.ID]; trial != nil {
		status.Share = trial.Share(time.Now())
		_, status.Reason = trial.Judge()
	} else if e.State == hosts.Switched {
		status.Share = 1
	}
	return status
}
