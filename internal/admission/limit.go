package admission

import (
	"time"
)

const (
	// Evidence is wanted soon, and a measurement is wanted exact.
	evidenceAnswers, measuredAnswers = 3, 8
	minRound                         = 20 * time.Millisecond

	// A cap that shows nothing grows by this much, which in a queue makes another step.
	capGrowth    = 1.5
	capMetWithin = 150 * time.Millisecond

	// The limit goes when no request has met it, or nothing has been learned, for this long.
	limitLasts = 5 * time.Second

	// So many clients in a row that gave up, with no answer between, show a backlog that is too long to measure.
	maxGivenUp = 8
	leastGuess = 2

	memory = 16 // rounds
)

type phase uint8

const (
	unlimited phase = iota
	capped          // a queue is suspected, so the upstream gets no more than it has
	probing         // the limit has been cut, to see how quick answers are with no queue
	steady          // the limit keeps answers a little slower than that
)

// Limit learns how many requests an upstream can work on. There is none until answers show a queue.
type Limit struct {
	counts
	phase  phase
	size   float64
	proven bool // a cut has been seen to help

	round        round
	measuredFrom uint64 // requests up to this one were sent under another size
	rise         rise
	cappedUntil  time.Time
	givenUp      int

	before       measurement // the latest probe's cut
	floor        measurement // with no queue
	climbing     bool        // no answer has waited since
	testsCeiling bool        // the probe does
	ceiling      ceiling
	probedAt     time.Time
	freedAtProbe uint64
	rateBefore   float64 // at which places were freed, on the way down to the cut
	metAt        time.Time
	evidenceAt   time.Time
}

// counts outlast a limit.
type counts struct {
	places         int
	sent, answered uint64 // the numbers of the newest requests that have been
	freed          uint64
	latency        time.Duration // the last round's mean
	usual          measurement   // the places taken and the latency, with no limit
	usualRounds    int
}

type measurement struct {
	size    float64
	latency time.Duration
}

// add makes m a moving average, which no one round can move far.
func (m *measurement) add(next measurement) {
	if m.latency == 0 {
		*m = next
	}
	m.size += (min(next.size, 2*m.size) - m.size) / memory
	m.latency += (min(next.latency, 2*m.latency) - m.latency) / memory
}

// Place is a request's place under a Limit.
type Place struct {
	number uint64
	taken  bool
}

// Taken is false once it has been freed.
func (p Place) Taken() bool { return p.taken }

// Size is the limit, or 0 if there is none.
func (l *Limit) Size() int { return int(l.size + 0.5) }

// Proven reports whether there is a limit that has been seen to help. Until then it may delay a request, but not refuse it.
func (l *Limit) Proven() bool { return l.proven }

// Full reports whether there is no place.
func (l *Limit) Full() bool { return l.phase != unlimited && l.places >= l.Size() }

// Take counts a request that is about to be sent.
func (l *Limit) Take(now time.Time) Place {
	l.sent++
	l.places++
	if l.phase == probing && l.sent == l.measuredFrom+1 { // the places have come down to the cut
		l.rateBefore = float64(l.freed-min(l.freedAtProbe, l.freed)) / float64(max(now.Sub(l.probedAt), 1))
	}
	if l.Full() {
		l.metAt = now
	}
	return Place{l.sent, true}
}

// Free gives a place back, unless it has been.
func (l *Limit) Free(p *Place) {
	if p.taken {
		p.taken = false
		l.places--
		l.freed++
	}
}

// PlaceLasts is how long a request keeps its place. After that it is probably a long poll.
func (l *Limit) PlaceLasts() time.Duration { return max(time.Second, 4*l.latency) }

// NoteGivenUp takes a request whose client left after far longer than its route takes.
func (l *Limit) NoteGivenUp(now time.Time) {
	l.givenUp, l.evidenceAt = l.givenUp+1, now
	l.freedAtProbe++ // it is no part of rateBefore
	enough := l.places / 2
	if l.phase >= probing { // those from before the cut are to be expected
		enough = 3 * l.Size()
	}
	if l.givenUp >= max(maxGivenUp, enough) {
		l.givenUp, l.size, l.floor = 0, max(l.usual.size, leastGuess), l.usual
		l.probe(1, now)
		l.before.latency = time.Hour // any answer is an improvement
	}
}

// NoteAnswer takes a successful response.
func (l *Limit) NoteAnswer(p Place, took time.Duration, now time.Time) {
	l.givenUp = 0
	if p.number <= l.answered {
		return
	}
	l.answered, l.evidenceAt = p.number, now
	a, r := answer{p.number, now, took, l.places, l.sent - p.number, l.freed}, &l.round
	measures := l.phase >= probing && p.number > l.measuredFrom
	switch {
	case l.phase >= probing && !measures && l.proven:
		return
	case measures && r.first.number <= l.measuredFrom:
		*r = round{}
	}
	r.add(a)
	length, freed := now.Sub(r.first.at), float64(a.freed-r.first.freed)
	switch {
	case length < minRound:
		return
	case !measures && r.answers >= evidenceAnswers && length >= r.quickest.took/8:
		l.latency = r.mean()
		l.weigh(now)
	case measures && (r.answers >= l.answersToMeasure() && freed >= l.size || length > time.Second+2*r.mean()):
		l.latency = r.mean()
		l.adjust(freed/float64(length), now)
	default:
		return
	}
	*r = round{}
}

func (l *Limit) answersToMeasure() int {
	if l.testsCeiling {
		return 3 * measuredAnswers
	}
	return measuredAnswers
}

// weigh follows a round of evidence. By the time that answers show a queue, it is far longer than they show.
// So a suspicion is enough for a cap, which costs little, while the backlog has time to make more steps.
func (l *Limit) weigh(now time.Time) {
	steps := l.rise.steps
	if l.phase == unlimited && steps == 0 {
		l.usual.add(measurement{float64(l.places + 1), l.latency})
		l.usualRounds++
	}
	quickest := l.round.quickest
	if l.phase == capped { // where requests take turns on a core, the quickest is only the shortest
		quickest.took = (quickest.took + l.latency) / 2
	}
	switch {
	case l.phase == probing: // the backlog from before the first cut is only now showing its length
		l.before.latency = max(l.before.latency, l.latency)
	case !l.rise.add(quickest, l.phase == capped && l.metAt.After(l.round.first.at)):
		if l.rise.steps < steps { // it was chance
			l.cappedUntil = now
		}
	case l.rise.steps >= sureSteps:
		l.size, l.floor = float64(l.places), l.usual
		l.probe(min(max(1-l.rise.last.queued(), 1-mostInOrder, l.leastWorkers()/l.size), deepestProbe), now)
	default:
		l.cap(float64(l.places), now)
	}
}

func (l *Limit) cap(size float64, now time.Time) {
	l.phase, l.size, l.cappedUntil = capped, max(size, 1), now.Add(minRound+l.latency*3/2)
}

// Expire lifts a cap that has had its time, and drops a limit that is no longer needed or no longer known.
func (l *Limit) Expire(now time.Time) {
	if l.Full() {
		l.metAt = now
	}
	switch {
	case l.phase == unlimited, l.phase == capped && now.Before(l.cappedUntil):
	case l.phase == probing && !l.proven && l.places < l.Size()/2 && now.Sub(l.metAt) > 2*capMetWithin: // it was a burst, and has passed
		l.Drop()
	case l.phase == capped && now.Sub(l.metAt) < capMetWithin: // to lift it at once would put all that are waiting in the queue, if there is one
		l.cap(capGrowth*l.size, now)
	case l.phase == capped:
		l.phase, l.size, l.rise.steps = unlimited, 0, min(l.rise.steps, suspectSteps)
	case now.Sub(l.metAt) > limitLasts, now.Sub(l.evidenceAt) > max(limitLasts, l.PlaceLasts()):
		l.Drop()
	}
}

// Drop ends the limit, and forgets the evidence for it.
func (l *Limit) Drop() { *l = Limit{counts: l.counts} }
