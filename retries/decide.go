package retries

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// Why a retry that was called for was not made.
const (
	deniedCondition  = "not_in_retry_on"
	deniedUnsafe     = "unsafe_request"
	deniedBody       = "body_not_replayable"
	deniedRetries    = "lb_retries"
	deniedWindow     = "lb_try_duration"
	deniedBudget     = "retry_budget"
	deniedRetryAfter = "retry_after"
	deniedNowhere    = "no_other_upstream"
)

// wish is how much an attempt's result calls for a retry.
type wish uint8

const (
	content   wish = iota
	byDefault      // a 502 or 503 that no option names
	wanted
	consented // by an lb_retry_match expression, whatever the method
)

// judge reads an ended attempt, which must be in focus.
func (r *Run) judge(a *Attempt) wish {
	p, res := r.Policy, a.Response
	switch {
	case a.Err != nil && !a.Err.UpstreamFault():
		return content
	case a.Err != nil, a.refused:
		return wanted
	case res.StatusCode == http.StatusSwitchingProtocols:
		return content
	case len(p.responseMatch) > 0 && matches(p.responseMatch, a.Request):
		return consented
	case p.conditions.explicit:
		if p.conditions.name(res) {
			return wanted
		}
	case !p.Pinning && (res.StatusCode == http.StatusBadGateway || res.StatusCode == http.StatusServiceUnavailable):
		return byDefault
	}
	return content
}

// consents reports whether the request may run twice.
func (r *Run) consents(a *Attempt) bool {
	if len(r.Policy.Match) == 0 {
		return isSafe(a.Request.Method)
	}
	return matches(r.Policy.Match, a.Request)
}

// hasRetry reports whether lb_retries allows one more, which may be a repeat of the sent request.
func (r *Run) hasRetry(isRepeat bool) bool {
	if limit := r.Policy.MaxRetries; limit != nil {
		return r.retries < *limit
	}
	return !isRepeat || r.repeats == 0 || r.Policy.TryDuration > 0
}

func (r *Run) windowEnded() bool {
	return r.Policy.TryDuration > 0 && time.Since(r.start) >= r.Policy.TryDuration
}

// mayResend reports whether a met a connection that had just closed, and can go again on a new one.
func (r *Run) mayResend(a *Attempt) bool {
	return a.Err != nil && a.Err.Stale && !r.resent &&
		r.hasRetry(false) && r.Body.State().replayable && r.consents(a)
}

// forbids says what, apart from the budget, rules out the retry that a calls for, or "".
func (r *Run) forbids(a *Attempt, w wish) string {
	body := r.Body.State()
	switch {
	case !a.actedOn():
	case a.Err != nil && !slices.Contains(r.Policy.conditions.classes, a.Err.Class):
		return deniedCondition
	case w == byDefault && !isSafe(a.Request.Method), w != consented && !r.consents(a):
		return deniedUnsafe
	}
	switch {
	case !body.intact, !body.replayable && (a.actedOn() || a.refused):
		return deniedBody
	case !r.hasRetry(a.actedOn()):
		return deniedRetries
	case r.retries > 0 && r.windowEnded():
		return deniedWindow
	}
	return ""
}

// next returns the attempt that follows a, or nil if a is the last.
func (r *Run) next(ctx context.Context, a *Attempt) *Attempt {
	w := r.judge(a)
	if w == content || ctx.Err() != nil {
		return nil
	}
	resends := r.mayResend(a)
	if reason := r.forbids(a, w); reason != "" && !resends {
		return r.deny(reason)
	}
	refund := func() {}
	if a.actedOn() {
		if refund = r.History.spend(r.Policy); refund == nil {
			return r.deny(deniedBudget)
		}
	}
	if resends {
		if lease := r.selection.Again(a.Lease); lease != nil {
			r.resent = true
			return r.follow(a, lease, "stale_connection")
		}
	}
	r.untriedOnly = r.untriedOnly || w == byDefault
	r.selection.MarkTried(a.Lease, w != byDefault)
	lease, reason := r.findUpstream(ctx, a)
	if lease == nil {
		refund()
		return r.deny(reason)
	}
	if a.actedOn() {
		r.repeats++
	}
	return r.follow(a, lease, a.outcome())
}

// follow ends a and begins the next attempt, unless the body has run past its record meanwhile.
func (r *Run) follow(a *Attempt, lease *upstreams.Lease, cause string) *Attempt {
	r.setAside(a)
	if !r.Body.rewind() {
		lease.Release()
		return r.deny(deniedBody)
	}
	lease.Start = time.Now() // keeping the last response took none of this upstream's time
	next := r.retry(lease, cause)
	next.Fresh = a.Err != nil && a.Err.Stale && lease.Host == a.Lease.Host
	return next
}

func (r *Run) retry(lease *upstreams.Lease, cause string) *Attempt {
	r.retries++
	r.History.count(func(c *Counts) { c.Retries[cause]++ })
	return r.newAttempt(lease)
}

func (r *Run) deny(reason string) *Attempt {
	r.stopped = reason
	r.History.count(func(c *Counts) { c.Denied[reason]++ })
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

// findUpstream leases an untried upstream at once, or else any after a wait.
func (r *Run) findUpstream(ctx context.Context, a *Attempt) (_ *upstreams.Lease, denied string) {
	p := r.Policy
	if a.Response != nil && !a.refused {
		if wait := retryAfter(a.Response.Header); wait > time.Until(r.notBefore) {
			r.notBefore = time.Now().Add(wait)
		}
	}
	if lease, _ := r.acquire(ctx, time.Now(), time.Time{}); lease != nil {
		return lease, ""
	}
	base, longest := p.backoff()
	wait := p.pause(r.returns)
	if p.TryDuration > 0 { // one last try as the window closes
		wait = min(wait, max(time.Until(r.holdUntil()), base))
	}
	switch asked := time.Until(r.notBefore); {
	case r.untriedOnly, p.MaxRetries == nil && p.TryDuration == 0 && (!p.conditions.explicit || r.returns > 0):
		return nil, deniedNowhere
	case r.windowEnded():
		return nil, deniedWindow
	case asked > longest, p.TryDuration > 0 && r.notBefore.After(r.holdUntil()):
		return nil, deniedRetryAfter
	default:
		wait = max(wait, asked)
	}

	r.setAside(a)
	until := time.Now().Add(wait)
	lease, err := r.acquire(ctx, time.Now(), until)
	if lease == nil && ctx.Err() == nil && !time.Now().Before(until) {
		r.returns++
		r.selection.StartOver()
		lease, err = r.acquire(ctx, time.Now(), r.holdUntil())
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
