package members

import (
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// Member is a host's place in a Set.
type Member struct {
	balance.Candidate
	Host        *hosts.Host
	MaxRequests int
}

// Full reports whether it is at max_requests, or at its learned limit for that route.
func (m *Member) Full(route uint64) bool { return m.AtMaxRequests() || m.Host.AtLimit(route) }

// AtMaxRequests reports whether it is at the operator's limit.
func (m *Member) AtMaxRequests() bool { return m.MaxRequests > 0 && m.Host.Load >= m.MaxRequests }

// Group is the members of one SRV priority, or all of them.
type Group struct {
	balance.Rotation
	Members          []*Member
	Passing, Failing Candidates
	NextDown         int // whose turn it is among the unreachable
}

// Candidates sorts members that would take a request by how much we would like them to.
type Candidates struct {
	Good        []*Member
	Due         []*Member // ejected, and owed a trial
	Faulty      []*Member
	Unreachable []*Member // or not answering
}

func (c *Candidates) clear() { *c = Candidates{c.Good[:0], c.Due[:0], c.Faulty[:0], c.Unreachable[:0]} }

func (c *Candidates) add(m *Member, pinning bool) {
	e := &m.Host.Ejection
	switch {
	case e.Cause == outlier.None, e.Due && pinning && e.Cause != outlier.Silent: // a pinned upstream is tried by its own clients
		c.Good = append(c.Good, m)
		return
	case e.Due:
		c.Due = append(c.Due, m)
	}
	if e.Cause == outlier.Faulty {
		c.Faulty = append(c.Faulty, m)
	} else {
		c.Unreachable = append(c.Unreachable, m)
	}
}

// Reachable yields the members that keep a priority from being down.
func (c *Candidates) Reachable(yield func(*Member) bool) {
	for _, members := range [...][]*Member{c.Good, c.Faulty} {
		for _, m := range members {
			if !m.Host.Ejection.Cause.Down() && !yield(m) {
				return
			}
		}
	}
}
