// Package admission is the queue in which requests wait for an upstream, and the limit that an upstream is learned to have.
// It knows nothing of HTTP.
package admission

import (
	"container/list"
	"context"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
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
	// Lane is that of the upstreams which it has just found Full, and whom it counts for.
	Lane() (*Lane, Client)
}

// Patience is how long a request may wait.
type Patience struct {
	Arrival time.Time
	// Until is for any reason, and UntilIfFull for that one, if it is later.
	Until, UntilIfFull time.Time
	// OldestFirst keeps the queue from standing.
	OldestFirst bool
}

func (p Patience) until(reason Reason) time.Time {
	if reason == Full && p.UntilIfFull.After(p.Until) {
		return p.UntilIfFull
	}
	return p.Until
}

// Waits reports whether the request should wait now.
func (p Patience) Waits(reason Reason, now time.Time) bool {
	return reason == Starting || reason == Restarting || reason != Admitted && reason != Invalid && now.Before(p.until(reason))
}

// Queue is first in, first out, except that those who wait for a place on a full upstream go in their Lane's order. Whoever
// frees an upstream has it pick on the waiters' behalf, so a newcomer never takes what a waiter could use. Its methods need Lock held.
type Queue struct {
	Lock sync.Locker

	fullWaiters
	others      list.List
	counts      [reasons]int
	joined      uint64
	dispatching bool
}

type waiter struct {
	Patience
	request Request
	number  uint64
	since   time.Time
	reason  Reason
	place   *list.Element // nil once it has left
	wake    chan struct{}
	polling bool
	refused bool

	share   *Share // nil unless it is in a lane
	inShare *list.Element
}

// Len is the number of waiters.
func (q *Queue) Len() int { return q.full.Len() + q.others.Len() }

// Count is the number that wait for one reason.
func (q *Queue) Count(reason Reason) int { return q.counts[reason] }

func (w *waiter) deadline() time.Time {
	if backstop := w.since.Add(maxStartingWait); w.reason == Starting && backstop.After(w.Until) {
		return backstop
	}
	if w.reason == Restarting {
		return time.Now().Add(maxStartingWait)
	}
	return w.until(w.reason)
}

// isLooking reports whether it is about to seek an upstream for itself, so that nobody else may.
func (w *waiter) isLooking() bool { return w.polling || len(w.wake) > 0 }

// Wait returns once the request is admitted, its time is up or ctx ends, or with false if the queue has no room for it.
// It lets go of the lock meanwhile, and then calls onWait first. poll is as Request.Poll returns it.
func (q *Queue) Wait(ctx context.Context, request Request, patience Patience, reason Reason, poll time.Duration, onWait func()) (hadRoom bool) {
	q.joined++
	w := &waiter{Patience: patience, request: request, number: q.joined, since: time.Now(), wake: make(chan struct{}, 1)}
	q.insert(w, reason, w.since)
	defer q.remove(w)
	if q.Len() > MaxWaiters {
		victim := q.victim(w)
		victim.refused = true
		q.remove(victim)
		wake.Up(victim.wake)
	}
	for w.place != nil && time.Now().Before(w.deadline()) {
		sleep := time.Until(w.deadline())
		if left := time.Until(w.Until); left > 0 {
			sleep = left
		}
		if poll > 0 {
			sleep = min(sleep, poll)
		}
		q.sleep(ctx, w, sleep, onWait)
		if w.place == nil || ctx.Err() != nil {
			break
		}
		w.polling, onWait = true, nil
		reason, poll = request.Poll()
		q.update(w, reason, time.Now())
		w.polling = false
	}
	return !w.refused
}

func (q *Queue) listOf(reason Reason) *list.List {
	if reason == Full {
		return &q.full
	}
	return &q.others
}

// insert puts w last. But a request that found the outage for itself is older than those that came meanwhile.
func (q *Queue) insert(w *waiter, reason Reason, now time.Time) {
	if reason == Full {
		q.noteFull(w.OldestFirst, now)
		q.enterLane(w, false)
	}
	waiters := q.listOf(reason)
	w.reason, w.place = reason, waiters.PushBack(w)
	q.counts[reason]++
	next := w.place
	for before := next.Prev(); reason == Restarting && before != nil && before.Value.(*waiter).Arrival.After(w.Arrival); before = before.Prev() {
		next = before
	}
	waiters.MoveBefore(w.place, next)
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
	switch was := w.reason; {
	case w.place == nil: // it was refused while it polled
	case reason == AskPlugin:
		wake.Up(w.wake)
	case !w.Waits(reason, now):
		if was == Full && reason == Admitted {
			q.growth--
		}
		q.remove(w)
		wake.Up(w.wake)
	case reason == Full && was == Full:
		q.enterLane(w, w.share == nil)
	case reason != was:
		if !w.polling && (reason == Restarting || reason == Starting || reason == Full || was == Full) {
			wake.Up(w.wake) // for its new time to poll
		}
		if reason == Full || was == Full {
			q.remove(w)
			q.insert(w, reason, now)
		} else {
			q.counts[was]--
			q.counts[reason]++
			w.reason = reason
		}
	}
}

func (q *Queue) remove(w *waiter) {
	if w.place != nil {
		q.listOf(w.reason).Remove(w.place)
		q.counts[w.reason]--
		w.place = nil
		w.leaveLane()
	}
}

// Dispatch serves whichever waiters it can, but for those that Fill does. It takes the oldest
// first, until it has served or woken one and exhausted says that there is no more to give.
func (q *Queue) Dispatch(exhausted func(Reason) bool) { q.dispatch(&q.others, exhausted) }

// Review has every waiter try again, after a change that may bear on any.
func (q *Queue) Review() {
	never := func(Reason) bool { return false }
	q.dispatch(&q.others, never)
	q.Fill()
	q.dispatch(&q.full, never)
}

func (q *Queue) dispatch(waiters *list.List, exhausted func(Reason) bool) {
	if q.dispatching || waiters.Len() == 0 {
		return
	}
	q.dispatching = true // a pick can itself change the pool
	defer func() { q.dispatching = false }()
	now := time.Now()
	for place := waiters.Front(); place != nil; {
		w := place.Value.(*waiter)
		place = place.Next()
		if w.isLooking() {
			continue
		}
		reason := w.request.Try(now)
		q.update(w, reason, now)
		if (reason == Admitted || reason == AskPlugin) && exhausted(reason) {
			return
		}
	}
}
