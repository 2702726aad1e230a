package outlier

import (
	"cmp"
	"math"
	"time"
)

const (
	// Added to each latency, so that noise among fast upstreams moves no traffic.
	latencyFloor = 5 * time.Millisecond

	// Each slow answer in a row lets an upstream look this many times slower.
	slownessStep = 4
	// Up to so many slow answers between normal ones were stalls, which any upstream may have.
	maxStalls = 2
)

// speed is the evidence that an upstream is slower than its peers.
type speed struct {
	slowAnswers int           // in a row
	slowRatio   float64       // of the last of them to its peers' median
	lastSlow    time.Duration // that answer's time
	slowRoute   *Route

	silence silence
}

// silence is the attempt, of those begun since the upstream's last answer, that should be answered first.
// A hung upstream reports nothing, so this is the only sign of one.
type silence struct {
	Attempt
	since time.Time
}

// due is when the silence becomes longer than its route has lately taken, if the route has a history.
func (s silence) due() (time.Time, bool) {
	if s.Route == nil || s.Route.longest == 0 {
		return time.Time{}, false
	}
	return s.since.Add(s.Route.longest), true
}

func (r *Record) beginSilence(a Attempt, now time.Time) {
	next := silence{a, now}
	due, known := r.silence.due()
	if nextDue, nextKnown := next.due(); r.silence.Route == nil || nextKnown && (!known || nextDue.Before(due)) {
		r.silence = next
	}
}

func (r *Record) silent(now time.Time) bool {
	due, known := r.silence.due()
	return known && now.After(due)
}

func ratio(a, b time.Duration) float64 { return float64(a+latencyFloor) / float64(b+latencyFloor) }

// noteSpeed takes the time to an answer, or to when the attempt was abandoned.
func (r *Record) noteSpeed(route *Route, took time.Duration, answered bool) {
	if took > route.longest {
		usual := route.quantile(0.5, r, 1)
		if usual == 0 {
			return
		}
		if ratio(took, max(route.longest, usual)) > 2 {
			r.slowAnswers, r.slowRatio, r.lastSlow, r.slowRoute = r.slowAnswers+1, ratio(took, usual), took, route
			return
		}
		route.longest = took
	}
	if answered && r.slowAnswers > 0 {
		if r.slowAnswers <= maxStalls {
			r.slowRoute.longest = max(r.slowRoute.longest, r.lastSlow)
		}
		r.slowAnswers, r.lastSlow, r.slowRoute = 0, 0, nil
	}
}

// slowness is how many times slower than its peers it seems to be, and at least 1.
func (r *Record) slowness(peer *Record, now time.Time) float64 {
	slowness := 1.0
	if r.slowAnswers > 0 {
		slowness = min(r.slowRatio, math.Pow(slownessStep, float64(r.slowAnswers)))
	}
	if !r.silent(now) {
		return slowness
	}
	route := r.silence.Route
	silence := ratio(now.Sub(r.silence.since), min(route.longest, cmp.Or(route.calm.least, route.longest)))
	// When all stop together, as with their database, it is chance which of them was asked for the quickest route.
	if peer.silent(now) {
		due, _ := r.silence.due()
		peerDue, _ := peer.silence.due()
		silence = min(silence, ratio(now.Sub(due), now.Sub(peerDue)))
	}
	return max(slowness, silence)
}

// GaveUpOn reports whether an abandoned attempt had waited far longer than its route takes, so that it counts as a failure.
func (r *Route) GaveUpOn(waited time.Duration, overtaken bool) bool {
	usual := r.Median()
	if overtaken {
		return waited > 3*usual
	}
	return usual > 0 && waited > max(10*usual, 2*r.longest)+100*time.Millisecond
}
