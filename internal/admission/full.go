package admission

import (
	"container/heap"
	"container/list"
	"slices"
	"time"
)

// A queue is standing once it has lasted for one of these, and then not shrunk in another. Until then it is a burst.
const burstInterval = 500 * time.Millisecond

// fullWaiters are those that wait for a place on a full upstream.
type fullWaiters struct {
	full  list.List // in the order that they came
	lanes []*Lane   // that may have any

	standing  bool
	checkedAt time.Time
	growth    int // since then, but for those that gave up
	checked   bool
}

// LongestWait is how long the oldest request that waits for a place has.
func (q *Queue) LongestWait(now time.Time) time.Duration {
	if q.full.Len() == 0 {
		return 0
	}
	return now.Sub(q.full.Front().Value.(*waiter).since)
}

// noteFull takes a request that begins to wait for a place.
func (q *Queue) noteFull(oldestFirst bool, now time.Time) {
	q.growth++
	switch {
	case q.full.Len() == 0:
		q.standing, q.checked, q.checkedAt, q.growth = false, false, now, 1
	case q.standing || oldestFirst || now.Sub(q.checkedAt) < burstInterval:
	case q.checked && q.growth >= 0:
		q.standing = true
		for _, l := range q.lanes {
			heap.Init(&l.next)
		}
	default:
		q.checked, q.checkedAt, q.growth = true, now, 0
	}
}

// enterLane puts w in the lane of the upstreams that it found full. One that had its turn and could not use it keeps it.
func (q *Queue) enterLane(w *waiter, hadTurn bool) {
	lane, client := w.request.Lane()
	if w.share != nil && w.share.lane == lane {
		return
	}
	w.leaveLane()
	if !slices.Contains(q.lanes, lane) {
		lane.next.before, lane.heaviest.before = q.servedBefore, refusedBefore
		q.lanes = append(q.lanes, lane)
	}
	lane.add(w, client, hadTurn && !q.standing)
}

// first returns the share that comes first among the tops of the lanes' heaps, or nil.
func first(lanes []*Lane, heapOf func(*Lane) *shareHeap) (best *Share) {
	for _, l := range lanes {
		if h := heapOf(l); h.Len() > 0 && (best == nil || h.before(h.shares[0], best)) {
			best = h.shares[0]
		}
	}
	return best
}

// Fill gives free places to those that wait for one, in the lanes' order. A lane is done when its first waiter finds none.
func (q *Queue) Fill() {
	if q.dispatching || len(q.lanes) == 0 {
		return
	}
	q.dispatching = true
	defer func() { q.dispatching = false }()
	q.lanes = slices.DeleteFunc(q.lanes, func(l *Lane) bool { return l.next.Len() == 0 })
	open, now := slices.Clone(q.lanes), time.Now()
	for {
		s := first(open, func(l *Lane) *shareHeap { return &l.next })
		if s == nil {
			return
		}
		w := s.end(q.standing)
		if w.isLooking() {
			w.leaveLane()
			continue
		}
		reason := w.request.Try(now)
		q.update(w, reason, now)
		if w.share != nil && w.share.lane == s.lane { // it found none, or has been woken to ask a plugin
			open = slices.DeleteFunc(open, func(l *Lane) bool { return l == s.lane })
		}
	}
}

// victim is the waiter that makes room in a queue that has none: the heaviest client's last in line, or else the newcomer.
func (q *Queue) victim(newcomer *waiter) *waiter {
	if s := first(q.lanes, func(l *Lane) *shareHeap { return &l.heaviest }); s != nil {
		return s.end(!q.standing)
	}
	return newcomer
}
