package upstreams

import (
	"cmp"
	"math"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/members"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

const (
	// Without a retryable request for this long, the others have to do the exploring.
	explorerDrought = time.Second

	// A request tries at most so many upstreams that are known to be down. Pings find out about the rest.
	maxDownTried = 2
	// After one slow connect, a request avoids upstreams where so many hang. Until the first timed out, each would try them all.
	maxStalls = 8
	// An upstream that hangs up on so many repeats in a row is not restarting, and more would only add to its work.
	maxLostRepeats = 8

	maxDoubt, doubtPoll = outlier.MinPatience * 5 / 4, 10 * time.Millisecond
)

// Owner is the request that a Selection is for.
type Owner interface {
	hosts.Request
	// HasFallback reports whether the error routes have another proxy for it. The lock is not held.
	HasFallback() bool
}

// Selection is one request's search for an upstream. It belongs to the request's
// goroutine, except while that waits in the queue. It must not be copied once started.
type Selection struct {
	// Protect keeps the request from an overloaded upstream, unless stock's random choice would send it there.
	// A peer that takes on more than it can serve fails its own share too, where stock loses only the faulty one's.
	Protect bool

	// Owner, if not nil, is the request.
	Owner Owner

	arrival   time.Time
	route     uint64
	pool      *Pool
	request   discovery.Request
	balance   balance.Request
	retryable bool

	client     admission.Client
	identified bool

	sets  []*memberSet         // by backend, if any depends on the request
	tried map[*hosts.Host]bool // true if it failed the request

	hold
	first     Lease
	waited    time.Duration
	outlasted bool // it has waited while none could serve
	delivered bool
	raced     bool // it has met a slow connect
	leftTrial bool // it was for the backend that a switch is trying, which failed it
	downTried int  // upstreams that were already known to be down

	// These describe the latest pick.
	lease                  *Lease
	miss                   miss
	sawFull, sawOverloaded bool
	mayWait                bool
	doubting               bool // it should wait to see whether its upstream is frozen
	rescuing               bool
	maxDelay               time.Duration // if not 0, an upstream that is Busy for so long is of no use
	plugins                pluginAnswers
}

// Start begins the search. seed fixes its random choices. Requests that are retryable
// even once sent are the ones that find out whether an upstream has recovered.
func (s *Selection) Start(p *Pool, r *http.Request, retryable bool, seed uint64, now time.Time) {
	s.pool, s.request.Request, s.retryable, s.arrival = p, r, retryable, now
	s.route = outlier.RouteKey(r.Method, r.URL.Path)
	s.balance.Seed(seed)
	s.balance.Read(p.Policy, r)
	if p.hasMaxRequests || p.Hosts.Limited.Load() > 0 {
		s.identify()
	}
}

// SetRescuable says that the request would go to another upstream too, were it stuck.
func (s *Selection) SetRescuable(is bool) { s.balance.Rescuable = is }

// Random is the request's source of randomness.
func (s *Selection) Random() *rand.Rand { return &s.balance.Random }

// MarkTried keeps the request away from a lease's upstream. Once every
// upstream of a priority has failed it, the request moves on to the next.
func (s *Selection) MarkTried(l *Lease, failed bool) {
	if s.tried == nil {
		s.tried = make(map[*hosts.Host]bool)
	}
	s.tried[l.Host] = failed
	if l.Unreached && s.pool.Hold > 0 {
		s.unreached = append(s.unreached, l.Host)
	}
}

// Untry undoes MarkTried.
func (s *Selection) Untry(l *Lease) { delete(s.tried, l.Host) }

// StartOver lets the request return to the upstreams that it has tried.
func (s *Selection) StartOver() {
	clear(s.tried)
	s.downTried, s.raced, s.held = 0, false, false
}

// Protected reports whether the latest search passed over an overloaded upstream.
func (s *Selection) Protected() bool { return s.sawOverloaded }

func (s *Selection) setOf(b *backend) *memberSet {
	set := b.fixed
	if set == nil {
		set = s.sets[b.index]
	}
	set.Sort()
	return set
}

// ranked orders a priority's backends for this request: first the one that it
// draws, then those it would fail over to. Weighted rendezvous hashing keeps a
// sticky client's order when other backends come and go.
func (s *Selection) ranked(backends []*backend) []*backend {
	if len(backends) == 1 {
		return backends
	}
	distance := func(b *backend) float64 {
		if token := s.balance.Token; token != "" && s.setOf(b).Tokens[token] {
			return 0
		}
		return -math.Log(s.balance.StableRandom(b.Name)) / float64(b.share)
	}
	if others := slices.DeleteFunc(slices.Clone(backends), s.passesOver); len(others) > 0 {
		backends = others
	} else {
		backends = slices.Clone(backends)
	}
	slices.SortFunc(backends, func(a, b *backend) int { return cmp.Compare(distance(a), distance(b)) })
	return backends
}

// resort says which candidates a look through the pool considers. The zero value is the first look.
type resort struct{ failing, unreachable bool }

var lastResorts = []resort{{unreachable: true}, {failing: true}, {failing: true, unreachable: true}}

// miss says why a pick found nothing.
type miss struct {
	reason admission.Reason
	set    *memberSet // that best explains it; nil if the circuit breaker is open
}

// pick chooses an upstream and counts the request against it. The lock must be held.
func (s *Selection) pick(now time.Time) (*Lease, miss) {
	p, why := s.pool, miss{reason: admission.Unavailable}
	s.sawFull, s.sawOverloaded, s.balance.Picks = false, false, p.Hosts.Picks
	s.balance.Explores = s.retryable || now.Sub(p.shared.lastSafe) > explorerDrought
	s.away, s.holding, s.paced, s.doubting = s.away[:0], false, nil, false
	reached := len(p.priorities) - 1
	for level, backends := range p.priorities {
		lease, stop := s.pickAt(level, resort{}, now)
		if lease != nil {
			return lease, miss{}
		}
		if s.doubting {
			return nil, miss{admission.Starting, stop}
		}
		if s.paced != nil {
			s.away = nil
			s.beginHold(now)
			return nil, miss{admission.Restarting, s.paced}
		}
		if stop.Pending() {
			why.reason = admission.Starting
		}
		if why.set == nil || why.set.Invalid != "" {
			why.set = stop
		}
		if s.staysAt(backends) {
			why.set, reached = stop, level
			break
		}
	}
	if !s.sawFull && (s.forgetReturned(now) || s.pardon(reached, now)) {
		return s.pick(now)
	}
	s.holding = s.mayHold(now)
	for _, last := range lastResorts {
		if s.sawFull || why.reason == admission.Starting {
			break
		}
		for n := 0; n <= reached && (!last.failing || p.FailOpen.LastResort()); n++ {
			level := n
			if last.unreachable && s.downTried > 0 { // so that a backup gets the other try
				level = reached - n
			}
			if lease, _ := s.pickAt(level, last, now); lease != nil {
				return lease, miss{}
			}
		}
	}
	switch {
	case why.reason == admission.Starting:
	case s.holding:
		s.beginHold(now)
		why.reason = admission.Restarting
	case s.sawFull:
		why.reason = admission.Full
	case why.set.Invalid != "":
		why.reason = admission.Invalid
	case len(s.tried) > 0:
		why.reason = admission.Tried
	}
	return nil, why
}

// pickAt looks through the backends of one priority that the request may use.
// If it finds nothing, it returns the set that best explains why.
func (s *Selection) pickAt(level int, among resort, now time.Time) (*Lease, *memberSet) {
	if lease := s.pickTrial(level, among, now); lease != nil {
		return lease, nil
	}
	var stop *memberSet
	for _, b := range s.ranked(s.pool.priorities[level]) {
		set := s.setOf(b)
		if s.awaitsTurn(set, now) {
			s.paced = set
			return nil, set
		}
		away := !set.AwaySince.IsZero()
		if !away || !s.holding {
			if m := s.pickFrom(set, among, now); m != nil && among == (resort{}) && s.doubts(m, set, now) {
				s.doubting = true
				return nil, set
			} else if m != nil {
				return s.take(m, set, level, now), nil
			}
		}
		if away && among == (resort{}) {
			s.away = append(s.away, set)
		}
		if stop == nil || stop.Invalid != "" || set.Pending() {
			stop = set
		}
		failover := s.pool.Failover
		if set.Invalid != "" && !failover.Invalid || set.Invalid == "" && !failover.Unavailable || s.startsUp(set) {
			break
		}
	}
	return nil, stop
}

// staysAt reports whether a priority's backends keep this request from moving to the next.
func (s *Selection) staysAt(backends []*backend) bool {
	return slices.ContainsFunc(backends, func(b *backend) bool {
		set := s.setOf(b)
		return !s.passesOver(b) && (s.startsUp(set) || slices.ContainsFunc(set.Groups, func(g *members.Group) bool { return s.stillHas(&g.Passing) }))
	})
}

// stillHas reports whether some reachable member has not failed this request.
func (s *Selection) stillHas(from *members.Candidates) bool {
	for m := range from.Reachable {
		if !s.tried[m.Host] && (!s.held || m.Host.Down == nil) {
			return true
		}
	}
	return false
}

// startsUp reports whether the set is worth waiting for, rather than going elsewhere.
func (s *Selection) startsUp(set *memberSet) bool {
	return set.Unresolved() || set.Awaited > 0 && (!s.pool.Hosts.Settled || set.Awaited == len(set.Serving))
}

func (m miss) err() *outcome.Error {
	switch set := m.set; {
	case set == nil:
		return outcome.Refusal(outcome.DestinationUnavailable, "no upstreams available: the circuit breaker is open")
	case m.reason == admission.Full:
		return outcome.Refusal(outcome.ConnectionLimit, "no upstreams available: all have as many requests as they may")
	case set.Invalid != "":
		return outcome.Refusal(outcome.DestinationNotFound, "backend "+set.backend.Name+" is invalid: "+set.Invalid)
	case set.BadAddress && len(set.Members) == 0:
		return outcome.Refusal(outcome.DestinationUnroutable, "placeholders or a source gave an address that is not one host and port")
	default:
		return outcome.Refusal(outcome.DestinationUnavailable, "no upstreams available in backend "+set.backend.Name+": "+set.WhyUnavailable())
	}
}
