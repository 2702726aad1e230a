// Package admission is the queue in which requests wait for an upstream. It knows nothing of HTTP.
package admission

import (
	"container/list"
	"context"
	"sync"
	"time"
)

// MaxWaiters is how many requests may wait in one queue.
const MaxWaiters = 10_000

// Reason is why a request has no upstream.
type Reason uint8

// Only Starting, Restarting and Unavailable can be ended by a probe.
const (
	Admitted    Reason = iota // it has one
	Starting                  // a first lookup or probe, or a silent upstream, will soon say more
	Restarting                // its backend is expected back, or is catching up. Its Try ends the wait
	Unavailable               // none may serve
	Full                      // those that may are at their limit
	Tried                     // it has tried those that may, and must pause before it returns
	Invalid                   // the config gives it nowhere to go, so waiting is no use
	AskPlugin                 // another module must be called, which only the request's own goroutine may do
	reasons
)

// Lookups and probes have timeouts of their own; this is only a backstop.
const maxStartingWait = time.Minute

// Request is what waits.
type Request interface {
	// Try seeks an upstream on the request's behalf. The lock is held, on any goroutine.
	Try(now time.Time) Reason
	// Poll does so on the request's own goroutine, and may let go of the lock meanwhile. It also
	// returns how soon to poll again, for a change that nobody will announce, or 0.
	Poll() (Reason, time.Duration)
	// Arrival is when the request came.
	Arrival() time.Time
}

// Queue is first in, first out. Whoever frees an upstream calls Dispatch, which picks on the
// waiters' behalf, so a newcomer never takes what a waiter could use. Its methods need Lock held.
type Queue struct {
	Lock sync.Locker

	waiters     list.List
	counts      [reasons]int
	dispatching bool
}

type waiter struct {
	request Request
	arrival time.Time
	since   time.Time
	until   time.Time
	reason  Reason
	place   *list.Element // nil once it has left
	wake    chan struct{}
}

// Len is the number of waiters.
func (q *Queue) Len() int { return q.waiters.Len() }

// Count is the number that wait for one reason.
func (q *Queue) Count(reason Reason) int { return q.counts[reason] }

// Waits reports whether a request that would wait until the given time should wait now.
func Waits(reason Reason, now, until time.Time) bool {
	return reason == Starting || reason == Restarting || reason != Admitted && reason != Invalid && now.Before(until)
}

func (w *waiter) deadline() time.Time {
	if backstop := w.since.Add(maxStartingWait); w.reason == Starting && backstop.After(w.until) {
		return backstop
	}
	if w.reason == Restarting {
		return time.Now().Add(maxStartingWait)
	}
	return w.until
}

// Wait returns once the request is admitted, its time is up or ctx ends. It lets go of the lock
// meanwhile, and then calls onWait first. poll is as Request.Poll returns it. The queue must have room.
func (q *Queue) Wait(ctx context.Context, request Request, reason Reason, poll time.Duration, until time.Time, onWait func()) {
	w := &waiter{request: request, arrival: request.Arrival(), since: time.Now(), until: until, reason: reason, wake: make(chan struct{}, 1)}
	q.insert(w)
	q.counts[reason]++
	defer q.remove(w)
	for w.place != nil && time.Now().Before(w.deadline()) {
		sleep := time.Until(w.deadline())
		if left := time.Until(until); left > 0 {
			sleep = left
		}
		if poll > 0 {
			sleep = min(sleep, poll)
		}
		q.sleep(ctx, w, sleep, onWait)
		if w.place == nil || ctx.Err() != nil {
			return
		}
		// While it polls, nobody else may pick for it.
		w.request, onWait = nil, nil
		reason, poll = request.Poll()
		q.update(w, reason, time.Now())
		w.request = request
	}
}

// insert puts w last. But a request that found the outage for itself is older than those that came meanwhile.
func (q *Queue) insert(w *waiter) {
	w.place = q.waiters.PushBack(w)
	next := w.place
	for before := next.Prev(); w.reason == Restarting && before != nil && before.Value.(*waiter).arrival.After(w.arrival); before = before.Prev() {
		next = before
	}
	q.waiters.MoveBefore(w.place, next)
}

func (q *Queue) sleep(ctx context.Context, w *waiter, d time.Duration, first func()) {
	q.Lock.Unlock()
	defer q.Lock.Lock()
	if first != nil {
		first()
	}
	select {
	case <-ctx.Done():
	case <-w.wake:
	case <-time.After(d):
	}
}

func (q *Queue) update(w *waiter, reason Reason, now time.Time) {
	if reason == AskPlugin {
		w.signal()
		return
	}
	if (reason == Restarting || reason == Starting) && w.reason != reason && w.request != nil {
		w.signal() // for its new time to poll
	}
	q.counts[w.reason]--
	q.counts[reason]++
	w.reason = reason
	if !Waits(reason, now, w.until) {
		q.remove(w)
		w.signal()
	}
}

func (w *waiter) signal() {
	select {
	case w.wake <- struct{}{}:
	default:
	}
}

func (q *Queue) remove(w *waiter) {
	if w.place != nil {
		q.waiters.Remove(w.place)
		q.counts[w.reason]--
		w.place = nil
	}
}

// Dispatch serves whichever waiters it can, oldest first, until it has served or woken one and exhausted says that there is no more to give.
func (q *Queue) Dispatch(exhausted func(Reason) bool) {
	if q.dispatching || q.waiters.Len() == 0 {
		return
	}
	q.dispatching = true // a pick can itself change the pool
	defer func() { q.dispatching = false }()
	now := time.Now()
	for place := q.waiters.Front(); place != nil; {
		w := place.Value.(*waiter)
		place = place.Next()
		if w.request == nil || len(w.wake) > 0 { // it is about to look for itself
			continue
		}
		reason := w.request.Try(now)
		q.update(w, reason, now)
		if (reason == Admitted || reason == AskPlugin) && exhausted(reason) {
			return
		}
	}
}
