package upstreams

import (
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
			if m := s.choose(g, from.unreachable, now); m != nil {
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
		// A trial that cannot connect harms no request.
		if len(s.tried) == 0 && !m.full() && (s.balance.Explores || m.host.Ejection.Cause == outlier.Unreachable) {
			return m
		}
	}
	if m := s.choose(g, from.good, now); m != nil {
		return m
	}
	return s.choose(g, from.faulty, now)
}

// choose has the policy pick among the members that are untried and not full.
func (s *Selection) choose(g *group, members []*member, now time.Time) *member {
	if len(members) == 0 || s.plugins.offered != nil {
		return nil
	}
	// Most requests can use any member, and need no pass over the list.
	if len(s.tried) == 0 && s.pool.SlowStart == 0 && s.pool.selector == nil {
		if m := s.applyPolicy(g, members, false, now); !m.full() {
			return m
		}
	}
	unusable := func(m *member) bool {
		_, tried := s.tried[m.host]
		if !tried && m.full() {
			s.sawFull, m.host.Wanted = true, true
		}
		return tried || m.full()
	}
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
