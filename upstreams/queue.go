package upstreams

import (
	"container/list"
	"context"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const (
	// MaxHeld is how many requests may wait in one pool.
	MaxHeld = 10_000

	// HurriedInterval is how often to look for a way out for waiting requests.
	HurriedInterval = 250 * time.Millisecond

	// Lookups and probes have timeouts of their own; this is only a backstop.
	maxStartupWait = time.Minute
)

// waiter is a request in the queue. Whoever changes the pool picks on its
// behalf, oldest first, so a newcomer never takes what a waiter could use.
type waiter struct {
	ledger    *ledger
	selection *Selection
	until     time.Time
	place     *list.Element
	why       miss
	lease     *Lease
	served    chan struct{} // closed when it has left the queue
}

// Acquire leases an untried upstream. If there is none, it waits for one until
// the given time, or while a first lookup or probe is under way. onWait, if not
// nil, is called before it waits.
func (s *Selection) Acquire(ctx context.Context, now, until time.Time, onWait func()) (*Lease, *outcome.Error) {
	lease, w, err := s.pickOrQueue(s.expand(), now, until)
	if w == nil {
		return lease, err
	}
	if onWait != nil {
		onWait()
	}
	return w.wait(ctx)
}

func (s *Selection) pickOrQueue(expansions []expansion, now, until time.Time) (*Lease, *waiter, *outcome.Error) {
	p := s.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	s.resolve(expansions, now)
	lease, why := s.retry(now)
	if lease != nil {
		return lease, nil, nil
	}
	w := &waiter{ledger: p.ledger, selection: s, until: until, why: why}
	if !w.waits(now) {
		return nil, nil, why.err()
	}
	if p.waiters.Len() >= MaxHeld {
		return nil, nil, outcome.Refusal(outcome.ConnectionLimit, "too many requests are waiting for an upstream")
	}
	w.served, w.place = make(chan struct{}), p.waiters.PushBack(w)
	if p.waiters.Len() == 1 {
		p.current.wakeChecks()
	}
	return nil, w, nil
}

// retry picks, from the pool's successor if the request may follow it there.
func (s *Selection) retry(now time.Time) (*Lease, miss) {
	if p, next := s.pool, s.pool.current; p != next && p.activated && p.Named && p.Name == next.Name &&
		p.Client.Settings == next.Client.Settings && !p.perRequest && !next.perRequest {
		s.use(next)
	}
	lease, why := s.pick(now)
	if lease == nil && why.view != nil && !why.full {
		s.pool.hurry(why.view, now)
	}
	return lease, why
}

func (w *waiter) waits(now time.Time) bool {
	return w.why.pending || now.Before(w.until) && (w.why.view == nil || w.why.view.invalid == "")
}

func (w *waiter) wait(ctx context.Context) (*Lease, *outcome.Error) {
	s := w.selection
	backstop := time.Now().Add(maxStartupWait)
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			w.leave()
			return nil, outcome.Interrupted(ctx)
		case <-w.served:
		case <-timer.C:
		}
		var expansions []expansion
		if s.views != nil { // such a selection never changes pools
			expansions = s.expand()
		}
		sleep, err := w.poll(expansions, backstop)
		if sleep == 0 {
			return w.lease, err
		}
		timer.Reset(sleep)
	}
}

// poll looks for what announces nothing: the end of the wait, a breaker that has
// closed, a plugin's new answer. It returns how long to sleep, or 0 if the wait is over.
func (w *waiter) poll(expansions []expansion, backstop time.Time) (time.Duration, *outcome.Error) {
	s, l := w.selection, w.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	silent := s.pool.discovers || s.pool.Breaker != nil
	if w.place != nil && silent {
		s.resolve(expansions, now)
		w.lease, w.why = s.retry(now)
	}
	end := w.until
	if w.why.pending && backstop.After(end) {
		end = backstop
	}
	if w.lease != nil || w.place == nil || !w.waits(now) || !now.Before(end) {
		l.dequeue(w)
		if w.lease != nil {
			return 0, nil
		}
		return 0, w.why.err()
	}
	if now.Before(w.until) {
		end = w.until
	}
	if silent {
		return min(end.Sub(now), HurriedInterval), nil
	}
	return end.Sub(now), nil
}

func (w *waiter) leave() {
	w.ledger.mu.Lock()
	w.ledger.dequeue(w)
	w.ledger.mu.Unlock()
	if w.lease != nil {
		w.lease.Release()
	}
}

func (l *ledger) dequeue(w *waiter) {
	if w.place != nil {
		l.waiters.Remove(w.place)
		w.place = nil
		close(w.served)
	}
}

// dispatch serves whichever waiters it can. If all that has changed
// is that a full host has one free slot, it stops when that is taken.
func (l *ledger) dispatch(freed *Host) {
	if l.dispatching || l.waiters.Len() == 0 {
		return
	}
	l.dispatching = true // a pick can itself change the pool
	defer func() { l.dispatching = false }()
	now := time.Now()
	for place := l.waiters.Front(); place != nil; {
		w := place.Value.(*waiter)
		place = place.Next()
		if w.lease, w.why = w.selection.retry(now); w.lease != nil || !w.waits(now) {
			l.dequeue(w)
		}
		if w.lease != nil && w.lease.Host == freed {
			freed.wanted = true // by those further back, for all we know
			return
		}
	}
}

// Held is the number of waiting requests.
func (p *Pool) Held() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.waiters.Len()
}
