package upstreams

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outage"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// member is a host's place in a memberSet.
type member struct {
	balance.Candidate
	host        *hosts.Host
	maxRequests int
}

func (m *member) full() bool { return m.maxRequests > 0 && m.host.Load >= m.maxRequests }

// memberSet is the upstreams of one expansion of a backend.
type memberSet struct {
	discovery.Expansion
	pool         *Pool
	backend      *backend
	watchedUntil time.Time
	outage       outage.Outage
	timer        *time.Timer // for its next lookup
	usedAt       time.Time
	dropped      bool // its hosts are no longer listed on its account

	members    []*member // with a static fallback that is not in use
	serving    []*member // without it
	groups     []*group  // by rank
	tokens     map[string]bool
	badAddress bool
	changedAt  time.Time

	sortedAt  uint64    // the registry's version
	spreads   bool      // fail_open's percentage applies
	failed    int       // members that fail a check
	awaited   int       // members that wait for their first readiness result
	invalid   string    // why, or ""
	awaySince time.Time // unless it has a usable member, or none is expected back
}

// group is the members of one SRV priority, or all of them.
type group struct {
	balance.Rotation
	members          []*member
	passing, failing candidates
	nextDown         int // whose turn it is among the unreachable
}

// candidates sorts members that would take a request by how much we would like them to.
type candidates struct {
	good        []*member
	due         []*member // ejected, and owed a trial
	faulty      []*member
	unreachable []*member
}

func (p *Pool) newMemberSet(b *backend, e discovery.Expansion, snapshot hosts.Snapshot) *memberSet {
	set := &memberSet{Expansion: e, pool: p, backend: b, dropped: p.closed}
	b.sets[e.Key] = set
	p.setMembers(set, snapshot)
	return set
}

// setMembers rebuilds the set from its expansion. Nothing else changes who its members are.
func (p *Pool) setMembers(set *memberSet, snapshot hosts.Snapshot) {
	b, found, previous := set.backend, set.Found(), set.members
	size := len(found) + len(set.Static)
	set.members, set.serving = make([]*member, 0, size), make([]*member, 0, size)
	set.groups, set.tokens, set.badAddress, set.sortedAt, set.changedAt = nil, nil, false, 0, time.Now()
	for i, u := range slices.Concat(found, set.Static) {
		h, err := p.Hosts.Host(u.Address, b.spec.Templated && !b.spec.Lists(u.Address), p.Checks, snapshot)
		if err != nil {
			set.badAddress = true
			continue
		}
		if !set.dropped {
			h.List()
		}
		if u.IPs != nil {
			h.Endpoint.Pin(u.IPs)
		}
		position, isStatic := i, i >= len(found)
		if isStatic {
			position += b.firstRank - len(found)
		}
		m := &member{p.Policy.NewCandidate(u.Dial, u.Weight, position, b.Implicit), h, cmp.Or(u.MaxRequests, b.MaxRequests, p.Passive.UnhealthyRequestCount)}
		m.Load, m.Record = &h.Load, &h.Record
		set.add(m, u.Rank, m.Weight > 0 && (!isStatic || len(found) == 0))
	}
	if !set.dropped {
		for _, m := range previous {
			m.host.Unlist()
		}
	}
	p.wakeChecks()
}

func (set *memberSet) add(m *member, rank int, serves bool) {
	set.members = append(set.members, m)
	if m.Token != "" {
		if set.tokens == nil {
			set.tokens = make(map[string]bool)
		}
		set.tokens[m.Token] = true
	}
	if !serves {
		return
	}
	set.serving = append(set.serving, m)
	for len(set.groups) <= rank {
		set.groups = append(set.groups, new(group))
	}
	g := set.groups[rank]
	g.members = append(g.members, m)
	g.Uneven = g.Uneven || m.Weight != g.members[0].Weight
}

func (set *memberSet) drop() {
	if !set.dropped {
		set.dropped = true
		for _, m := range set.members {
			m.host.Unlist()
		}
	}
}

// Hosts implements hosts.Backend.
func (set *memberSet) Hosts(yield func(*hosts.Host) bool) {
	for _, m := range set.serving {
		if !yield(m.host) {
			return
		}
	}
}

// sort makes the set's candidates, if anything has changed since it last did.
func (p *Pool) sort(set *memberSet) {
	if set.sortedAt == p.Hosts.Version {
		return
	}
	var counts [hosts.Declines + 1]int
	for _, m := range set.serving {
		counts[m.host.Eligibility()]++
	}
	set.sortedAt, set.invalid = p.Hosts.Version, set.whyInvalid()
	set.awaited, set.failed = counts[hosts.Awaited], counts[hosts.Failing]
	set.spreads, set.awaySince = p.FailOpen.Spreads(counts[hosts.Passing], set.failed), set.whenAway()
	for _, g := range set.groups {
		g.passing.clear()
		g.failing.clear()
		for _, m := range g.members {
			switch eligibility := m.host.Eligibility(); {
			case eligibility > hosts.Failing || set.invalid != "":
			case eligibility == hosts.Passing || set.spreads:
				g.passing.add(m, p.Policy.Pinning())
			default:
				g.failing.add(m, p.Policy.Pinning())
			}
		}
	}
}

func (c *candidates) clear() { *c = candidates{c.good[:0], c.due[:0], c.faulty[:0], c.unreachable[:0]} }

func (c *candidates) add(m *member, pinning bool) {
	e := &m.host.Ejection
	switch {
	case e.Cause == outlier.None, e.Due && pinning && e.Cause != outlier.Silent: // a pinned upstream is tried by its own clients
		c.good = append(c.good, m)
		return
	case e.Due:
		c.due = append(c.due, m)
	}
	if e.Cause == outlier.Faulty {
		c.faulty = append(c.faulty, m)
	} else {
		c.unreachable = append(c.unreachable, m)
	}
}

// reachable yields the members that keep a priority from being down.
func (c *candidates) reachable(yield func(*member) bool) {
	for _, members := range [...][]*member{c.good, c.faulty} {
		for _, m := range members {
			if !m.host.Ejection.Cause.Down() && !yield(m) {
				return
			}
		}
	}
}

// pending reports whether the set has upstreams coming: from a first lookup or a first probe.
func (set *memberSet) pending() bool { return set.awaited > 0 || set.resolving() }

// resolving reports whether DNS has yet to say what the set's upstreams are.
func (set *memberSet) resolving() bool {
	return !set.backend.verified && !set.dropped || set.Resolving(set.dropped)
}

func (set *memberSet) whyInvalid() string {
	switch b := set.backend; {
	case b.Implicit || b.spec.Dynamic():
		return ""
	case len(b.spec.Static) == 0:
		return "it lists no upstreams"
	case len(set.members) > 0 && !slices.ContainsFunc(set.members, func(m *member) bool { return m.host.Name != discovery.NameMissing }):
		return "none of its host names exist"
	}
	return ""
}
