package admission

import "time"

const (
	// A step is a round whose quickest answer took this much longer than the last step's, with more requests behind it.
	stepFactor = 1.3
	// A slow round that takes this much longer than the one before is no step, but an upstream that has turned slower.
	jumpFactor, slowRound = 4, 250 * time.Millisecond
	// Chance may make a step or two. A queue goes on making them.
	suspectSteps, sureSteps = 2, 4
	minBacklog              = 12
	// Of the upstream's requests, a step with no cap needs the first share to be behind its answer. With the second it counts twice, since chance then plays little part.
	someInOrder, mostInOrder = 0.33, 0.7
)

// round is a few answers in a row, each to a later request than any answered before.
// Slow routes and long polls are overtaken and so left out, but no request overtakes a queue.
type round struct {
	first, quickest answer
	answers         int
	total           time.Duration
}

type answer struct {
	number uint64
	at     time.Time
	took   time.Duration
	places int    // that were taken
	behind uint64 // requests sent since
	freed  uint64 // places so far
}

// queued is the share of the upstream's requests that may be in a queue.
func (a answer) queued() float64 { return float64(a.behind) / float64(max(a.places, 1)) }

func (r *round) add(a answer) {
	if r.answers == 0 {
		r.first, r.quickest = a, a
	} else if a.took < r.quickest.took {
		r.quickest = a
	}
	r.answers++
	r.total += a.took
}

func (r *round) mean() time.Duration { return r.total / time.Duration(r.answers) }

// rise is the evidence of a queue in the upstream: answers that keep getting later as requests pile up.
type rise struct {
	base, last answer
	steps      int
	previous   time.Duration // the last round's
}

// add takes a round's quickest answer, and reports whether it is a step that leaves a queue suspected. Under a cap, requests cannot pile up.
func (r *rise) add(a answer, capped bool) bool {
	jumped := a.took > max(jumpFactor*r.previous, slowRound) || r.previous == 0
	// Under a cap, a dip that leaves answers far later than they were is chance.
	fell := a.took < r.base.took || float64(a.took)*stepFactor < float64(r.last.took) && (!capped || a.took < jumpFactor*r.base.took)
	r.previous = a.took
	switch {
	case jumped || fell:
		r.base, r.last, r.steps = a, answer{}, 0
		return false
	case a.behind < minBacklog, !capped && (a.queued() < someInOrder || a.behind <= r.last.behind),
		a.took < r.base.took+targetWait(r.base.took), float64(a.took) < stepFactor*float64(r.last.took):
		return false
	}
	r.steps, r.last = r.steps+1, a
	if a.queued() >= mostInOrder {
		r.steps++
	}
	return r.steps >= suspectSteps
}
