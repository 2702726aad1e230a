package upstreams

import (
	"cmp"
	"math"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// Selection is one request's search for an upstream. It belongs to the
// request's goroutine, except while that waits in the queue.
type Selection struct {
	pool      *Pool
	request   *http.Request
	retryable bool

	draw         uint64 // decides the backend; from the key, under a hash policy
	key          string
	hashedBy     *Policy
	token        string
	cookiePolicy *Policy

	views  []*view           // by backend, if any depends on the request
	filled map[string]string // templates that must not change between attempts
	tried  map[*Host]bool    // true if it failed the request

	// These describe one pick.
	explores     bool
	sawFull      bool
	pluginHeader headerOnly
}

// Select starts a search. Requests that are retryable even once
// sent are the ones that find out whether an upstream has recovered.
func (p *Pool) Select(r *http.Request, retryable bool) Selection {
	s := Selection{request: r, retryable: retryable, draw: rand.Uint64()}
	s.use(p)
	return s
}

func (s *Selection) use(p *Pool) {
	s.pool, s.hashedBy, s.cookiePolicy, s.token = p, nil, nil, ""
	for policy := p.Policy; policy != nil && s.hashedBy == nil; policy = policy.fallback {
		if policy.kind == cookie && s.cookiePolicy == nil {
			s.cookiePolicy = policy
			if c, err := s.request.Cookie(policy.cookie.Name); err == nil {
				s.token = c.Value
			}
		} else if policy.kind == hashed {
			if key, ok := policy.key(s.request); ok {
				s.hashedBy, s.key, s.draw = policy, key, xxhash.Sum64String(key)
			}
		}
	}
}

// MarkTried keeps the request away from a lease's upstream. Once every
// upstream of a priority has failed it, the request moves on to the next.
func (s *Selection) MarkTried(l *Lease, failed bool) {
	if s.tried == nil {
		s.tried = make(map[*Host]bool)
	}
	s.tried[l.Host] = failed
}

// Untry undoes MarkTried.
func (s *Selection) Untry(l *Lease) { delete(s.tried, l.Host) }

// StartOver lets the request return to the upstreams that it has tried.
func (s *Selection) StartOver() { clear(s.tried) }

// luck is a number between 0 and 1 that is fixed for this request and seed.
func (s *Selection) luck(seed uint64) float64 {
	x := rand.NewPCG(s.draw, seed).Uint64()
	return (float64(x>>11) + 0.5) / (1 << 53)
}

func (s *Selection) view(b *backend) *view {
	v := b.fixed
	if v == nil {
		v = s.views[b.index]
	}
	s.pool.sort(v)
	return v
}

// ranked orders a priority's backends for this request: first the one that it
// draws, then those it would fail over to. Weighted rendezvous hashing keeps a
// sticky client's order when other backends come and go.
func (s *Selection) ranked(backends []*backend) []*backend {
	if len(backends) == 1 {
		return backends
	}
	distance := func(b *backend) float64 {
		if s.token != "" && s.view(b).tokens[s.token] {
			return 0
		}
		return -math.Log(s.luck(b.seed)) / float64(b.weight())
	}
	backends = slices.Clone(backends)
	slices.SortFunc(backends, func(a, b *backend) int { return cmp.Compare(distance(a), distance(b)) })
	return backends
}

// A pass is one look through the pool. Each is a worse resort than the one before.
type pass struct{ failing, unreachable bool }

var lastResorts = []pass{{unreachable: true}, {failing: true}, {failing: true, unreachable: true}}

// miss says why a pick found nothing.
type miss struct {
	pending bool // a first lookup or probe will soon say more
	view    *view
	full    bool
}

// pick chooses an upstream and counts the request against it. The lock must be held.
func (s *Selection) pick(now time.Time) (*Lease, miss) {
	p := s.pool
	s.sawFull = false
	s.explores = s.retryable || now.Sub(p.lastSafe) > explorerDrought
	if p.Breaker != nil && !p.Breaker.OK() {
		return nil, miss{}
	}
	var why miss
	reached := len(p.priorities) - 1
	for level, backends := range p.priorities {
		lease, stop := s.pickAt(level, pass{}, now)
		if lease != nil {
			return lease, miss{}
		}
		why.pending = why.pending || stop.pending()
		if why.view == nil || why.view.invalid != "" {
			why.view = stop
		}
		if slices.ContainsFunc(backends, func(b *backend) bool { return s.holds(s.view(b)) }) {
			why.view, reached = stop, level
			break
		}
	}
	if why.full = s.sawFull; why.full || why.pending {
		return nil, why
	}
	for _, resort := range lastResorts {
		for level := 0; level <= reached && (!resort.failing || p.FailOpen.LastResort()); level++ {
			if lease, _ := s.pickAt(level, resort, now); lease != nil {
				return lease, miss{}
			}
		}
		if why.full = s.sawFull; why.full {
			break
		}
	}
	return nil, why
}

// pickAt looks through the backends of one priority that the request may use.
// If it finds nothing, it returns the view that best explains why.
func (s *Selection) pickAt(level int, resort pass, now time.Time) (*Lease, *view) {
	var stop *view
	for _, b := range s.ranked(s.pool.priorities[level]) {
		v := s.view(b)
		if m := s.pickFrom(v, resort, now); m != nil {
			return s.take(m, v, level, now), nil
		}
		if stop == nil || stop.invalid != "" || v.pending() {
			stop = v
		}
		failover := s.pool.Failover
		if v.invalid != "" && !failover.Invalid || v.invalid == "" && !failover.Unavailable || s.startsUp(v) {
			break
		}
	}
	return nil, stop
}

func (s *Selection) pickFrom(v *view, resort pass, now time.Time) *member {
	if v.resolving() && !slices.ContainsFunc(v.lookups, func(l *lookup) bool { return len(l.records) > 0 }) {
		return nil
	}
	for _, g := range v.groups {
		from := &g.passing
		if resort.failing {
			from = &g.failing
		}
		if resort.unreachable {
			if m := s.choose(g, from.unreachable, now); m != nil {
				return m
			}
		} else if m := s.pickReachable(g, from, now); m != nil || s.stillHas(from) {
			return m
		}
	}
	return nil
}

func (s *Selection) pickReachable(g *group, from *shelf, now time.Time) *member {
	for _, m := range from.due {
		// A trial that cannot connect harms no request.
		if len(s.tried) == 0 && !m.full() && (s.explores || m.ejection.kind == unreachable) {
			return m
		}
	}
	if m := s.choose(g, from.good, now); m != nil {
		return m
	}
	return s.choose(g, from.ejected, now)
}

// stillHas reports whether some reachable member has not failed this request.
func (s *Selection) stillHas(from *shelf) bool {
	for m := range from.reachable {
		if !s.tried[m.Host] {
			return true
		}
	}
	return false
}

// holds reports whether the view keeps this request from moving to the next priority.
func (s *Selection) holds(v *view) bool {
	return s.startsUp(v) || slices.ContainsFunc(v.groups, func(g *group) bool { return s.stillHas(&g.passing) })
}

// startsUp reports whether the view is worth waiting for, rather than going elsewhere.
func (s *Selection) startsUp(v *view) bool {
	return v.resolving() || v.awaited > 0 && (!s.pool.settled || v.awaited == len(v.serving))
}

func (m miss) err() *outcome.Error {
	switch v := m.view; {
	case v == nil:
		return outcome.Refusal(outcome.DestinationUnavailable, "no upstreams available: the circuit breaker is open")
	case m.full:
		return outcome.Refusal(outcome.ConnectionLimit, "no upstreams available: all are at max_requests")
	case v.invalid != "":
		return outcome.Refusal(outcome.DestinationNotFound, "backend "+v.backend.Name+" is invalid: "+v.invalid)
	case v.problem != nil && len(v.members) == 0:
		return outcome.Refusal(outcome.DestinationUnroutable, "placeholders or a source gave an address that is not one host and port")
	default:
		return outcome.Refusal(outcome.DestinationUnavailable, "no upstreams available in backend "+v.backend.Name+": "+v.whyUnavailable())
	}
}
