package outlier

import (
	"math"
	"time"
)

const (
	// A failure on a route that fails at most this often elsewhere is one whole unit of evidence.
	rareFailure = 0.03
	// Past this share, a single failure of a route is no reason to be wary of its upstream.
	commonFailure = 0.15
	sharedFailure = 0.8

	maxEvidence   = 5
	evidenceDecay = 0.8 // for each success

	// Three failures in a row reach this, and so do three in four.
	failingEvidence = 2.5

	// An upstream's share of errors is an average over about this many requests.
	errorMemory = 32
)

// failures is the evidence that an upstream fails more than its peers do.
type failures struct {
	evidence    float64
	alone       bool // at its last failure, its peers had none on that route
	lastWasGood bool
	brokeAt     time.Time
	errors      float64 // the share of its answers that are not successes, 4xx included
}

func (r *Record) noteResult(route *Route, result Result) {
	r.errors -= r.errors / errorMemory
	if result != Success {
		r.errors += 1.0 / errorMemory
	}
	r.lastWasGood = result <= ClientError
	if r.lastWasGood && r.evidence == 0 {
		return
	}
	peers, results := route.peerFailures(r)
	// A few results can miss a route's usual failures, but the longer memory includes this upstream's own.
	expected := max(peers, route.failures)
	switch {
	case result == NoConnection:
		r.evidence, r.alone = r.evidence+1, true
	case r.lastWasGood:
		r.evidence = max(0, r.evidence*evidenceDecay-peers-0.001)
	case results == 0:
		r.evidence, r.alone = r.evidence+0.5, true
	case peers > sharedFailure: // so its earlier failures were probably the route's too
		r.evidence, r.alone = r.evidence*evidenceDecay, false
	default:
		surprise := math.Log(max(expected, rareFailure)) / math.Log(rareFailure)
		r.evidence, r.alone = r.evidence+math.Pow(surprise, 1.5), peers == 0 && expected < commonFailure
	}
	r.evidence = min(r.evidence, maxEvidence)
}

// Broke takes a response that began well and was cut short.
func (r *Record) Broke(route *Route, now time.Time) {
	r.brokeAt = now
	r.noteResult(route, Failure)
	route.add(sample{upstream: r, failed: true})
}

// Forgive forgets its failures.
func (r *Record) Forgive() { r.failures = failures{} }

// Failing reports whether it fails most of the requests that its peers serve.
func (r *Record) Failing() bool { return r.evidence >= failingEvidence }

// Outdoes reports whether it does clearly better than another.
func (r *Record) Outdoes(other *Record) bool { return r.lastWasGood && r.evidence < other.evidence/2 }

// Errors is the share of its recent results that were not successes, 4xx included.
func (r *Record) Errors() float64 { return r.errors }
