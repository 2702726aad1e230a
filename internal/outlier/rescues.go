package outlier

import "time"

// Routes that have turned slow look stuck, and would fill their upstream's peers too.
// So a few rescues go first, and the rest once one of those has been answered in time.
const (
	firstOfRoute = 2
	firstOfPool  = firstOfRoute + 1 // so that one slow route does not hold up the others
	// A peer may go on with a request that was hung up on, so only time forgets one.
	unansweredFor = 10 * time.Second
)

// rescues counts the first rescues, of a route or of the pool.
type rescues struct {
	unanswered          int
	beganAt, answeredAt time.Time
}

func (r *rescues) allow(first int, stuckSince, now time.Time) bool {
	if now.Sub(r.beganAt) >= unansweredFor {
		r.unanswered = 0
	}
	return r.unanswered < first || stuckSince.Before(r.answeredAt)
}

// MayRescue reports whether a stuck request, which began then, may go to a second upstream.
func (t *Routes) MayRescue(route *Route, begun, now time.Time) bool {
	return route.rescues.allow(firstOfRoute, begun, now) && t.rescues.allow(firstOfPool, begun, now)
}

// BeginRescue is MayRescue, and counts the rescue.
func (t *Routes) BeginRescue(route *Route, begun, now time.Time) bool {
	may := t.MayRescue(route, begun, now)
	for _, r := range []*rescues{&route.rescues, &t.rescues} {
		if may && !begun.Before(r.answeredAt) {
			r.unanswered, r.beganAt = r.unanswered+1, now
		}
	}
	return may
}

// UndoRescue takes one that occupies no upstream, or no longer.
func (t *Routes) UndoRescue(route *Route) {
	for _, r := range []*rescues{&route.rescues, &t.rescues} {
		r.unanswered = max(r.unanswered-1, 0)
	}
}

// NoteRescueAnswer takes one that had a response of any status after so long.
func (t *Routes) NoteRescueAnswer(route *Route, took time.Duration, now time.Time) {
	if route.outlastedBy(took, MinPatience) {
		t.UndoRescue(route)
		return
	}
	route.rescues = rescues{answeredAt: now}
	t.rescues = route.rescues
}
