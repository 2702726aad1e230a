package outlier

import "time"

const (
	// An upstream is overloaded while so many answers in a row are this much later than
	// their routes' calm ones. One prompt answer shows that there is no standing queue.
	lateAnswers = 4
	queueDelay  = 250 * time.Millisecond

	// The sign lasts at least this long after the last late answer.
	overloadLasts = time.Second
	// If an even share for this long has not cleared it, there is no queue: the routes have become slower.
	maxOverload = 20 * time.Second
)

// queue is the evidence that requests wait inside an upstream.
type queue struct {
	late                 int
	lateSince, lateUntil time.Time
}

func (r *Record) noteQueue(route *Route, took time.Duration, answered bool, now time.Time) {
	switch calm := route.calm; {
	case calm.most == 0:
	case answered && took < calm.least+queueDelay:
		r.late = 0
	case took > calm.most+queueDelay:
		if r.late == 0 || now.After(r.lateUntil) {
			r.late, r.lateSince = 0, now
		}
		r.late, r.lateUntil = r.late+1, now.Add(overloadLasts+2*took)
		if answered && now.Sub(r.lateSince) > maxOverload {
			route.calm = span{}
		}
	}
}

// Overloaded reports whether it has a standing queue, so that more requests would only delay or fail those that it has.
func (r *Record) Overloaded(now time.Time) bool {
	return r.late >= lateAnswers && now.Before(r.lateUntil)
}

// Late reports whether an answer that took so long had probably been in a queue, if only a short one.
func (r *Route) Late(took time.Duration) bool {
	return r.calm.most > 0 && took > r.calm.most+queueDelay/5
}
