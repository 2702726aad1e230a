package upstreams

import (
	"cmp"
	"context"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/members"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// HurriedInterval is how often to look for a way out for waiting requests.
const HurriedInterval = 250 * time.Millisecond

// Acquire leases an untried upstream. If there is none, it waits for one until
// the given time, or while a first lookup or probe is under way. onWait, if not
// nil, is called before it waits.
func (s *Selection) Acquire(ctx context.Context, now, until time.Time, onWait func()) (*Lease, *outcome.Error) {
	lease, err := s.acquire(ctx, now, until, onWait)
	if lease != nil && err != nil {
		lease.Release()
		lease = nil
	}
	return lease, err
}

func (s *Selection) acquire(ctx context.Context, now, until time.Time, onWait func()) (*Lease, *outcome.Error) {
	registry, queue := s.pool.Hosts, &s.pool.shared.queue
	registry.Lock()
	defer registry.Unlock()
	s.mayWait = now.Before(until)
	reason, poll := s.poll(now)
	patience := admission.Patience{Arrival: s.arrival, Until: until, UntilIfFull: s.untilIfFull()}
	// Newest first would lose requests that stock, given this option of its own, serves late.
	patience.OldestFirst = s.pool.Passive.UnhealthyRequestCount > 0 && s.pool.Overload == nil
	if s.Owner != nil && !s.asked && patience.Waits(reason, now) {
		s.unlocked(func() {
			s.fallsBack = !s.pool.AlwaysHold && s.Owner.HasFallback()
			s.identify()
		})
		s.asked = true
		now = time.Now()
		reason, poll = s.poll(now)
	}
	if patience.Waits(reason, now) {
		hadRoom := queue.Wait(ctx, s, patience, reason, poll, onWait)
		s.waited, s.outlasted = s.waited+time.Since(now), s.outlasted || reason == admission.Unavailable
		if ctx.Err() != nil {
			return s.lease, outcome.Interrupted(ctx)
		}
		if !hadRoom && s.lease == nil {
			return nil, outcome.Refusal(outcome.ConnectionLimit, "too many requests are waiting for an upstream")
		}
	}
	if s.lease == nil {
		return nil, cmp.Or(s.outageErr(), s.miss.err())
	}
	return s.lease, nil
}

// Waited is how long the request has spent in the queue, and whether any of that was for a pool that could not serve.
func (s *Selection) Waited() (_ time.Duration, forOutage bool) {
	return s.waited, s.outlasted || !s.heldSince.IsZero()
}

// untilIfFull is when the request's wait under adaptive_limit ends. A repeat has none.
func (s *Selection) untilIfFull() time.Time {
	if s.delivered {
		return time.Time{}
	}
	return s.arrival.Add(s.pool.Overload.Wait())
}

// identify finds out whom the request counts for. The lock must not be held.
func (s *Selection) identify() {
	if !s.identified {
		s.client, s.identified = s.pool.Overload.ClientOf(s.request.Request), true
	}
}

// Lane implements admission.Request.
func (s *Selection) Lane() (*admission.Lane, admission.Client) {
	return &s.miss.set.lanes[min(len(s.tried), 1)], s.client
}

// Poll implements admission.Request.
func (s *Selection) Poll() (admission.Reason, time.Duration) { return s.poll(time.Now()) }

func (s *Selection) poll(now time.Time) (reason admission.Reason, again time.Duration) {
	p, open := s.pool, false
	if p.perRequest || p.Breaker != nil {
		var expansions []discovery.Expansion
		s.unlocked(func() { expansions, open = s.expand(), p.breakerOpen() })
		s.resolve(expansions, now)
	}
	if p.discovers || p.Breaker != nil || p.selector != nil { // a plugin's answer changes without notice
		again = HurriedInterval
	}
	if open {
		s.lease, s.miss = nil, miss{reason: admission.Unavailable}
		return admission.Unavailable, again
	}
	if p.Breaker == nil && !p.hasPlugins && p == p.shared.current {
		reason = s.Try(now)
	} else {
		s.withPlugins(func() { reason = s.Try(now) })
	}
	if s.doubting { // soon at first, since the policy may then choose a peer
		again = min(max(now.Sub(s.arrival), doubtPoll/100), doubtPoll)
	}
	if reason == admission.Restarting { // nothing announces the end of a hold
		again = cmp.Or(again, time.Second)
		if s.holdUntil.After(now) {
			again = min(again, s.holdUntil.Sub(now))
		}
	}
	return reason, again
}

// Try implements admission.Request. It picks from the pool's successor if the request may follow it there.
func (s *Selection) Try(now time.Time) admission.Reason {
	if p, next := s.pool, s.pool.shared.current; p != next && p.activated && p.Named && p.Name == next.Name &&
		p.Settings == next.Settings && !p.perRequest && !next.perRequest {
		s.pool = next
		s.balance.Read(next.Policy, s.request.Request)
	}
	if !s.plugins.own && (s.pool.Breaker != nil || s.pool.selector != nil) {
		return admission.AskPlugin
	}
	s.lease, s.miss = s.pick(now)
	if s.lease == nil && s.miss.reason != admission.Full && s.plugins.offered == nil {
		s.miss.set.HurryLookups(discovery.MinInterval, now)
	}
	shared, reason := s.pool.shared, s.miss.reason
	if (reason == admission.Restarting || reason == admission.Unavailable && s.mayWait) && shared.queue.Count(reason) == 0 {
		shared.current.wakeChecks()
	}
	if reason == admission.Unavailable && s.pool.HidesFaults {
		for _, set := range s.away {
			shared.recovery.Watch(&set.Set, now.Add(members.IdleStep))
		}
	}
	return s.miss.reason
}

func (s *Selection) expand() []discovery.Expansion {
	if !s.pool.perRequest {
		return nil
	}
	expansions := make([]discovery.Expansion, len(s.pool.backends))
	for i, b := range s.pool.backends {
		if b.spec.PerRequest() {
			expansions[i] = b.spec.Expand(&s.request, len(s.tried) > 0)
		}
	}
	return expansions
}

func (s *Selection) resolve(expansions []discovery.Expansion, now time.Time) {
	s.sets = make([]*memberSet, len(expansions))
	for i, e := range expansions {
		if b := s.pool.backends[i]; b.spec.PerRequest() {
			s.sets[i] = s.pool.setFor(b, e, now)
		}
	}
}

// Waiting is the number of requests that wait for one reason.
func (p *Pool) Waiting(reason admission.Reason) int {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	return p.shared.queue.Count(reason)
}
