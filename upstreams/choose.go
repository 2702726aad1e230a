package upstreams

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// pickFrom returns one of the set's members that the request can still use, or nil.
func (s *Selection) pickFrom(set *memberSet, among resort, now time.Time) *member {
	if set.resolving() && !set.HasAnswer() {
		return nil
	}
	for _, g := range set.groups {
		from := &g.passing
		if among.failing {
			from = &g.failing
		}
		if among.unreachable {
			if m := s.pickUnreachable(g, from.unreachable, now); m != nil {
				return m
			}
		} else if m := s.pickReachable(g, from, now); m != nil || s.stillHas(from) {
			return m
		}
	}
	return nil
}

func (s *Selection) pickReachable(g *group, from *candidates, now time.Time) *member {
	for _, m := range from.due {
		if len(s.tried) == 0 && !s.held && !m.full() && s.suitsTrial(g, m, now) {
			return m
		}
	}
	m := s.choose(g, from.good, now)
	if m == nil {
		return s.choose(g, from.faulty, now)
	}
	if ejected := len(from.faulty) + len(from.unreachable); ejected > 0 && s.mayProtect() && m.Record.Queueing(now) {
		// It gets no more than its even share, so the ejected ones get theirs back. One that may yet serve gets it sooner.
		if at := s.Random().IntN(ejected + len(from.good)); at < len(from.faulty) {
			return cmp.Or(s.choose(g, from.faulty, now), m)
		} else if at < ejected && m.Record.Overloaded(now) {
			return cmp.Or(s.choose(g, from.unreachable, now), m)
		}
	}
	return m
}

// suitsTrial reports whether the request should be the one to find out whether an ejected member has recovered.
func (s *Selection) suitsTrial(g *group, m *member, now time.Time) bool {
	switch e := &m.host.Ejection; e.Cause {
	case outlier.Unreachable: // a trial that cannot connect harms no request
		return true
	case outlier.Silent:
		harmless := s.balance.Rescuable && s.pool.Hosts.Quick(s.route)
		return (harmless || s.balance.Explores && now.Sub(e.Until) > harmlessTrialWait) &&
			(!s.pool.Policy.Pinning() || s.applyPolicy(g, g.members, false, now) == m)
	}
	return s.balance.Explores
}

// mayProtect reports whether a member with a queue gets no more requests than stock would give it.
// Stock has nothing like backends, and under a pinning policy it gives no even shares.
func (s *Selection) mayProtect() bool {
	return s.Protect && len(s.pool.backends) == 1 && !s.pool.Policy.Pinning()
}

// pickUnreachable takes the policy's choice first. The others then take turns, so that one that is back is soon found.
func (s *Selection) pickUnreachable(g *group, members []*member, now time.Time) *member {
	switch {
	case s.downTried == 0:
		return s.choose(g, members, now)
	case s.downTried >= maxDownTried:
		return nil
	}
	for range members {
		g.nextDown = (g.nextDown + 1) % len(members)
		if m := members[g.nextDown]; !s.unusable(m, now) {
			return m
		}
	}
	return nil
}

// unusable reports whether the request must pass m over, and notes why.
func (s *Selection) unusable(m *member, now time.Time) bool {
	switch _, tried := s.tried[m.host]; {
	case tried, s.raced && m.host.Stalls >= maxStalls, s.held && m.host.Down != nil:
	case m.full():
		s.sawFull, m.host.Wanted = true, true
	case len(s.tried) > 0 && s.mayProtect() && m.Record.Overloaded(now):
		s.sawOverloaded = true
	case s.rescuing:
		return m.host.Ejection.Cause != outlier.None || m.Record.Queueing(now) || m.Record.Stalled(now)
	default:
		return s.maxDelay > 0 && (m.Record.Busy(s.maxDelay, now) || m.host.Unwell(s.route, now))
	}
	return true
}

// choose has the policy pick among the members that are untried and not full.
func (s *Selection) choose(g *group, members []*member, now time.Time) *member {
	if len(members) == 0 || s.plugins.offered != nil {
		return nil
	}
	// Most requests can use any member, and need no pass over the list.
	if len(s.tried) == 0 && !s.held && s.pool.SlowStart == 0 && s.pool.selector == nil {
		if m := s.applyPolicy(g, members, false, now); !m.full() {
			return m
		}
	}
	unusable := func(m *member) bool { return s.unusable(m, now) }
	filtered := slices.ContainsFunc(members, unusable)
	if filtered {
		members = slices.DeleteFunc(slices.Clone(members), unusable)
	}
	if len(members) == 0 {
		return nil
	}
	m := s.applyPolicy(g, members, filtered, now)
	if warmer := s.warmerThan(m, members, now); len(warmer) > 0 {
		return s.applyPolicy(g, warmer, true, now)
	}
	return m
}

// warmerThan returns the members that get this request in m's place, if slow start says so.
func (s *Selection) warmerThan(m *member, members []*member, now time.Time) []*member {
	slowStart := s.pool.SlowStart
	if m == nil || slowStart == 0 || m.Token != "" && m.Token == s.balance.Token {
		return nil
	}
	warmth := m.host.Warmth(slowStart, now)
	if warmth == 1 || s.balance.StableRandom(m.host.Address) < warmth {
		return nil
	}
	// Upstreams that came back together have nobody to make way for.
	return slices.DeleteFunc(slices.Clone(members), func(other *member) bool { return other.host.Warmth(slowStart, now) < min(1, warmth+0.1) })
}

// applyPolicy returns nil only for a plugin's selector.
func (s *Selection) applyPolicy(g *group, members []*member, filtered bool, now time.Time) *member {
	if at := balance.Pick(s.pool.Policy, &s.balance, &g.Rotation, members, filtered, now); at != balance.ByPlugin {
		return members[at]
	}
	return s.plugins.choiceAmong(members)
}
