package upstreams

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

// The states of a backend.
const (
	Available   = "available"
	Unavailable = "unavailable"
	Invalid     = "invalid"
)

// PerRequestAddress stands for all the upstreams that request placeholders name.
const PerRequestAddress = "(per request)"

// PoolStatus is a pool's state at one moment.
type PoolStatus struct {
	Name        string          `json:"name"`
	Ready       bool            `json:"ready"`
	FailingOpen bool            `json:"failing_open"`
	Held        int             `json:"held"`
	Backends    []BackendStatus `json:"backends"`
}

// BackendStatus is a backend's state at one moment.
type BackendStatus struct {
	Name      string           `json:"name"`
	State     string           `json:"state"`
	Reason    string           `json:"reason"`
	Weight    int              `json:"weight"`
	Priority  int              `json:"priority"`
	Upstreams []UpstreamStatus `json:"upstreams"`
}

// UpstreamStatus is an upstream's state at one moment.
type UpstreamStatus struct {
	Address string    `json:"address"`
	State   State     `json:"state"`
	Reason  string    `json:"reason"`
	Since   time.Time `json:"since"`
	Work
	MaxRequests int `json:"max_requests,omitempty"`
	Stats
	Recent  Recent   `json:"recent"`
	Changes []Change `json:"changes,omitempty"`
}

// Status reports the pool's state.
func (p *Pool) Status() PoolStatus {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	p.expireViews(now)
	status := PoolStatus{Name: p.Name, Ready: p.ready(), FailingOpen: p.isFailingOpen(), Held: p.waiters.Len()}
	for _, b := range p.backends {
		state, reason := p.backendState(b)
		status.Backends = append(status.Backends, BackendStatus{
			Name: b.Name, State: state, Reason: reason, Weight: b.weight(), Priority: b.Priority, Upstreams: p.upstreamStatuses(b, now),
		})
	}
	return status
}

func (p *Pool) upstreamStatuses(b *backend, now time.Time) []UpstreamStatus {
	statuses := []UpstreamStatus{}
	var perRequest *UpstreamStatus
	seen := make(map[*Host]bool)
	for _, key := range slices.Sorted(maps.Keys(b.views)) {
		for _, m := range b.views[key].members {
			switch {
			case seen[m.Host]:
			case !m.perRequest:
				statuses = append(statuses, UpstreamStatus{
					Address: m.Address, State: m.state, Reason: m.reason, Since: m.since, Work: m.work(),
					MaxRequests: m.maxRequests, Stats: m.stats.snapshot(), Recent: m.stats.recent(now), Changes: slices.Clone(m.changes),
				})
			case perRequest == nil:
				perRequest = &UpstreamStatus{Address: PerRequestAddress, State: Healthy, Since: m.since, Stats: m.stats.snapshot(), Recent: m.stats.recent(now)}
				fallthrough
			default:
				perRequest.Add(m.work())
			}
			seen[m.Host] = true
		}
	}
	if perRequest != nil {
		statuses = append(statuses, *perRequest)
	}
	return statuses
}

// Ready reports whether the pool has an upstream for a new request.
func (p *Pool) Ready() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.ready()
}

func (p *Pool) ready() bool {
	return (p.Breaker == nil || p.Breaker.OK()) && slices.ContainsFunc(p.backends, func(b *backend) bool {
		state, _ := p.backendState(b)
		return b.weight() > 0 && state == Available
	})
}

func (p *Pool) backendState(b *backend) (state, reason string) {
	if b.templated || len(b.views) == 0 {
		return Available, "its upstreams depend on the request"
	}
	v := p.latestView(b)
	passing, failing := v.offers()
	switch {
	case v.invalid != "":
		return Invalid, v.invalid
	case v.spreads, !passing && failing && p.FailOpen.LastResort():
		return Available, "only because of fail_open"
	case !passing:
		return Unavailable, v.whyUnavailable()
	}
	return Available, v.lookupProblem()
}

func (p *Pool) latestView(b *backend) *view {
	v := slices.MaxFunc(slices.Collect(maps.Values(b.views)), byUse)
	p.sort(v)
	return v
}

// offers reports whether the view has an upstream to try among those that pass their
// checks, and among those that do not. One that is owed a trial counts: with no
// traffic, it could never show that it has recovered.
func (v *view) offers() (passing, failing bool) {
	for _, g := range v.groups {
		passing = passing || len(g.passing.good)+len(g.passing.due)+len(g.passing.ejected) > 0
		failing = failing || len(g.failing.good)+len(g.failing.due)+len(g.failing.ejected) > 0
	}
	return passing, failing
}

// isFailingOpen reports whether new requests can reach an upstream that fails its checks.
func (p *Pool) isFailingOpen() bool {
	if !p.FailOpen.LastResort() {
		return false
	}
	needed := false
	for _, backends := range p.priorities {
		var up, spreads, stranded bool
		for _, b := range backends {
			if b.templated || len(b.views) == 0 {
				up = true
				continue
			}
			v := p.latestView(b)
			passing, _ := v.offers()
			failing := slices.ContainsFunc(v.serving, func(m *member) bool { return !m.declines() && m.failedCheck(p) != "" })
			up, spreads, stranded = up || passing, spreads || v.spreads, stranded || !passing && failing
		}
		if up {
			return spreads || stranded && !p.Failover.Unavailable
		}
		needed = needed || stranded
	}
	return needed
}

func (v *view) lookupProblem() string {
	for _, l := range v.lookups {
		if l.problem != "" {
			return l.problem
		}
	}
	return ""
}

func (v *view) whyUnavailable() string {
	if len(v.serving) == 0 {
		if problem := v.lookupProblem(); problem != "" {
			return problem
		}
		return "it has no upstreams"
	}
	counts := make(map[State]int)
	for _, m := range v.serving {
		counts[m.state]++
	}
	var parts []string
	for _, state := range States {
		if counts[state] > 0 {
			parts = append(parts, fmt.Sprint(counts[state], " ", state))
		}
	}
	return strings.Join(parts, ", ")
}
