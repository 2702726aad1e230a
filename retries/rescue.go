package retries

import (
	"bufio"
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/lazy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

var errRescued = errors.New("the upstream stopped answering")

// rescue lets a request that is stuck go to a second upstream too. Until then it costs no goroutine: the attempt
// runs on the request's own. While that is blocked, another takes over the Run, and hands it back with the result.
type rescue struct {
	allowed bool // for the latest attempt

	mu       sync.Mutex
	ctx      context.Context
	blocked  *Attempt          // on the request's goroutine, or nil
	parallel *parallelAttempts // that would make the rescue, or nil
}

func (r *Run) rescuable() bool {
	return r.Body == nil && !r.Upgrade && r.Policy.retriesOn(outcome.Timeout) && conditions.IsSafe(r.Request.Method)
}

func (r *Run) mayRescue(a *Attempt) bool {
	return a.Lease.HasOthers && r.rescuable() && r.mayDuplicate(a)
}

// HasFallback implements upstreams.Owner.
func (r *Run) HasFallback() bool { return r.Sender.HasFallback() }

// UploadedAt implements hosts.Request.
func (r *Run) UploadedAt() (at time.Time, ok bool) {
	at = r.Body.State().EndedAt
	return at, r.Body == nil || !at.IsZero()
}

// Stuck implements hosts.Request.
func (r *Run) Stuck() bool {
	s := &r.rescue
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.parallel == nil && s.blocked != nil {
		c := r.newParallel(0)
		c.running, c.sending, c.sendPermits, c.handBack = []*Attempt{s.blocked}, []*Attempt{s.blocked}, 0, make(chan func() *Attempt, 1)
		s.parallel = c
		go c.takeOver(s.ctx)
	}
	if s.parallel == nil || s.parallel.rescued.Load() {
		return false
	}
	wake.Up(s.parallel.stuck)
	return true
}

// set says what Stuck should act on, and returns the parallel attempts that it had.
func (s *rescue) set(ctx context.Context, blocked *Attempt, parallel *parallelAttempts) *parallelAttempts {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ctx, s.blocked, s.parallel, parallel = ctx, blocked, parallel, s.parallel
	return parallel
}

// runRescuable runs and reports a, and returns it or the attempt that rescued the request.
func (r *Run) runRescuable(ctx context.Context, a *Attempt) *Attempt {
	var own context.Context
	own, a.cancel = lazy.WithCancelCause(ctx)
	r.rescue.set(ctx, a, nil)
	a.runGuarded(own, nil)
	if winner := r.unblock(ctx, a); winner != nil {
		return winner
	}
	r.report(a)
	return a
}

// unblock ends a's wait. If another goroutine took over meanwhile, it returns the attempt that stands.
func (r *Run) unblock(ctx context.Context, a *Attempt) *Attempt {
	c := r.rescue.set(ctx, nil, nil)
	if c == nil {
		return nil
	}
	c.ended <- a
	return (<-c.handBack)()
}

// awaitsBody reports whether a's request can still be rescued, though it has a response.
// The header of one with no length goes to the client at once.
func (r *Run) awaitsBody(a *Attempt) bool { return r.rescue.allowed && a.Response.ContentLength > 0 }

// ReadFirst is the first Read of a's response, of which the client has had nothing.
// It fails if a rescue's body began sooner, and Redo then returns that attempt.
func (r *Run) ReadFirst(ctx context.Context, a *Attempt, p []byte) (n int, err error) {
	body := a.Response.Body
	if !r.awaitsBody(a) {
		return body.Read(p)
	}
	r.rescue.set(ctx, a, nil)
	defer func() {
		if winner := r.unblock(ctx, a); winner != nil && winner != a {
			r.live, n, err = winner, 0, errRescued
		} else if n > 0 {
			a.Lease.NoteBodyWait(time.Since(a.endedAt))
		}
	}()
	return body.Read(p)
}

// awaitBody makes a rescue last until its body begins. The first attempt has a header too, and may be nearer to that.
func (a *Attempt) awaitBody(ctx context.Context) {
	source := a.Response.Body
	defer context.AfterFunc(ctx, func() { _ = source.Close() })()
	body := bufio.NewReader(source)
	switch _, err := body.Peek(1); {
	case ctx.Err() != nil || err == io.EOF: // it has lost, or there is no body
	case err != nil:
		_ = source.Close()
		a.Response, a.Err = nil, outcome.Cut(err)
	default:
		a.Response.Body = struct {
			io.Reader
			io.Closer
		}{body, source}
	}
}

func (c *parallelAttempts) takeOver(ctx context.Context) {
	defer func() {
		if p := recover(); p != nil { // a matcher's or a selector's, which belongs on the request's goroutine
			c.handBack <- func() *Attempt { panic(p) }
		}
	}()
	winner := c.await(ctx, nil, nil)
	c.handBack <- func() *Attempt { return winner }
}

func (c *parallelAttempts) rescue(ctx context.Context) {
	r := c.run
	if c.rescued.Load() || !r.Policy.hasRetry(r.progress, true) || r.Policy.pastWindow(r.progress, time.Since(r.start)) {
		c.rescued.Store(true)
		return
	}
	a := c.rival(causeRescue, func(first *upstreams.Lease) *upstreams.Lease {
		for _, stuck := range c.running {
			r.selection.MarkTried(stuck.Lease, true)
		}
		return r.selection.Rescue(first)
	})
	if a != nil {
		c.rescued.Store(true)
		c.launchRepeat(ctx, a)
	}
}
