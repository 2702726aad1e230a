package balance

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// Candidate is an upstream as the policies see it.
type Candidate struct {
	Dial   string
	Token  string // its affinity cookie
	Weight float64
	// Load is how many requests and streams it has.
	Load   *int
	Record *outlier.Record

	credit float64 // for weighted turns
}

// AsCandidate lets a type that embeds a Candidate be a Member.
func (c *Candidate) AsCandidate() *Candidate { return c }

// Member is the caller's own type for a candidate.
type Member interface{ AsCandidate() *Candidate }

// Rotation is the state that a policy keeps for one group of candidates.
type Rotation struct {
	// Uneven is true if their weights differ.
	Uneven bool
	turn   uint
}

// ByPlugin is what Pick returns when the choice is for the policy's Plugin to make.
const ByPlugin = -1

// Pick returns the index of one of members, of which there must be at least one.
// filtered says that some of the group's members are left out for this request.
func Pick[M Member](p *Policy, r *Request, g *Rotation, members []M, filtered bool, now time.Time) int {
	switch p.kind {
	case adaptive:
		return pickAdaptively(r, g, members, now)
	case random:
		return drawByWeight(&r.Random, g, members)
	case roundRobin:
		return nextInTurn(g, members, filtered)
	case leastLoaded:
		return leastLoadedOf(&r.Random, members, p.sample)
	case first:
		return 0
	case plugin:
		return ByPlugin
	case hashed:
		if p == r.hashedBy {
			return highestHash(members, r.key)
		}
	case cookie:
		if at := slices.IndexFunc(members, func(m M) bool { return m.AsCandidate().Token == r.Token }); at >= 0 {
			return at
		}
	}
	return Pick(p.fallback, r, g, members, filtered, now)
}

func drawByWeight[M Member](random *rand.Rand, g *Rotation, members []M) (drawn int) {
	if !g.Uneven {
		return random.IntN(len(members))
	}
	var total float64
	for i, m := range members {
		weight := m.AsCandidate().Weight
		total += weight
		if random.Float64()*total < weight {
			drawn = i
		}
	}
	return drawn
}

// nextInTurn keeps the ratios of the weights among whichever members it is given.
func nextInTurn[M Member](g *Rotation, members []M, filtered bool) (next int) {
	if !g.Uneven && !filtered {
		g.turn++
		return int(g.turn % uint(len(members)))
	}
	var total float64
	for i, m := range members {
		c := m.AsCandidate()
		total += c.Weight
		c.credit += c.Weight
		if c.credit > members[next].AsCandidate().credit {
			next = i
		}
	}
	members[next].AsCandidate().credit -= total
	return next
}

// leastLoadedOf compares a sample of the members, or all for a sample of 0.
func leastLoadedOf[M Member](random *rand.Rand, members []M, sample int) (best int) {
	least, tied := math.Inf(1), 0.0
	compare := func(i int) {
		c := members[i].AsCandidate()
		load := float64(*c.Load) / c.Weight
		if load < least {
			least, tied = load, 0
		}
		if load == least {
			tied += c.Weight
			if random.Float64()*tied < c.Weight {
				best = i
			}
		}
	}
	if sample == 0 || sample >= len(members) {
		for i := range members {
			compare(i)
		}
		return best
	}
	drawn := make([]int, 0, sample)
	for limit := len(members) - sample; limit < len(members); limit++ { // Floyd's sampling
		i := random.IntN(limit + 1)
		if slices.Contains(drawn, i) {
			i = limit
		}
		drawn = append(drawn, i)
		compare(i)
	}
	return best
}

// highestHash is stock's rendezvous hash, so a client keeps its upstream after the rename.
func highestHash[M Member](members []M, key string) (best int) {
	var highest uint64
	input := make([]byte, 0, 128)
	for i, m := range members {
		input = append(append(input[:0], m.AsCandidate().Dial...), key...)
		if hash := xxhash.Sum64(input); hash > highest {
			best, highest = i, hash
		}
	}
	return best
}
