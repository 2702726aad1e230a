package healthcheck

import (
	"context"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// Start probes the pool's upstreams until scheduling ends. Probes under way
// then go on to their results, unless probing ends too: with frequent reloads,
// a hanging one would otherwise never get to fail.
func (ps Probes) Start(scheduling, probing context.Context, pool *upstreams.Pool) {
	for _, p := range ps {
		if p == nil {
			continue
		}
		p.client.Hold()
		r := newRounds(pool, p.check, p.interval, p.timeout, func(h *upstreams.Host) upstreams.Result { return p.ask(probing, h) })
		go func() {
			defer p.client.Release()
			r.run(scheduling, probing)
		}()
	}
}

// rounds runs one check on one pool. Only run's goroutine touches it.
//
// With fail_open, failures of passing upstreams are held back until none of the
// others can still fail, so that a broken health endpoint takes them all at once.
type rounds struct {
	pool              *upstreams.Pool
	check             upstreams.Check
	interval, timeout time.Duration
	ask               func(*upstreams.Host) upstreams.Result

	results chan upstreams.Result
	busy    map[*upstreams.Host]upstreams.Subject // being probed, or held back
	flying  int

	held      []upstreams.Result
	heldSince time.Time
	undecided int  // probes in flight whose failure would be held too
	surprised bool // a held failure is its upstream's first
	confirmed bool // those that had just passed have been asked again
}

func newRounds(pool *upstreams.Pool, check upstreams.Check, interval, timeout time.Duration, ask func(*upstreams.Host) upstreams.Result) *rounds {
	return &rounds{
		pool: pool, check: check, interval: interval, timeout: timeout, ask: ask,
		results: make(chan upstreams.Result), busy: make(map[*upstreams.Host]upstreams.Subject),
	}
}

func (r *rounds) run(scheduling, probing context.Context) {
	regular := time.NewTicker(r.interval)
	defer regular.Stop()
	var hurried <-chan time.Time
	r.launch(everyone)
	for scheduling.Err() == nil {
		select {
		case <-scheduling.Done():
		case <-regular.C:
			r.launch(everyone)
		case <-r.pool.Wake(r.check):
			r.launch(func(s upstreams.Subject) bool { return s.Urgent })
			if hurried == nil {
				hurried = time.After(upstreams.HurriedInterval)
			}
		case <-hurried:
			if hurried = nil; r.pool.Held() > 0 {
				r.launch(everyone)
				hurried = time.After(upstreams.HurriedInterval)
			}
		case result := <-r.results:
			r.take(probing, result)
		}
	}
	r.confirmed = true
	for r.flying > 0 {
		r.take(probing, <-r.results)
	}
}

func everyone(upstreams.Subject) bool { return true }

func (r *rounds) launch(wanted func(upstreams.Subject) bool) {
	for _, s := range r.pool.Subjects(r.check) {
		if _, busy := r.busy[s.Host]; busy || !wanted(s) {
			continue
		}
		r.busy[s.Host] = s
		r.flying++
		if r.holdsFailureOf(s) {
			r.undecided++
		}
		go func() { r.results <- r.ask(s.Host) }()
	}
}

func (r *rounds) holdsFailureOf(s upstreams.Subject) bool {
	return s.Passing && r.pool.FailOpen.LastResort()
}

func (r *rounds) take(probing context.Context, result upstreams.Result) {
	r.flying--
	if probing.Err() != nil {
		return
	}
	s := r.busy[result.Host]
	holds := r.holdsFailureOf(s)
	if holds {
		r.undecided--
	}
	if holds && result.Failure != "" && !result.Inconclusive {
		if len(r.held) == 0 {
			r.heldSince = time.Now()
		}
		r.held, r.surprised = append(r.held, result), r.surprised || !s.Suspect
	} else {
		delete(r.busy, result.Host)
		r.pool.Apply(r.check, result)
	}
	if len(r.held) > 0 {
		r.release()
	}
}

// release applies the held failures, if their round is over.
func (r *rounds) release() {
	// The endpoint may have broken just after the others passed.
	if r.undecided == 0 && r.surprised && !r.confirmed {
		r.confirmed = true
		r.launch(func(s upstreams.Subject) bool { return s.Passing })
	}
	// Slow probes can overlap for ever, so the wait has a limit.
	if r.undecided > 0 && time.Since(r.heldSince) <= 2*r.timeout {
		return
	}
	r.pool.Apply(r.check, r.held...)
	for _, result := range r.held {
		delete(r.busy, result.Host)
	}
	r.held, r.surprised, r.confirmed = nil, false, false
}
