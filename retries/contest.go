package retries

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

func (r *Run) mayRace(a *Attempt) bool {
	return r.Policy.CanRace && !r.Policy.Pinning && r.hasRetry(false) && !a.trip.Warm() && a.Lease.HasPeers
}

func (r *Run) mayHedge(a *Attempt) bool {
	return r.Policy.Hedge != nil && r.Policy.CanHedge && r.Body == nil && !r.Upgrade &&
		r.hasRetry(true) && isSafe(a.Request.Method) && r.consents(a)
}

// contest runs attempts side by side. To send, an attempt must take a seat:
// there is one for a connect race, so the request goes out once, and a hedge adds another.
type contest struct {
	run     *Run
	running []*Attempt
	lost    []*Attempt // ended without a seat
	ended   chan *Attempt

	mu      sync.Mutex
	seats   int
	waiting []*Attempt // for a connection, and so for a seat
	seated  []*Attempt
}

// contest runs first, with rivals if it is slow, and returns the attempt whose
// result stands. By then the others have ended, and all have been reported.
func (r *Run) contest(ctx context.Context, first *Attempt, races, hedges bool) *Attempt {
	c := &contest{run: r, ended: make(chan *Attempt), seats: 1}
	defer c.dismiss(nil) // if a matcher or a selector panics
	var race, hedge <-chan time.Time
	if races {
		race = time.After(first.Lease.Host.Endpoint.RaceDelay())
	}
	if hedges {
		delay := time.Duration(r.Policy.Hedge.Delay)
		if delay == 0 {
			delay = r.History.hedgeDelay()
		}
		hedge = time.After(delay)
	}
	c.launch(ctx, first)
	for {
		select {
		case <-race:
			if rival := c.race(ctx); rival != nil {
				race = time.After(rival.Lease.Host.Endpoint.RaceDelay())
			}
		case <-hedge:
			c.hedge(ctx)
		case a := <-c.ended:
			if c.settle(a) {
				c.dismiss(a)
				return a
			}
		}
	}
}

func (c *contest) launch(ctx context.Context, a *Attempt) {
	ctx, a.cancel = context.WithCancelCause(ctx)
	var gate func() bool
	if c.run.Policy.CanRace {
		gate = func() bool { return c.takeSeat(a) }
		c.mu.Lock()
		if c.waiting = append(c.waiting, a); c.seats == 0 {
			c.overtakeWaiting()
		}
		c.mu.Unlock()
	}
	c.running = append(c.running, a)
	go func() {
		defer func() {
			if p := recover(); p != nil { // off the request's goroutine, it would end the process
				a.Response, a.Err = nil, outcome.Response(fmt.Errorf("the transport panicked: %v", p), true, false)
				a.end()
			}
			c.ended <- a
		}()
		a.run(ctx, gate)
	}()
}

func (c *contest) takeSeat(a *Attempt) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	at := slices.Index(c.waiting, a)
	if at < 0 {
		return false
	}
	c.waiting, c.seated = slices.Delete(c.waiting, at, at+1), append(c.seated, a)
	if c.seats--; c.seats == 0 {
		c.overtakeWaiting()
	}
	return true
}

func (c *contest) overtakeWaiting() {
	for _, a := range c.waiting {
		a.cancel(outcome.ErrOvertaken)
	}
	c.waiting = nil
}

// rival prepares an attempt on the next choice in the same priority, if there is one.
func (c *contest) rival(cause string) *Attempt {
	r := c.run
	for _, a := range c.running {
		r.selection.MarkTried(a.Lease, false)
	}
	lease := r.selection.Rival(c.running[0].Lease)
	if lease == nil {
		return nil
	}
	a := r.retry(lease, cause)
	if !r.prepare(a) {
		r.report(a)
		a.release()
		return nil
	}
	return a
}

func (c *contest) race(ctx context.Context) *Attempt {
	c.mu.Lock()
	connecting := len(c.waiting) == len(c.running)
	c.mu.Unlock()
	if !connecting || !c.run.hasRetry(false) || c.run.countedRetries() > 0 && c.run.windowEnded() {
		return nil
	}
	a := c.rival("connect_race")
	if a != nil {
		c.launch(ctx, a)
	}
	return a
}

func (c *contest) hedge(ctx context.Context) {
	r := c.run
	if !r.hasRetry(true) {
		return
	}
	refund := r.History.spend(r.Policy)
	if refund == nil {
		r.History.count(func(c *Counts) { c.Denied[deniedBudget]++ })
		return
	}
	a := c.rival("hedge")
	if a == nil {
		refund()
		return
	}
	a.isHedge = true
	r.repeats++
	r.History.count(func(c *Counts) { c.Hedges++ })
	c.mu.Lock()
	c.seats++
	c.mu.Unlock()
	c.launch(ctx, a)
}

// settle takes an attempt that has ended, and reports whether its result stands:
// it does if it is good, or if no other attempt can still do better.
func (c *contest) settle(a *Attempt) bool {
	r := c.run
	hopeful := c.remove(a)
	if a.Err != nil && a.Err.Class == outcome.Overtaken {
		c.lost = append(c.lost, a)
		return false // whoever took the last seat is still running
	}
	r.report(a)
	w := r.judge(a)
	good := a.Err == nil && w == content && a.Response.StatusCode < 500
	if good && a.isHedge {
		r.History.count(func(c *Counts) { c.HedgesWon++ })
	}
	if good || !hopeful {
		return true
	}
	r.selection.MarkTried(a.Lease, a.fails(w))
	r.setAside(a)
	return false
}

// remove forgets an attempt that has ended, and reports whether another may yet get a response.
func (c *contest) remove(a *Attempt) (hopeful bool) {
	isA := func(other *Attempt) bool { return other == a }
	c.running = slices.DeleteFunc(c.running, isA)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.waiting, c.seated = slices.DeleteFunc(c.waiting, isA), slices.DeleteFunc(c.seated, isA)
	return len(c.waiting)+len(c.seated) > 0 || !c.run.Policy.CanRace && len(c.running) > 0
}

// dismiss ends every attempt but the winner.
func (c *contest) dismiss(winner *Attempt) {
	for _, a := range c.running {
		a.cancel(outcome.ErrOvertaken)
	}
	for range c.running {
		c.lost = append(c.lost, <-c.ended)
	}
	for _, a := range c.lost {
		if a.Response != nil || winner != nil && a.Lease.Start.Before(winner.Lease.Start) {
			c.run.report(a)
		} else { // it had a later start, so losing says nothing about its upstream
			a.reported = true
			a.Lease.Report(upstreams.Report{Err: a.Err, Excused: true}, a.endedAt)
		}
		if !a.actedOn() {
			c.run.selection.Untry(a.Lease)
		}
		a.release()
	}
	c.running, c.lost = nil, nil
}
