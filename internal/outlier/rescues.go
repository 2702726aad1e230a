package outlier

import "time"

const (
	firstRescues    = 2
	firstRescueWait = 10 * time.Second
	promptRescue    = MinPatience / 4
)

// rescues keeps a route that has turned slow, and so looks stuck, from filling its upstream's peers too:
// a few of its requests go first, and the rest only once one of those has been answered promptly.
type rescues struct {
	unanswered            int
	rescuedAt, answeredAt time.Time
}

// MayRescue reports whether a stuck request, which began then, may go to a second upstream.
func (r *rescues) MayRescue(begun, now time.Time) bool {
	if now.Sub(r.rescuedAt) >= firstRescueWait { // one that was hung up on may hold a worker still, so only time forgets it
		r.unanswered = 0
	}
	return r.unanswered < firstRescues || begun.Before(r.answeredAt)
}

// BeginRescue is MayRescue, and counts the rescue.
func (r *rescues) BeginRescue(begun, now time.Time) bool {
	may := r.MayRescue(begun, now)
	if may && !begun.Before(r.answeredAt) {
		r.unanswered, r.rescuedAt = r.unanswered+1, now
	}
	return may
}

// UndoRescue takes one that occupies no upstream, or no longer.
func (r *rescues) UndoRescue() { r.unanswered = max(r.unanswered-1, 0) }

// NoteRescueAnswer takes one that had a response of any status after so long.
func (r *Route) NoteRescueAnswer(took time.Duration, now time.Time) {
	if r.outlastedBy(took, promptRescue) {
		r.UndoRescue()
	} else {
		r.unanswered, r.answeredAt = 0, now
	}
}
