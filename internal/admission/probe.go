package admission

import (
	"math"
	"math/bits"
	"time"
)

const (
	// The wait inside the upstream that keeps its workers busy: this share of an answer's time, and at least this.
	targetShare = 0.4
	minTarget   = 50 * time.Millisecond

	// No later probe cuts the limit to less than the first share, nor a routine one to less than the second. A cut to over the third would not show.
	deepestProbe, routineProbe, shallowestProbe = 0.5, 0.65, 0.8
	// The first cut has helped if latency over rate falls to this share.
	firstGain = 0.9
	// Routine probes are at least this far apart, and this many answers' time.
	minProbeInterval = 4 * time.Second
	probeAnswers     = 32
)

// probe cuts the limit to that share of itself.
func (l *Limit) probe(share float64, now time.Time) {
	l.before, l.freedAtProbe = measurement{l.size, l.latency}, l.freed
	l.phase, l.size, l.measuredFrom, l.probedAt, l.metAt = probing, max(math.Floor(l.size*share), 1), l.sent, now, now
}

// shareAtWork is a little under the share of the limit that is not waiting in the upstream, by Little's law.
// The ratio of latencies can understate it, since among many workers only the quickest answers are measured.
func (l *Limit) shareAtWork(rate float64) float64 {
	return min(0.9*(1-rate*float64(l.latency-l.floor.latency)/l.size), shallowestProbe)
}

// leastWorkers is how many requests the upstream has long been seen to have without a queue.
func (l *Limit) leastWorkers() float64 {
	if l.usualRounds < memory {
		return 1
	}
	return max(l.usual.size, 1)
}

func targetWait(latency time.Duration) time.Duration {
	return max(minTarget, time.Duration(targetShare*float64(latency)))
}

// adjust follows a round of measurement. rate is the places freed in each nanosecond of it.
func (l *Limit) adjust(rate float64, now time.Time) {
	if l.phase == probing {
		l.endProbe(rate, now)
		return
	}
	target, wait := targetWait(l.floor.latency), l.latency-l.floor.latency
	l.ceiling.noteRound(l.latency)
	// By Little's law, this many more requests make that much more wait.
	size := l.size + rate*float64(target-wait)
	l.climbing = l.climbing && wait < target/2
	if l.climbing { // workers may be idle, and then the law understates it
		size = max(size, (1+targetShare)*l.size)
	}
	switch {
	case l.ceiling.binds(l.latency) && l.places >= leastCeiling-1 && l.probeIsDue(now): // met or not, since the queue may be partly ours
		l.size, l.testsCeiling = min(l.size, float64(l.places+1)), true
		l.probe(routineProbe, now)
	case l.metAt.Before(l.round.first.at): // the load sets the pace, so there is nothing to learn
	case wait > 2*target, wait > target/2 && l.probeIsDue(now):
		l.probe(max(l.shareAtWork(rate), routineProbe), now)
	default:
		l.size, l.measuredFrom = l.ceiling.bound(min(max(size, l.floor.size), 2*l.size), measurement{l.size, l.latency}), l.sent
	}
}

// endProbe takes the round that follows a cut, and cuts again, undoes it or settles.
func (l *Limit) endProbe(rate float64, now time.Time) {
	if l.testsCeiling {
		l.testsCeiling = false
		l.ceiling.noteCut(l.latency)
	}
	// In a queue, answers get quicker in proportion to the cut. Half of that will do.
	helped := float64(l.latency) < (1+l.size/l.before.size)/2*float64(l.before.latency)
	if !l.proven { // either figure can mislead alone. A cut takes from the latency if there is a queue, and otherwise from the rate
		helped = float64(l.latency)*l.rateBefore < firstGain*float64(l.before.latency)*rate
	}
	switch {
	case !helped && !l.proven && now.Sub(l.probedAt) < 4*l.before.latency: // it may yet
	case !helped && !l.proven:
		l.rise = rise{}
		l.cap(capGrowth*l.before.size, now)
	case helped && l.size > l.leastWorkers() && l.latency > l.floor.latency+targetWait(l.floor.latency)/3:
		l.proven = true
		l.probe(max(l.shareAtWork(rate), float64(l.floor.latency)/float64(l.latency), deepestProbe), now)
	default:
		l.phase, l.proven, l.floor, l.climbing, l.measuredFrom = steady, true, measurement{l.size, l.latency}, true, l.sent
		if !helped { // so it had no queue before the cut either
			l.size = l.before.size
		}
		l.size *= 1 + targetShare
		l.ceiling.noteFloor(l.latency, l.size)
		l.size = l.ceiling.bound(l.size, l.floor)
	}
}

// probeIsDue goes by the wall clock, so that instances which share the upstream probe together. Alone, each would measure the others' queue.
func (l *Limit) probeIsDue(now time.Time) bool {
	interval := minProbeInterval << bits.Len64(uint64(probeAnswers*l.floor.latency/minProbeInterval))
	due := now.Truncate(interval)
	return due.Sub(l.probedAt) > interval/2 && now.Sub(due) < interval/4
}
