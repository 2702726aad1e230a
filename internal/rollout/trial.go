// Package rollout gives a gradual switch its share of the traffic, and judges the new backend beside the old.
// It knows nothing of HTTP.
package rollout

import (
	"fmt"
	"math"
	"sync"
	"time"
)

// steps are the new backend's shares, each for an equal time. The last leaves the old one enough to compare with.
var steps = [...]float64{0.05, 0.1, 0.25, 0.5}

const (
	// A response is slow if it takes this many times as long as its route usually does on the old backend, and this much longer.
	slowFactor, slowMargin = 4, 50 * time.Millisecond
	maxRoutes              = 256

	// Below these shares of the new backend's requests, a difference may be real and is still no reason to go back.
	leastFailed, leastSlow = 0.005, 0.5
	// A build that has just started is often slow for its first requests.
	leastSlowCount = 20
	// Fewer requests than this say little.
	enoughRequests = 20
)

// Trial is one gradual switch, as one instance sees it.
type Trial struct {
	ID, Backend string
	Start       time.Time
	Over        time.Duration

	mu       sync.Mutex
	old, new side
	newShare float64 // of the latest requests
	failures evidence
	slowness evidence
	usual    map[uint64]float64 // by route, the mean logarithm of the old backend's times
}

type side struct{ requests, failed, slow int }

// Share is the part of the traffic that the new backend gets.
func (t *Trial) Share(now time.Time) float64 {
	step := int(float64(len(steps)) * float64(now.Sub(t.Start)) / float64(t.Over))
	return steps[min(max(step, 0), len(steps)-1)]
}

// Result is how a request went on the backend that it drew.
type Result struct {
	New, Failed bool
	Route       uint64
	Took        time.Duration // 0 if that says nothing
}

// Note takes a request's result.
func (t *Trial) Note(r Result, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	memory := float64(min(t.old.requests+t.new.requests+1, 100))
	// Weights and busy sticky clients can give the new backend more than its step.
	share, s := min(max(t.Share(now), t.newShare), 0.99), &t.old
	t.newShare -= t.newShare / memory
	if r.New {
		s, t.newShare = &t.new, t.newShare+1/memory
	}
	s.requests++
	switch {
	case r.Failed:
		s.failed++
		t.failures.add(r.New, share)
	case r.Took > 0 && t.isSlow(r):
		s.slow++
		t.slowness.add(r.New, share)
	}
}

func (t *Trial) isSlow(r Result) bool {
	const memory = 16
	usual, known := t.usual[r.Route]
	switch took := math.Log(float64(r.Took)); {
	case r.New:
	case known:
		t.usual[r.Route] += (took - usual) / memory
	case t.usual == nil:
		t.usual = map[uint64]float64{r.Route: took}
	case len(t.usual) < maxRoutes:
		t.usual[r.Route] = took
	}
	typical := time.Duration(math.Exp(usual))
	return known && r.Took > max(slowFactor*typical, typical+slowMargin)
}

// Verdict is what the results show so far.
type Verdict uint8

// A switch is not finished while its backend is Suspect.
const (
	Sound Verdict = iota
	Suspect
	Worse
)

// Judge returns the verdict, and the figures behind it.
func (t *Trial) Judge() (verdict Verdict, figures string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	n, requests := t.new, float64(t.new.requests)
	if float64(n.failed) >= leastFailed*requests {
		verdict = t.failures.verdict()
	}
	if float64(n.slow) >= leastSlow*requests {
		slowness := t.slowness.verdict()
		if n.slow < leastSlowCount {
			slowness = min(slowness, Suspect)
		}
		verdict = max(verdict, slowness)
	}
	figures = fmt.Sprintf("%s failed %d of %d requests and was slow on %d, against %d of %d and %d on the old",
		t.Backend, n.failed, n.requests, n.slow, t.old.failed, t.old.requests, t.old.slow)
	if verdict != Worse && min(n.requests, t.old.requests) < enoughRequests {
		figures += ", which is too few to judge"
	}
	return verdict, figures
}
