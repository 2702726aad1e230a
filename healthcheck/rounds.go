package healthcheck

import (
	"context"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// Start probes the pool's upstreams until scheduling ends. Probes under way
// then go on to their results, unless probing ends too: with frequent reloads,
// a hanging one would otherwise never get to fail.
func (ps Probes) Start(scheduling, probing context.Context, pool *upstreams.Probed) {
	for _, p := range ps {
		if p == nil {
			continue
		}
		p.client.Retain()
		go func() {
			defer p.client.Release()
			Run(scheduling, probing, pool, p.check, p.interval, p.timeout, func(h *hosts.Host) hosts.Result { return p.ask(probing, h) })
		}()
	}
}

// rounds runs one check on one pool. Only Run's goroutine touches it.
//
// With fail_open, failures of passing upstreams are deferred until none of the
// others can still fail, so that a broken health endpoint takes them all at once.
type rounds struct {
	pool    *upstreams.Probed
	check   hosts.Check
	timeout time.Duration
	ask     func(*hosts.Host) hosts.Result

	results chan hosts.Result
	busy    map[*hosts.Host]hosts.Subject // being probed, or deferred
	running int

	deferred      []hosts.Result
	deferredSince time.Time
	undecided     int  // probes in flight whose failure would be deferred too
	firstFailure  bool // a deferred failure is its upstream's first
	confirmed     bool // those that had just passed have been asked again
}

// Run calls ask on the pool's upstreams in rounds, for as long as Start says.
func Run(scheduling, probing context.Context, pool *upstreams.Probed, check hosts.Check, interval, timeout time.Duration, ask func(*hosts.Host) hosts.Result) {
	r := &rounds{
		pool: pool, check: check, timeout: timeout, ask: ask,
		results: make(chan hosts.Result), busy: make(map[*hosts.Host]hosts.Subject),
	}
	regular := time.NewTicker(interval)
	defer regular.Stop()
	var hurried <-chan time.Time
	r.launch(everyone)
	for scheduling.Err() == nil {
		select {
		case <-scheduling.Done():
		case <-regular.C:
			r.launch(everyone)
		case <-r.pool.Wake(r.check):
			r.launch(func(s hosts.Subject) bool { return s.Urgent })
			if hurried == nil {
				hurried = time.After(holdInterval)
			}
		case <-hurried:
			hurried = r.hurry()
		case result := <-r.results:
			r.take(probing, result)
		}
	}
	r.confirmed = true
	for r.running > 0 {
		r.take(probing, <-r.results)
	}
}

// While requests are on hold, a small pool's probes are this far apart.
const holdInterval = 50 * time.Millisecond

// hurry probes for the requests that are waiting, if any are, and says when to do so again.
func (r *rounds) hurry() <-chan time.Time {
	held := r.pool.Waiting(admission.Restarting) > 0
	if !held && r.pool.Waiting(admission.Unavailable) == 0 {
		return nil
	}
	// Those that serve are left alone: more probes could only fail them.
	r.launch(func(s hosts.Subject) bool { return s.KeptOut })
	if held {
		return time.After(min(holdInterval*time.Duration(1+r.running/8), upstreams.HurriedInterval))
	}
	return time.After(upstreams.HurriedInterval)
}

func everyone(hosts.Subject) bool { return true }

func (r *rounds) launch(wanted func(hosts.Subject) bool) {
	for _, s := range r.pool.Subjects(r.check) {
		if _, busy := r.busy[s.Host]; busy || !wanted(s) {
			continue
		}
		r.busy[s.Host] = s
		r.running++
		if r.defersFailureOf(s) {
			r.undecided++
		}
		go func() { r.results <- r.ask(s.Host) }()
	}
}

func (r *rounds) defersFailureOf(s hosts.Subject) bool {
	return s.Passing && r.pool.FailOpen.DefersFailures()
}

func (r *rounds) take(probing context.Context, result hosts.Result) {
	r.running--
	if probing.Err() != nil {
		return
	}
	s := r.busy[result.Host]
	defers := r.defersFailureOf(s)
	if defers {
		r.undecided--
	}
	if defers && result.Failure != "" && !result.Inconclusive {
		if len(r.deferred) == 0 {
			r.deferredSince = time.Now()
		}
		r.deferred, r.firstFailure = append(r.deferred, result), r.firstFailure || !s.Suspect
	} else {
		delete(r.busy, result.Host)
		r.apply(result)
	}
	if len(r.deferred) > 0 {
		r.applyDeferred()
	}
}

// applyDeferred applies the deferred failures, if their round is over.
func (r *rounds) applyDeferred() {
	// The endpoint may have broken just after the others passed.
	if r.undecided == 0 && r.firstFailure && !r.confirmed {
		r.confirmed = true
		r.launch(func(s hosts.Subject) bool { return s.Passing })
	}
	// Slow probes can overlap for ever, so the wait has a limit.
	if r.undecided > 0 && time.Since(r.deferredSince) <= 2*r.timeout {
		return
	}
	r.apply(r.deferred...)
	for _, result := range r.deferred {
		delete(r.busy, result.Host)
	}
	r.deferred, r.firstFailure, r.confirmed = nil, false, false
}

func (r *rounds) apply(results ...hosts.Result) {
	r.pool.Hosts.Apply(r.check, r.pool.Probing.Checks[r.check].Fingerprint, results...)
}
