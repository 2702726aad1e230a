package retries

import (
	"context"
	"net/http"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// A peer that has been silent for this long is no better a place for a resend.
const peerDelay = time.Second

// A repeat past the budget waits this long, while those within it show whether the upstream has died.
const restartEvidence = 100 * time.Millisecond

// resultOf reads an ended attempt, with the operator's matchers.
func (r *Run) resultOf(a *Attempt) result {
	verdict := r.verdictOf(a)
	if verdict == noRetry {
		return result{}
	}
	return result{
		verdict: verdict, err: a.Err, delivered: a.delivered(), refused: a.refused,
		futile: verdict == retryByDefault && a.Lease.FailsOnPeers(),
		safe:   conditions.IsSafe(a.Request.Method), consented: r.consents(a), body: r.Body.State(), elapsed: time.Since(r.start),
	}
}

func (r *Run) verdictOf(a *Attempt) retryVerdict {
	p, res := r.Policy, a.Response
	switch {
	case a.Err != nil && !a.Err.Retryable():
		return noRetry
	case a.Err != nil, a.refused:
		return retryWanted
	case res.StatusCode == http.StatusSwitchingProtocols:
		return noRetry
	case len(p.responseMatch) > 0 && conditions.Matches(p.responseMatch, r.Sender.Describe(a)):
		return retryConsented
	case p.conditions.Explicit:
		if p.conditions.Names(res) {
			return retryWanted
		}
	case !p.Pinning && (res.StatusCode == http.StatusBadGateway || res.StatusCode == http.StatusServiceUnavailable):
		return retryByDefault
	}
	return noRetry
}

// consents reports whether the request may run twice.
func (r *Run) consents(a *Attempt) bool {
	if len(r.Policy.Match) == 0 {
		return conditions.IsSafe(a.Request.Method)
	}
	return conditions.Matches(r.Policy.Match, r.Sender.Describe(a))
}

// failsUpstream reports whether the upstream failed the request, in a way that counts towards leaving its priority.
func (r result) failsUpstream() bool {
	return r.verdict != noRetry && (r.err == nil || r.err.UpstreamFault())
}

// next carries out the decision on a. It returns the attempt that follows, or nil if a is the last.
func (r *Run) next(ctx context.Context, a *Attempt) *Attempt {
	if next := r.leaveTrial(ctx, a); next != nil {
		return next
	}
	result := r.resultOf(a)
	if result.verdict == noRetry && a.Err == nil && a.Response.StatusCode < http.StatusInternalServerError {
		r.refundLast()
	}
	if result.verdict == noRetry || ctx.Err() != nil {
		return nil
	}
	if result.delivered {
		r.selection.NoteDelivered()
	}
	r.hungUp = r.hungUp || a.Err != nil && a.Err.HungUp()
	decision := r.Policy.decide(r.progress, result)
	if decision.resend {
		if lease := r.resend(a, result, decision.toPeer); lease != nil {
			return r.follow(a, lease, causeStale)
		}
	}
	if decision.denied != "" {
		return r.deny(decision.denied)
	}
	var refund func()
	if decision.budget != free {
		refund = r.spend()
	}
	overBudget := decision.budget != free && refund == nil
	if overBudget && decision.budget == charged {
		return r.deny(deniedBudget)
	}
	r.untriedOnly = r.untriedOnly || result.verdict == retryByDefault
	r.selection.MarkTried(a.Lease, result.failsUpstream())
	lease, denied := r.findUpstream(ctx, a, result, overBudget)
	if lease != nil {
		denied = r.objectsTo(lease, a, overBudget)
	}
	if denied != "" {
		if lease != nil {
			lease.Release()
		}
		if refund != nil {
			refund()
		}
		return r.deny(denied)
	}
	if result.delivered {
		r.repeats++
		r.refund = refund
	}
	return r.follow(a, lease, a.Outcome())
}

// objectsTo says why the leased upstream should not have the attempt that follows a, or "".
func (r *Run) objectsTo(lease *upstreams.Lease, a *Attempt, overBudget bool) (denied string) {
	switch returns := r.selection.Protect && a.delivered() && lease.Host == a.Lease.Host; {
	case overBudget && lease.Unwell:
		denied = deniedBudget
	case returns && lease.Queueing:
		denied = deniedOverload
	case returns && lease.Futile:
		denied = deniedFutile
	}
	if denied != "" && r.selection.Restarted(lease, a.Lease.Start) { // what was known of it no longer holds
		return ""
	}
	return denied
}

// resend leases an upstream for it, unless the budget or a drain is in the way.
func (r *Run) resend(a *Attempt, result result, toPeer bool) (lease *upstreams.Lease) {
	if !result.safe {
		r.refund = r.spend()
		if r.refund == nil {
			return nil
		}
	}
	if toPeer && a.Lease.HasPeers {
		r.selection.MarkTried(a.Lease, false)
		lease = r.selection.Rival(a.Lease, peerDelay)
	}
	if lease == nil {
		lease = r.selection.Again(a.Lease)
	}
	if lease == nil {
		r.refundLast()
		return nil
	}
	r.resent = true
	r.repeats++
	if result.safe {
		r.freeResends++
	}
	return lease
}

func (r *Run) spend() (refund func()) { return r.History.Spend(r.Policy.percent, r.Policy.perSecond) }

// refundLast takes the latest repeat off the budget, which is for those that do not help.
func (r *Run) refundLast() {
	if r.refund != nil {
		r.refund()
		r.refund = nil
	}
}

// findUpstream leases an untried upstream at once, or else any after a wait.
func (r *Run) findUpstream(ctx context.Context, a *Attempt, result result, overBudget bool) (_ *upstreams.Lease, denied string) {
	if a.Response != nil && !a.refused {
		if wait := retryAfter(a.Response.Header); wait > time.Until(r.notBefore) {
			r.notBefore = time.Now().Add(wait)
		}
	}
	if lease, _ := r.acquire(ctx, time.Now(), time.Time{}); lease != nil {
		return lease, ""
	}
	if r.selection.Protected() {
		return nil, deniedOverload
	}
	if r.selection.Held() && !r.Policy.configured() {
		return nil, deniedHold
	}
	wait, denied := r.Policy.decideReturn(r.progress, result, time.Until(r.notBefore), r.selection.Random().Float64())
	if denied != "" {
		return nil, denied
	}
	if overBudget {
		wait = max(wait, restartEvidence)
	}
	r.setAside(a)
	until := time.Now().Add(wait)
	lease, err := r.acquire(ctx, time.Now(), until)
	if lease == nil && ctx.Err() == nil && !time.Now().Before(until) {
		r.returns++
		r.selection.StartOver()
		lease, err = r.acquire(ctx, time.Now(), r.waitUntil())
	}
	switch {
	case lease != nil:
		return lease, ""
	case err.Type == outcome.ConnectionLimit:
		r.limited = err
		return nil, string(err.Type)
	case err.Class == outcome.NoUpstream:
		return nil, deniedNowhere
	}
	return nil, string(err.Class)
}

// follow ends a and begins the next attempt, unless the body has run past its record meanwhile.
func (r *Run) follow(a *Attempt, lease *upstreams.Lease, cause string) *Attempt {
	r.setAside(a)
	if !r.Body.Rewind() {
		lease.Release()
		return r.deny(deniedBody)
	}
	lease.Start = time.Now() // keeping the last response took none of this upstream's time
	next := r.retry(lease, cause)
	next.Fresh = r.resent || a.Err != nil && a.Err.HungUp() && lease.Host == a.Lease.Host // there is only one repeat
	return next
}

func (r *Run) retry(lease *upstreams.Lease, cause string) *Attempt {
	r.retries++
	r.History.Count(func(c *history.Counts) { c.Retries[cause]++ })
	a := r.newAttempt(lease)
	a.cause = cause
	return a
}

func (r *Run) deny(reason string) *Attempt {
	r.stopped = reason
	r.History.Count(func(c *history.Counts) { c.Denied[reason]++ })
	return nil
}

// setAside frees a's upstream, keeping its response in case nothing better comes.
func (r *Run) setAside(a *Attempt) {
	switch {
	case a == r.kept:
	case a.Response == nil:
		a.release()
	default:
		if r.kept != nil {
			r.kept.release()
		}
		a.keep()
		r.kept = a
	}
}
