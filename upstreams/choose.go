package upstreams

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/members"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// pickFrom returns one of the set's members that the request can still use, or nil.
func (s *Selection) pickFrom(set *memberSet, among resort, now time.Time) *members.Member {
	if set.Unresolved() && !set.HasAnswer() {
		return nil
	}
	for _, g := range set.Groups {
		from := &g.Passing
		if among.failing {
			from = &g.Failing
		}
		if among.unreachable {
			if m := s.pickUnreachable(g, from.Unreachable, now); m != nil {
				return m
			}
		} else if m := s.pickReachable(g, from, now); m != nil || s.stillHas(from) {
			return m
		}
	}
	return nil
}

func (s *Selection) pickReachable(g *members.Group, from *members.Candidates, now time.Time) *members.Member {
	for _, m := range from.Due {
		if len(s.tried) == 0 && !s.held && !m.Full(s.route) && s.suitsTrial(g, m, now) {
			return m
		}
	}
	m := s.choose(g, from.Good, now)
	if m == nil {
		return s.choose(g, from.Faulty, now)
	}
	if ejected := len(from.Faulty) + len(from.Unreachable); ejected > 0 && s.mayProtect() && (m.Record.Queueing(now) || m.Host.MayBeFrozen(now)) {
		// It gets no more than its even share, so the ejected ones get theirs back. One that may yet serve gets it sooner.
		if at := s.Random().IntN(ejected + len(from.Good)); at < len(from.Faulty) {
			return cmp.Or(s.choose(g, from.Faulty, now), m)
		} else if at < ejected {
			down := from.Unreachable[at-len(from.Faulty)].Host
			down.PingSooner(now)
			if m.Record.Overloaded(now) || down.Ejection.Cause == outlier.Silent {
				return cmp.Or(s.choose(g, from.Unreachable, now), m)
			}
		}
	}
	return m
}

// suitsTrial reports whether the request should be the one to find out whether an ejected member has recovered.
func (s *Selection) suitsTrial(g *members.Group, m *members.Member, now time.Time) bool {
	switch e := &m.Host.Ejection; e.Cause {
	case outlier.Unreachable: // a trial that cannot connect harms no request
		return true
	case outlier.Silent:
		harmless := s.balance.Rescuable && s.pool.Hosts.Quick(s.route)
		return (harmless || s.balance.Explores && now.Sub(e.Until) > outlier.HarmlessTrialWait) &&
			(!s.pool.Policy.Pinning() || s.applyPolicy(g, g.Members, false, now) == m)
	}
	return s.balance.Explores
}

// doubts reports whether a request that could not be rescued should wait until m answers another, or is ejected. It would be waiting there anyway.
func (s *Selection) doubts(m *members.Member, set *memberSet, now time.Time) bool {
	if s.balance.Rescuable || len(s.tried) > 0 || !m.Host.MayBeFrozen(now) || now.Sub(s.arrival) >= maxDoubt {
		return false
	}
	return len(s.pool.priorities) > 1 || slices.ContainsFunc(set.Serving, func(peer *members.Member) bool {
		return peer.Record.AnsweredAt.Sub(m.Record.AnsweredAt) > hosts.FirstDoubt // or the whole backend may be frozen
	})
}

// mayProtect reports whether a member with a queue gets no more requests than stock would give it.
// Stock has nothing like backends, and under a pinning policy it gives no even shares.
func (s *Selection) mayProtect() bool {
	return s.Protect && len(s.pool.backends) == 1 && !s.pool.Policy.Pinning()
}

// pickUnreachable takes the policy's choice first. The others then take turns, so that one that is back is soon found.
func (s *Selection) pickUnreachable(g *members.Group, list []*members.Member, now time.Time) *members.Member {
	switch {
	case s.downTried == 0:
		return s.choose(g, list, now)
	case s.downTried >= maxDownTried:
		return nil
	}
	for range list {
		g.NextDown = (g.NextDown + 1) % len(list)
		if m := list[g.NextDown]; !s.unusable(m, now) {
			return m
		}
	}
	return nil
}

// unusable reports whether the request must pass m over, and notes why.
func (s *Selection) unusable(m *members.Member, now time.Time) bool {
	switch _, tried := s.tried[m.Host]; {
	case tried, s.raced && m.Host.Stalls >= maxStalls, s.held && m.Host.Down != nil:
	case s.delivered && m.Host.AtLimit(s.route):
		s.sawOverloaded = true
	case m.AtMaxRequests(), m.Host.AtLimit(s.route) && (m.Host.Limit.Proven() || now.Before(s.untilIfFull())):
		s.sawFull, m.Host.Wanted = true, true
	case len(s.tried) > 0 && s.mayProtect() && m.Record.Overloaded(now):
		s.sawOverloaded = true
	case s.rescuing:
		// A rescue can be a trial, since no other request may come to be one.
		e := &m.Host.Ejection
		return e.Cause.Down() || e.Cause == outlier.Faulty && !e.Due || m.Record.Queueing(now) || m.Host.Stalled(now) || m.Host.MayBeFrozen(now)
	default:
		return s.maxDelay > 0 && (m.Record.Busy(s.maxDelay, now) || m.Host.Unwell(s.route, now))
	}
	return true
}

// choose has the policy pick among the members that are untried and not full.
func (s *Selection) choose(g *members.Group, list []*members.Member, now time.Time) *members.Member {
	if len(list) == 0 || s.plugins.offered != nil {
		return nil
	}
	// Most requests can use any member, and need no pass over the list.
	if len(s.tried) == 0 && !s.held && s.pool.SlowStart == 0 && s.pool.selector == nil {
		if m := s.applyPolicy(g, list, false, now); !m.Full(s.route) {
			return m
		}
	}
	unusable := func(m *members.Member) bool { return s.unusable(m, now) }
	filtered := slices.ContainsFunc(list, unusable)
	if filtered {
		list = slices.DeleteFunc(slices.Clone(list), unusable)
	}
	if len(list) == 0 {
		return nil
	}
	m := s.applyPolicy(g, list, filtered, now)
	if warmer := s.warmerThan(m, list, now); len(warmer) > 0 {
		return s.applyPolicy(g, warmer, true, now)
	}
	return m
}

// warmerThan returns the members that get this request in m's place, if slow start says so.
func (s *Selection) warmerThan(m *members.Member, list []*members.Member, now time.Time) []*members.Member {
	slowStart := s.pool.SlowStart
	if m == nil || slowStart == 0 || m.Token != "" && m.Token == s.balance.Token {
		return nil
	}
	warmth := m.Host.Warmth(slowStart, now)
	if warmth == 1 || s.balance.StableRandom(m.Host.Address) < warmth {
		return nil
	}
	// Upstreams that came back together have nobody to make way for.
	return slices.DeleteFunc(slices.Clone(list), func(other *members.Member) bool { return other.Host.Warmth(slowStart, now) < min(1, warmth+0.1) })
}

// applyPolicy returns nil only for a plugin's selector.
func (s *Selection) applyPolicy(g *members.Group, list []*members.Member, filtered bool, now time.Time) *members.Member {
	if at := balance.Pick(s.pool.Policy, &s.balance, &g.Rotation, list, filtered, now); at != balance.ByPlugin {
		return list[at]
	}
	return s.plugins.choiceAmong(list)
}
