package upstreams

import (
	"maps"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/failopen"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
)

// The states of a backend.
const (
	available   = "available"
	unavailable = "unavailable"
	Invalid     = "invalid"
)

// PoolStatus is a pool's state at one moment.
type PoolStatus struct {
	Name        string          `json:"name"`
	Ready       bool            `json:"ready"`
	Failing     bool            `json:"failing"`
	FailingOpen bool            `json:"failing_open"`
	Held        int             `json:"held"`
	Overloaded  bool            `json:"overloaded"`
	Queue       QueueStatus     `json:"queue"`
	Backends    []BackendStatus `json:"backends"`
}

// QueueStatus describes the held requests that wait for a place on a full upstream.
type QueueStatus struct {
	Length int `json:"length"`
	// WaitMillis is how long the oldest has waited.
	WaitMillis int64 `json:"wait_ms"`
}

// BackendStatus is a backend's state at one moment.
type BackendStatus struct {
	Name      string         `json:"name"`
	State     string         `json:"state"`
	Reason    string         `json:"reason"`
	Weight    int            `json:"weight"`
	Drained   bool           `json:"drained"`
	Priority  int            `json:"priority"`
	Upstreams []hosts.Status `json:"upstreams"`
}

// Status reports the pool's state.
func (p *Pool) Status() PoolStatus {
	status := PoolStatus{Name: p.Name, Ready: p.Ready()}
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	now := time.Now()
	p.expirePluginAnswers(now)
	status.FailingOpen, status.Held = p.isFailingOpen(), p.shared.queue.Len()
	status.Overloaded, status.Failing = p.Hosts.Overloaded, p.isFailing()
	status.Queue = QueueStatus{p.shared.queue.Count(admission.Full), p.shared.queue.LongestWait(now).Milliseconds()}
	for _, b := range p.backends {
		state, reason := p.backendState(b)
		status.Backends = append(status.Backends, BackendStatus{
			Name: b.Name, State: state, Reason: reason, Weight: b.weight(), Priority: b.Priority, Drained: !b.source.DrainedAt.IsZero(), Upstreams: b.upstreamStatuses(now),
		})
	}
	return status
}

func (b *backend) upstreamStatuses(now time.Time) []hosts.Status {
	statuses := []hosts.Status{}
	var perRequest []hosts.Status // one for them all
	seen := make(map[*hosts.Host]bool)
	for _, key := range slices.Sorted(maps.Keys(b.sets)) {
		for _, m := range b.sets[key].Members {
			switch h := m.Host; {
			case seen[h]:
			case !h.PerRequest:
				statuses = append(statuses, h.Status(now))
				statuses[len(statuses)-1].MaxRequests = m.MaxRequests
			case perRequest == nil:
				perRequest = append(perRequest, h.Status(now))
			default:
				perRequest[0].Add(h.Work())
			}
			seen[m.Host] = true
		}
	}
	return append(statuses, perRequest...)
}

// Ready reports whether the pool has an upstream for a new request.
func (p *Pool) Ready() bool {
	if p.breakerOpen() {
		return false
	}
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	return slices.ContainsFunc(p.backends, func(b *backend) bool {
		state, _ := p.backendState(b)
		return b.share > 0 && state == available
	})
}

// knownSet returns the set that speaks for the backend, or nil if that depends on the request.
func (p *Pool) knownSet(b *backend) *memberSet {
	if b.spec.Templated || len(b.sets) == 0 {
		return nil
	}
	set := b.latestSet()
	set.Sort()
	return set
}

func (p *Pool) backendState(b *backend) (state, reason string) {
	set := p.knownSet(b)
	if !b.source.DrainedAt.IsZero() {
		return unavailable, "it is drained"
	} else if set == nil {
		return available, "its upstreams depend on the request"
	}
	switch passing, failing := set.Offers(); {
	case set.Invalid != "":
		return Invalid, set.Invalid
	case set.Spreads, !passing && failing && p.FailOpen.LastResort():
		return available, "only because of fail_open"
	case !passing:
		return unavailable, set.WhyUnavailable()
	}
	return available, set.Problem()
}

// isFailing reports whether requests have only upstreams that fail them. A priority that is reachable keeps them from the next.
func (p *Pool) isFailing() (failing bool) {
	for _, backends := range p.priorities {
		reachable := false
		for _, b := range backends {
			set := p.knownSet(b)
			if set == nil {
				return false
			}
			for _, m := range set.Serving {
				if e := m.Host.Eligibility(); set.Drained || e > hosts.Failing || e == hosts.Failing && p.FailOpen == nil {
					continue
				} else if !m.Host.FailsClients() {
					return false
				}
				failing, reachable = true, reachable || !m.Host.Ejection.Cause.Down()
			}
		}
		if reachable {
			break
		}
	}
	return failing
}

func (p *Pool) isFailingOpen() bool {
	priorities := make([][]failopen.Backend, len(p.priorities))
	for level, backends := range p.priorities {
		for _, b := range backends {
			state := failopen.Backend{Serves: true}
			if set := p.knownSet(b); set != nil {
				state.Serves, _ = set.Offers()
				state.Spreads, state.HasFailed = set.Spreads, set.Failed > 0
			}
			priorities[level] = append(priorities[level], state)
		}
	}
	return p.FailOpen.IsOpen(priorities, p.Failover.Unavailable)
}

func (p *Pool) announceFailingOpen() {
	open := p.isFailingOpen()
	if open == p.shared.failingOpen {
		return
	}
	p.shared.failingOpen = open
	change := hosts.Change{At: time.Now(), State: hosts.FailOpenEnded, Reason: "checks decide again"}
	if open {
		change.State, change.Reason = hosts.FailingOpen, "upstreams that failed their checks get traffic"
	}
	p.Hosts.Announce(change)
}

// Hint names an option that would give a request somewhere to go, or is "". invalid is true if its backend was.
func (p *Pool) Hint(invalid bool) string {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	var available, failed bool
	for _, b := range slices.Concat(p.priorities...) {
		if set := p.knownSet(b); set != nil {
			passing, failing := set.Offers()
			available, failed = available || passing && len(p.backends) > 1, failed || failing
		}
	}
	switch {
	case available && invalid && !p.Failover.Invalid:
		return "With failover invalid, it would have gone to another backend."
	case available && !invalid && !p.Failover.Unavailable && slices.ContainsFunc(p.priorities, func(b []*backend) bool { return len(b) > 1 }):
		return "With failover unavailable, it would have gone to another backend."
	case failed && !invalid && p.FailOpen == nil:
		return "With fail_open, it would have tried the upstreams that fail their checks."
	}
	return ""
}
