package retries

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

func (r *Run) mayRace(a *Attempt) bool {
	return r.Policy.CanRace && !r.Policy.Pinning && r.Policy.hasRetry(r.progress, false) && !a.trip.Reserve() && a.Lease.HasPeers
}

// mayDuplicate reports whether the request may be sent again while a is still under way.
func (r *Run) mayDuplicate(a *Attempt) bool {
	return r.Body == nil && !r.Upgrade && conditions.IsSafe(a.Request.Method) && r.Policy.hasRetry(r.progress, true) && r.consents(a)
}

// hedgeDelay is how long to wait before a is hedged, or 0 if it may not be.
func (r *Run) hedgeDelay(a *Attempt) time.Duration {
	p := r.Policy
	switch {
	case p.Hedge == nil || !p.CanHedge || !r.mayDuplicate(a):
		return 0
	case p.Hedge.Delay > 0:
		return time.Duration(p.Hedge.Delay)
	}
	return a.Lease.HedgeDelay()
}

// parallelAttempts runs attempts side by side. To send, an attempt must take a send permit:
// there is one for a connect race, so the request goes out once, and a hedge or a rescue adds another.
type parallelAttempts struct {
	run     *Run
	running []*Attempt
	ended   chan *Attempt

	hedgeDelay time.Duration
	hedged     bool

	stuck    chan struct{}
	rescued  atomic.Bool          // or may not be
	handBack chan func() *Attempt // if it has taken over from the request's goroutine

	mu          sync.Mutex
	sendPermits int
	waiting     []*Attempt // for a connection, and so for a send permit
	sending     []*Attempt
}

// runParallel runs first, with rivals if it is slow, and returns the attempt whose
// result stands. By then the others have ended, and all have been reported.
func (r *Run) runParallel(ctx context.Context, first *Attempt, races, rescues bool, hedgeDelay time.Duration) *Attempt {
	c := r.newParallel(hedgeDelay)
	if rescues {
		r.rescue.set(ctx, nil, c)
		defer r.rescue.set(ctx, nil, nil)
	}
	var race, hedge <-chan time.Time
	if races {
		race = time.After(first.Lease.Host.Endpoint.RaceDelay())
	}
	if hedgeDelay > 0 {
		hedge = time.After(hedgeDelay)
	}
	c.launch(ctx, first)
	return c.await(ctx, race, hedge)
}

func (r *Run) newParallel(hedgeDelay time.Duration) *parallelAttempts {
	return &parallelAttempts{run: r, ended: make(chan *Attempt), stuck: make(chan struct{}, 1), sendPermits: 1, hedgeDelay: hedgeDelay}
}

func (c *parallelAttempts) await(ctx context.Context, race, hedge <-chan time.Time) *Attempt {
	defer c.cancelOthers() // if a matcher or a selector panics
	for {
		select {
		case <-race:
			if rival := c.race(ctx); rival != nil {
				// When several hang, many more may: past the third, each waits half as long.
				race = time.After(max(rival.Lease.Host.Endpoint.RaceDelay()>>max(len(c.running)-3, 0), time.Millisecond))
			}
		case <-hedge:
			c.hedge(ctx)
		case <-c.stuck:
			c.rescue(ctx)
		case a := <-c.ended:
			if c.settle(ctx, a) {
				c.cancelOthers(a)
				return a
			}
		}
	}
}

func (c *parallelAttempts) launch(ctx context.Context, a *Attempt) {
	ctx, a.cancel = context.WithCancelCause(ctx)
	var gate func() bool
	if c.run.Policy.CanRace {
		gate = func() bool { return c.takeSendPermit(a) }
		c.mu.Lock()
		c.waiting = append(c.waiting, a)
		if c.sendPermits == 0 {
			c.overtakeWaiting()
		}
		c.mu.Unlock()
	}
	c.running = append(c.running, a)
	a.needsBody = c.running[0].reported
	go func() {
		a.runGuarded(ctx, gate)
		c.ended <- a
	}()
}

func (c *parallelAttempts) takeSendPermit(a *Attempt) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	at := slices.Index(c.waiting, a)
	if at < 0 {
		return false
	}
	c.waiting, c.sending = slices.Delete(c.waiting, at, at+1), append(c.sending, a)
	a.permitted = true
	c.sendPermits--
	if c.sendPermits == 0 {
		c.overtakeWaiting()
	}
	return true
}

func (c *parallelAttempts) overtakeWaiting() {
	for _, a := range c.waiting {
		a.cancel(outcome.ErrOvertaken)
	}
	c.waiting = nil
}

// rival prepares an attempt on the upstream that find leases, if there is one.
func (c *parallelAttempts) rival(cause string, find func(first *upstreams.Lease) *upstreams.Lease) *Attempt {
	r := c.run
	for _, a := range c.running {
		r.selection.MarkTried(a.Lease, false)
	}
	lease := find(c.running[0].Lease)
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

func (c *parallelAttempts) race(ctx context.Context) *Attempt {
	c.mu.Lock()
	connecting := len(c.waiting) == len(c.running)
	c.mu.Unlock()
	if !connecting || !c.run.Policy.hasRetry(c.run.progress, false) || c.run.Policy.pastWindow(c.run.progress, time.Since(c.run.start)) {
		return nil
	}
	a := c.rival(causeRace, func(first *upstreams.Lease) *upstreams.Lease {
		return c.run.selection.Race(first, c.running[len(c.running)-1].Lease)
	})
	if a != nil {
		c.launch(ctx, a)
	}
	return a
}

func (c *parallelAttempts) hedge(ctx context.Context) {
	r := c.run
	if !r.Policy.hasRetry(r.progress, true) {
		return
	}
	refund := r.spend()
	if refund == nil {
		r.History.Count(func(c *history.Counts) { c.Denied[deniedBudget]++ })
		return
	}
	var maxDelay time.Duration
	if r.Policy.Hedge.Delay == 0 { // an operator's own delay has no conditions
		maxDelay = c.hedgeDelay
	}
	a := c.rival(causeHedge, func(first *upstreams.Lease) *upstreams.Lease { return r.selection.Rival(first, maxDelay) })
	if a == nil {
		refund()
		return
	}
	c.hedged = true
	r.History.Count(func(c *history.Counts) { c.Hedges++ })
	c.launchRepeat(ctx, a)
}

func (c *parallelAttempts) launchRepeat(ctx context.Context, a *Attempt) {
	c.run.repeats++
	c.mu.Lock()
	c.sendPermits++
	c.mu.Unlock()
	c.launch(ctx, a)
}

// settle takes an attempt that has ended, and reports whether its result stands:
// it does if it is good, or if no other attempt can still do better.
func (c *parallelAttempts) settle(ctx context.Context, a *Attempt) bool {
	r := c.run
	othersLeft := c.remove(a)
	if a.reported { // it was waiting for its body
		return true
	}
	if a.Err != nil && a.Err.Class == outcome.Overtaken {
		c.mu.Lock()
		winners := slices.Clone(c.sending)
		c.mu.Unlock()
		c.dismiss(a, winners...)
		return false // whoever took the last send permit is still running
	}
	r.report(a)
	result := r.resultOf(a)
	good := a.Err == nil && result.verdict == noRetry && a.Response.StatusCode < 500
	if a.cause == causeRescue && ctx.Err() == nil {
		a.Lease.EndRescue(a.Err, a.endedAt)
	}
	isHedge := a.cause == causeHedge
	if good && isHedge {
		r.History.Count(func(c *history.Counts) { c.HedgesWon++ })
	}
	if good && c.hedged && (isHedge || a.Took > 3*c.hedgeDelay) {
		a.Lease.NoteHedge(isHedge)
	}
	if good || !othersLeft {
		return true
	}
	if (isHedge || a.cause == causeRescue) && !a.delivered() {
		c.undoRepeat(a)
	}
	r.selection.MarkTried(a.Lease, result.failsUpstream())
	r.setAside(a)
	return false
}

// undoRepeat takes a hedge or a rescue that was never sent, so that the request can still be rescued or repeated.
func (c *parallelAttempts) undoRepeat(a *Attempt) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if a.permitted {
		c.sendPermits++
	}
	if c.sendPermits > len(c.waiting) { // or an attempt in a connect race has taken its permit, or may yet
		c.sendPermits--
		c.run.repeats--
		c.rescued.Store(false)
	}
}

// remove forgets an attempt that has ended, and reports whether another may yet get a response.
func (c *parallelAttempts) remove(a *Attempt) (othersLeft bool) {
	isA := func(other *Attempt) bool { return other == a }
	c.running = slices.DeleteFunc(c.running, isA)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.waiting, c.sending = slices.DeleteFunc(c.waiting, isA), slices.DeleteFunc(c.sending, isA)
	return len(c.waiting)+len(c.sending) > 0 || !c.run.Policy.CanRace && len(c.running) > 0
}

// cancelOthers ends every attempt but the winner.
func (c *parallelAttempts) cancelOthers(winners ...*Attempt) {
	for _, a := range c.running {
		a.cancel(outcome.ErrOvertaken)
		if a.reported { // FastCGI ignores the context
			_ = a.Response.Body.Close()
		}
	}
	for range c.running {
		c.dismiss(<-c.ended, winners...)
	}
	c.running = nil
}

// dismiss reports and releases an attempt that has lost. Left open until the winner
// answers, it would look stuck at its upstream, and keep a rescue from going there.
func (c *parallelAttempts) dismiss(a *Attempt, winners ...*Attempt) {
	switch {
	case a.reported:
	case a.Response != nil || slices.ContainsFunc(winners, func(w *Attempt) bool { return a.Lease.Start.Before(w.Lease.Start) }):
		c.run.report(a)
	default: // it had a later start, so losing says nothing about its upstream
		a.reported = true
		a.Lease.Report(hosts.Report{Err: a.Err, Excused: true}, a.endedAt)
	}
	if !a.delivered() {
		c.run.selection.Untry(a.Lease)
	}
	a.release()
}
