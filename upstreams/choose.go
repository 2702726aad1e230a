package upstreams

import (
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/cespare/xxhash/v2"
)

// choose returns one of the members that the request can still use, or nil.
func (s *Selection) choose(g *group, members []*member, now time.Time) *member {
	if len(members) == 0 {
		return nil
	}
	// Most requests can use any member, and need no pass over the list.
	if len(s.tried) == 0 && s.pool.SlowStart == 0 {
		if m := s.apply(s.pool.Policy, g, members, false, now); m == nil || !m.full() {
			return m
		}
	}
	unusable := func(m *member) bool {
		_, tried := s.tried[m.Host]
		if !tried && m.full() {
			s.sawFull, m.wanted = true, true
		}
		return tried || m.full()
	}
	filtered := slices.ContainsFunc(members, unusable)
	if filtered {
		if members = slices.DeleteFunc(slices.Clone(members), unusable); len(members) == 0 {
			return nil
		}
	}
	m := s.apply(s.pool.Policy, g, members, filtered, now)
	if warmer := s.warmerThan(m, members, now); len(warmer) > 0 {
		return s.apply(s.pool.Policy, g, warmer, true, now)
	}
	return m
}

// warmerThan returns the members that get this request in m's place, if slow start says so.
func (s *Selection) warmerThan(m *member, members []*member, now time.Time) []*member {
	if m == nil || s.pool.SlowStart == 0 || s.token != "" && m.token == s.token {
		return nil
	}
	warmth := m.warmth(s.pool.SlowStart, now)
	if warmth == 1 || s.luck(xxhash.Sum64String(m.Address)) < warmth {
		return nil
	}
	// Upstreams that came back together have nobody to make way for.
	return slices.DeleteFunc(slices.Clone(members), func(other *member) bool {
		return other.warmth(s.pool.SlowStart, now) < min(1, warmth+0.1)
	})
}

func (s *Selection) apply(p *Policy, g *group, members []*member, filtered bool, now time.Time) *member {
	switch p.kind {
	case adaptive:
		return s.adaptive(g, members, now)
	case random:
		return g.drawByWeight(members)
	case roundRobin:
		return g.nextInTurn(members, filtered)
	case leastLoaded:
		return leastLoadedOf(members, p.sample)
	case first:
		return members[0]
	case plugin:
		return s.askPlugin(p.plugin, members)
	case hashed:
		if p == s.hashedBy {
			return highestHash(members, s.key)
		}
	case cookie:
		if at := slices.IndexFunc(members, func(m *member) bool { return m.token == s.token }); at >= 0 {
			return members[at]
		}
	}
	return s.apply(p.fallback, g, members, filtered, now)
}

func (g *group) drawByWeight(members []*member) *member {
	if g.even {
		return members[rand.IntN(len(members))]
	}
	var total float64
	var drawn *member
	for _, m := range members {
		if total += m.weight; rand.Float64()*total < m.weight {
			drawn = m
		}
	}
	return drawn
}

// nextInTurn keeps the ratios of the weights among whichever members it is given.
func (g *group) nextInTurn(members []*member, filtered bool) *member {
	if g.even && !filtered {
		g.turn++
		return members[g.turn%uint(len(members))]
	}
	var total float64
	next := members[0]
	for _, m := range members {
		total += m.weight
		if m.credit += m.weight; m.credit > next.credit {
			next = m
		}
	}
	next.credit -= total
	return next
}

func leastLoadedOf(members []*member, sample int) *member {
	if sample > 0 && sample < len(members) {
		drawn := make([]*member, 0, sample)
		for limit := len(members) - sample; limit < len(members); limit++ { // Floyd's sampling
			m := members[rand.IntN(limit+1)]
			if slices.Contains(drawn, m) {
				m = members[limit]
			}
			drawn = append(drawn, m)
		}
		members = drawn
	}
	var best *member
	var least, tied float64
	for _, m := range members {
		load := float64(m.load()) / m.weight
		if best == nil || load < least {
			least, tied = load, 0
		}
		if load == least {
			if tied += m.weight; rand.Float64()*tied < m.weight {
				best = m
			}
		}
	}
	return best
}

// highestHash is stock's rendezvous hash, so a client keeps its upstream after the rename.
func highestHash(members []*member, key string) *member {
	var best *member
	var highest uint64
	input := make([]byte, 0, 128)
	for _, m := range members {
		input = append(append(input[:0], m.dial...), key...)
		if hash := xxhash.Sum64(input); best == nil || hash > highest {
			best, highest = m, hash
		}
	}
	return best
}

func (s *Selection) askPlugin(selector reverseproxy.Selector, members []*member) *member {
	offered := make(reverseproxy.UpstreamPool, len(members))
	for i, m := range members {
		offered[i] = m.Endpoint.Upstream
	}
	s.pluginHeader = headerOnly{}
	if at := slices.Index(offered, selector.Select(offered, s.request, s.pluginHeader)); at >= 0 {
		return members[at]
	}
	return nil
}

// headerOnly collects the headers that a selector sets, for use if its choice serves.
type headerOnly http.Header

func (h headerOnly) Header() http.Header     { return http.Header(h) }
func (headerOnly) Write([]byte) (int, error) { return 0, http.ErrBodyNotAllowed }
func (headerOnly) WriteHeader(int)           {}

// SetAffinity adds the affinity cookie, or a plugin's headers, for the upstream that served.
func (s *Selection) SetAffinity(l *Lease, w http.ResponseWriter) {
	for name, values := range l.pluginHeader {
		w.Header()[name] = append(w.Header()[name], values...)
	}
	if p := s.cookiePolicy; p != nil && l.member.token != s.token {
		served := &reverseproxy.Upstream{Dial: l.member.dial, Host: new(reverseproxy.Host)}
		p.cookie.Select(reverseproxy.UpstreamPool{served}, s.request, w)
	}
}
