// Package outlier judges which upstreams are failing, slow, silent or overloaded. It compares
// like with like: an attempt is judged against its own route, on other upstreams, at the same time.
// It knows nothing of selection, and has no lock.
package outlier

import (
	"math"
	"time"
)

// Result is how an attempt ended.
type Result uint8

// They are in order: those before NoConnection say something about the route too.
const (
	Success      Result = iota
	ClientError         // a 4xx, which may be the right answer
	Failure             // a 5xx, or no response
	GivenUp             // abandoned, after far longer than its route takes
	NoConnection        // which does not depend on the route
	Abandoned           // the client left, or another attempt won
	Excused
)

// Record is how an upstream has done lately.
type Record struct {
	failures
	speed
	queue

	// Attempts that began in this second and the one before, and await a response. Older ones are
	// long polls or signs of a fault, and an idle stream has had its response, so neither is load.
	awaited [2]int
	second  int64

	// AnsweredAt is when it last gave a response.
	AnsweredAt time.Time
	unanswered int // attempts begun since then

	pickedAt time.Time
	pickedAs uint64 // the pool's count of picks at that time
}

// Attempt is what Begin gives to End.
type Attempt struct {
	Route  *Route
	second int64
	pick   uint64
}

// Begin notes an attempt. pick counts the pool's attempts.
func (r *Record) Begin(route *Route, pick uint64, now time.Time) Attempt {
	r.advance(now)
	r.awaited[0]++
	r.unanswered++
	r.pickedAt, r.pickedAs = now, pick
	a := Attempt{route, r.second, pick}
	r.beginSilence(a, now)
	return a
}

func (r *Record) advance(now time.Time) {
	switch second := now.Unix(); {
	case second == r.second+1:
		r.awaited, r.second = [2]int{0, r.awaited[0]}, second
	case second > r.second || second < r.second-1: // the second case is a clock that was set back
		r.awaited, r.second = [2]int{}, second
	}
}

// Load is how many requests it is probably working on.
func (r *Record) Load(now time.Time) int {
	r.advance(now)
	return r.awaited[0] + r.awaited[1]
}

// End takes an attempt's result. took is negative if the time was the client's.
func (r *Record) End(a Attempt, result Result, took time.Duration, now time.Time) {
	if age := r.second - a.second; age == 0 || age == 1 {
		r.awaited[age] = max(r.awaited[age]-1, 0)
	}
	s := sample{upstream: r, failed: result >= Failure}
	waited := result == Abandoned || result == GivenUp
	// Giving up on a silent upstream does not end its silence.
	if result <= ClientError || r.silence.Attempt == a && (!waited || !r.silent(now)) {
		r.silence = silence{}
	}
	switch {
	case result == Excused:
		return
	case took < 0:
	case result == Success:
		s.took = max(took, 1)
		r.noteSpeed(a.Route, s.took, true)
		r.noteQueue(a.Route, took, true, now)
	case waited:
		r.noteSpeed(a.Route, took, false)
		r.noteQueue(a.Route, took, false, now)
	}
	if result != Abandoned {
		r.noteResult(a.Route, result)
	}
	if result < NoConnection {
		a.Route.add(s)
	}
}

// Cost is how many times worse a choice the upstream is than a sound one with the same load, but for a silence that peer shares.
// A request that cannot be retried is wary of a single failure. One that explores ignores that, and so finds out whether there are more.
func (r *Record) Cost(peer *Record, explores bool, now time.Time) float64 {
	penalty := 1 + 4*math.Max(0, r.evidence-1)
	if !explores && r.alone {
		penalty = 1 + 20*r.evidence
	}
	return penalty * r.slowness(peer, now)
}

// Neglected reports whether it has been avoided for so long that it may have recovered.
func (r *Record) Neglected(picks uint64, peers int, now time.Time) bool {
	if picks-r.pickedAs < 10*uint64(peers) {
		return false
	}
	pause := 10 * r.lastSlow
	if r.silent(now) {
		pause = now.Sub(r.silence.since) * 3 / 4
	}
	return now.Sub(r.pickedAt) >= min(max(pause, firstEjection), longestEjection)
}

// Busy reports whether a request would probably wait here for longer than the given time.
func (r *Record) Busy(wait time.Duration, now time.Time) bool {
	return r.slowAnswers > 0 || r.Overloaded(now) || r.silence.Route != nil && now.Sub(r.silence.since) > wait
}

// Unwell reports whether it is overloaded, has just cut a response short, or failed its latest request on the route.
func (r *Record) Unwell(route *Route, now time.Time) bool {
	return route.lastFailed(r) || r.Overloaded(now) || now.Sub(r.brokeAt) < time.Second
}
