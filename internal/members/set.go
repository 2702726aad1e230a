// Package members lists a backend's upstreams, and sorts them by how fit they are to serve.
// It knows nothing of requests. The registry's lock guards all of it.
package members

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/failopen"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outage"
)

// Source is what a backend's sets are made from.
type Source struct {
	Spec     *discovery.Spec
	Registry *hosts.Registry
	Probing  *hosts.Probing
	Policy   *balance.Policy
	FailOpen *failopen.Policy
	Queue    *admission.Queue
	Hold     time.Duration

	Backend   string    // for its hosts' keys
	Active    bool      // its pool is the one that speaks for its hosts
	DrainedAt time.Time // unless the backend is not drained as a whole

	TopLevel  bool // it is made of the handler's own upstreams
	Limit     int  // max_requests, for an upstream with none of its own
	FirstRank int  // the position of its first upstream, for weighted_round_robin
	Verified  bool // its host names have been looked up, or need not be
}

// Set is the upstreams of one expansion of a backend.
type Set struct {
	discovery.Expansion
	Source  *Source
	Dropped bool // its hosts are no longer listed on its account

	// HurryLookups makes them no further apart than interval.
	HurryLookups func(interval time.Duration, now time.Time)
	Outage       outage.Outage
	watchedUntil time.Time

	Members    []*Member // with a static fallback that is not in use
	Serving    []*Member // without it
	Groups     []*Group  // by rank
	Tokens     map[string]bool
	BadAddress bool
	changedAt  time.Time

	// Sort sets these.
	sortedAt  uint64    // the registry's version
	Spreads   bool      // fail_open's percentage applies
	Failed    int       // members that fail a check
	Awaited   int       // members that wait for their first readiness result
	Drained   bool      // it is, or all that serve in it are
	Invalid   string    // why, or ""
	AwaySince time.Time // unless it has a usable member, or none is expected back
}

// Rebuild makes the set from its expansion. Nothing else changes who its members are.
func (set *Set) Rebuild(snapshot hosts.Snapshot) {
	from, found, previous := set.Source, set.Found(), set.Members
	size := len(found) + len(set.Static)
	set.Members, set.Serving = make([]*Member, 0, size), make([]*Member, 0, size)
	set.Groups, set.Tokens, set.BadAddress, set.sortedAt, set.changedAt = nil, nil, false, 0, time.Now()
	for i, u := range slices.Concat(found, set.Static) {
		h, err := from.Registry.Host(hosts.Key{Address: u.Address, Backend: from.Backend}, from.Spec.Templated && !from.Spec.Lists(u.Address), from.Probing, snapshot)
		if err != nil {
			set.BadAddress = true
			continue
		}
		if !set.Dropped {
			h.List()
		}
		if from.Active {
			h.SetProbing(from.Probing, set.changedAt)
		}
		if u.IPs != nil {
			h.Endpoint.Pin(u.IPs)
		}
		position, isStatic := i, i >= len(found)
		if isStatic {
			position += from.FirstRank - len(found)
		}
		m := &Member{from.Policy.NewCandidate(u.Dial, u.Weight, position, from.TopLevel), h, cmp.Or(u.MaxRequests, from.Limit)}
		m.Load, m.Record = &h.Load, &h.Record
		set.add(m, u.Rank, m.Weight > 0 && (!isStatic || len(found) == 0))
	}
	if !set.Dropped {
		for _, m := range previous {
			m.Host.Unlist()
		}
	}
}

func (set *Set) add(m *Member, rank int, serves bool) {
	set.Members = append(set.Members, m)
	if m.Token != "" {
		if set.Tokens == nil {
			set.Tokens = make(map[string]bool)
		}
		set.Tokens[m.Token] = true
	}
	if !serves {
		return
	}
	set.Serving = append(set.Serving, m)
	for len(set.Groups) <= rank {
		set.Groups = append(set.Groups, new(Group))
	}
	g := set.Groups[rank]
	g.Members = append(g.Members, m)
	g.Uneven = g.Uneven || m.Weight != g.Members[0].Weight
}

// Drop lets go of its hosts. Requests that have the set can still use it.
func (set *Set) Drop() {
	if !set.Dropped {
		set.Dropped = true
		for _, m := range set.Members {
			m.Host.Unlist()
		}
	}
}

// Hosts implements hosts.Backend.
func (set *Set) Hosts(yield func(*hosts.Host) bool) {
	for _, m := range set.Serving {
		if !yield(m.Host) {
			return
		}
	}
}
