package outlier

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
)

const (
	maxRoutes = 256

	// A route remembers this many results, and measures how quick it can be in rounds of half as many.
	recentResults = 16
	roundLength   = recentResults / 2

	// With each round, a route's longest time fades by this much, so it halves in about a thousand requests.
	longestFade = 0.995

	// A route's share of failures is an average over about this many requests.
	failureMemory = 64

	// Hedging a route stops for a while after so many hedges in a row were of no use.
	maxFutileHedges = 3
	futileHedgeWait = 10 * time.Second
	minHedgeDelay   = 5 * time.Millisecond
	minHedgeSamples = 4
)

// RouteKey stands for a method and a path, with the segments that look like ids left out.
func RouteKey(method, path string) uint64 {
	key := uint64(14695981039346656037) // FNV-1a
	add := func(text string) {
		for i := range len(text) {
			key = (key ^ uint64(text[i])) * 1099511628211
		}
		key *= 1099511628211
	}
	add(method)
	for segment := range strings.SplitSeq(path, "/") {
		if isID(segment) {
			segment = "/"
		}
		add(segment)
	}
	return key
}

// isID takes a number, or a word that is long and has a digit. So "v2" and "oauth2" are not ids.
func isID(segment string) bool {
	const longWord = 8
	digits := 0
	for i := range len(segment) {
		if '0' <= segment[i] && segment[i] <= '9' {
			digits++
		}
	}
	return digits > 0 && (digits == len(segment) || len(segment) >= longWord)
}

// Routes is a bounded table of how a pool's routes usually go.
type Routes struct {
	byKey map[uint64]*Route
	kept  []*Route
	hand  int // the next to consider for eviction

	// A route gets an entry only at its second request, so a scan of unique paths evicts nothing.
	seenOnce [maxRoutes]uint32 // a ring: placed by hash, two that came in turn would displace each other for ever
	oldest   int               // in the ring
	unseen   Route             // for first requests, which are compared with each other

	rescues rescues
}

// Get returns the route for a RouteKey.
func (t *Routes) Get(key uint64) *Route {
	if route := t.byKey[key]; route != nil {
		route.used = true
		return route
	}
	if !slices.Contains(t.seenOnce[:], uint32(key)) {
		t.seenOnce[t.oldest], t.oldest = uint32(key), (t.oldest+1)%maxRoutes
		return &t.unseen
	}
	if t.byKey == nil {
		t.byKey = make(map[uint64]*Route)
	}
	route := &Route{key: key, Bypass: t.unseen.Bypass}
	t.byKey[key] = route
	if len(t.kept) < maxRoutes {
		t.kept = append(t.kept, route)
		return route
	}
	for ; t.kept[t.hand].used; t.hand = (t.hand + 1) % maxRoutes { // the clock algorithm
		t.kept[t.hand].used = false
	}
	delete(t.byKey, t.kept[t.hand].key)
	t.kept[t.hand], t.hand = route, (t.hand+1)%maxRoutes
	return route
}

// Peek is Get, without counting a request.
func (t *Routes) Peek(key uint64) *Route { return cmp.Or(t.byKey[key], &t.unseen) }

// Route is how one kind of request has gone lately, on every upstream.
type Route struct {
	key  uint64 // 0 for the mixture of those not seen before
	used bool

	recent   [recentResults]sample
	count    int
	failures float64 // their share

	// longest is the most that it has lately taken on an upstream that was otherwise well.
	longest time.Duration

	// calm is its quickest round, which had no queue if any round had none.
	calm, round span
	answers     int
	// When a queue outlasts queueLimit, calm is learned anew. That may turn out to be wrong.
	formerCalm span
	doubtedAt  time.Time
	queueLimit time.Duration

	quickness
	rescues rescues
	admission.Bypass

	futileHedges int
	hedgedAt     time.Time
}

type sample struct {
	upstream *Record
	took     time.Duration // 0 unless it was a success
	failed   bool
}

type span struct{ least, most time.Duration }

func (r *Route) add(s sample) {
	r.recent[r.count%recentResults] = s
	r.count++
	r.failures -= r.failures / failureMemory
	if s.failed {
		r.failures += 1.0 / failureMemory
	}
	if s.took == 0 {
		return
	}
	if r.answers%roundLength == 0 {
		r.round = span{least: math.MaxInt64}
	}
	r.answers++
	r.round = span{min(r.round.least, s.took), max(r.round.most, s.took)}
	if r.answers%roundLength == 0 {
		r.longest = time.Duration(float64(r.longest) * longestFade)
		if r.calm.most == 0 || r.round.most < r.calm.most {
			r.calm = r.round
		}
	}
}

// peerFailures is the share of the recent results on other upstreams that were failures, and how many there are.
func (r *Route) peerFailures(except *Record) (share float64, results int) {
	for _, s := range &r.recent {
		if s.upstream != nil && s.upstream != except {
			results++
			if s.failed {
				share++
			}
		}
	}
	return share / float64(max(results, 1)), results
}

// FailsOnPeersOf reports whether every recent result on other upstreams was a failure.
func (r *Route) FailsOnPeersOf(upstream *Record) bool {
	const enough = 3
	share, results := r.peerFailures(upstream)
	return share == 1 && results >= enough
}

// quantile is taken over the recent successes, but for one upstream's. It is 0 if there are fewer than least.
func (r *Route) quantile(q float64, except *Record, least int) time.Duration {
	times := make([]time.Duration, 0, recentResults)
	for _, s := range &r.recent {
		if s.took > 0 && s.upstream != except {
			times = append(times, s.took)
		}
	}
	if len(times) < least {
		return 0
	}
	slices.Sort(times)
	return times[int(q*float64(len(times)))]
}

// Median is the time of its recent successes, or 0.
func (r *Route) Median() time.Duration { return r.quantile(0.5, nil, 1) }

// lastFailed reports whether the upstream's latest result on the route was a failure.
func (r *Route) lastFailed(upstream *Record) bool {
	for back := range min(r.count, recentResults) {
		if s := r.recent[(r.count-1-back)%recentResults]; s.upstream == upstream {
			return s.failed
		}
	}
	return false
}

// HedgeDelay is twice the 85th percentile of the route's recent latency: past the ordinary spread, and unmoved by
// the stalls that it is there to cut. It is 0 for a route with no history, or whose slow requests are slow anywhere.
func (r *Route) HedgeDelay(now time.Time) time.Duration {
	usual := r.quantile(0.85, nil, minHedgeSamples)
	if r.key == 0 || usual == 0 || r.futileHedges >= maxFutileHedges && now.Sub(r.hedgedAt) < futileHedgeWait {
		return 0
	}
	return max(2*usual, minHedgeDelay)
}

// NoteHedge takes a hedge that won, or one that was as slow as the attempt that it was to overtake.
func (r *Route) NoteHedge(won bool, now time.Time) {
	r.futileHedges, r.hedgedAt = r.futileHedges+1, now
	if won {
		r.futileHedges = 0
	}
}
