package outlier

import "time"

const (
	// An upstream has a queue while so many answers in a row are this much later than
	// their routes' calm ones. One prompt answer shows that there is no standing queue.
	lateAnswers           = 4
	shortDelay, longDelay = 50 * time.Millisecond, 250 * time.Millisecond

	// The sign lasts at least this long after the last late answer.
	queueLasts = time.Second
	// If an even share for this long has not cleared it, there is no queue: the routes have become slower.
	maxQueueing = 20 * time.Second

	// Two late answers are enough, if they come so slowly that this many requests would take this much longer than usual.
	manyRequests, longBacklog = 16, 2 * time.Second
)

// queue is the evidence that requests wait inside an upstream, for shortDelay and for longDelay.
type queue struct {
	short, long lateness
	// One that was slow to work off a long backlog has no room for more, even once it has caught up.
	swampedUntil time.Time
}

type lateness struct {
	answers      int
	since, until time.Time
	calm         time.Duration // of the last one's route
}

func (r *Record) noteQueue(route *Route, took time.Duration, answered bool, now time.Time) {
	r.short.note(route, shortDelay, took, answered, now)
	r.long.note(route, longDelay, took, answered, now)
	if r.long.shown(now) && r.long.since.After(route.doubtedAt) && took > route.calm.most+longBacklog {
		r.swampedUntil = now.Add(min(now.Sub(r.long.since), maxQueueing))
	}
	switch doubted := now.Sub(route.doubtedAt); {
	case r.long.shown(now) && r.long.since.After(route.doubtedAt) && route.formerCalm.most > 0 && doubted < maxQueueing:
		route.calm, route.formerCalm = route.formerCalm, span{} // more requests made it later still, so it was a queue
		route.queueLimit = 2 * max(route.queueLimit, maxQueueing)
	case answered && r.short.shown(now) && route.calm.most > 0 && took > route.calm.most+shortDelay && now.Sub(r.short.since) > max(route.queueLimit, maxQueueing):
		route.calm, route.formerCalm, route.doubtedAt = span{}, route.calm, now
	}
}

func (l *lateness) note(route *Route, delay, took time.Duration, answered bool, now time.Time) {
	switch calm := route.calm; {
	case calm.most == 0:
	case answered && took < calm.least+delay:
		l.answers = 0
	case took > calm.most+delay:
		if l.answers == 0 || now.After(l.until) {
			l.answers, l.since = 0, now
		}
		l.answers, l.until, l.calm = l.answers+1, now.Add(queueLasts+2*took), calm.most
	}
}

func (l *lateness) shown(now time.Time) bool { return l.answers >= lateAnswers && now.Before(l.until) }

// Queueing reports whether it has a standing queue, if only a short one.
func (r *Record) Queueing(now time.Time) bool { return r.short.shown(now) || r.Overloaded(now) }

// Overloaded reports whether that is so long that more requests would only delay or fail those that it has.
func (r *Record) Overloaded(now time.Time) bool {
	late := &r.short
	return r.long.shown(now) || now.Before(r.swampedUntil) || late.answers >= 2 && now.Before(late.until) && r.Load(now) >= manyRequests &&
		time.Duration(r.Load(now))*now.Sub(late.since) > time.Duration(late.answers-1)*(late.calm+longBacklog)
}

// Timing reports whether an answer that took so long was in no queue, or probably in one.
func (r *Route) Timing(took time.Duration) (prompt, late bool) {
	return took < r.calm.least+shortDelay, r.calm.most > 0 && took > r.calm.most+shortDelay
}
