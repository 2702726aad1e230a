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

// Stock goes back to an upstream that refuses a stream, with no option set, for about a minute.
const maxRefusedReturns = 5

// wish is how much an attempt's result calls for a retry.
type wish uint8

const (
	content   wish = iota
	byDefault      // a 502 or 503 that no option names
	wanted
	consented // by an lb_retry_match expression, whatever the method
)

// judge reads an ended attempt.
func (r *Run) judge(a *Attempt) wish {
	p, res := r.Policy, a.Response
	switch {
	case a.Err != nil && !a.Err.Retryable():
		return content
	case a.Err != nil, a.refused:
		return wanted
	case res.StatusCode == http.StatusSwitchingProtocols:
		return content
	case len(p.responseMatch) > 0 && matches(p.responseMatch, r.Sender.Describe(a)):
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
	return matches(r.Policy.Match, r.Sender.Describe(a))
}

// hasRetry reports whether lb_retries allows one more, which may be a repeat of the sent request.
func (r *Run) hasRetry(isRepeat bool) bool {
	if limit := r.Policy.MaxRetries; limit != nil {
		return r.countedRetries() < *limit
	}
	return !isRepeat || r.repeats == 0 || r.Policy.TryDuration > 0
}

func (r *Run) countedRetries() int { return r.retries - r.freeResends() }

func (r *Run) freeResends() int {
	if r.resentFree {
		return 1
	}
	return 0
}

func (r *Run) windowEnded() bool {
	return r.Policy.TryDuration > 0 && time.Since(r.start) >= r.Policy.TryDuration
}

// mayResend reports whether a met a connection that had just closed, and can go again on a new one.
func (r *Run) mayResend(a *Attempt) bool {
	if a.Err == nil || !a.Err.Stale || r.resent || !r.Body.State().replayable {
		return false
	}
	if isSafe(a.Request.Method) { // stock resends these whatever its options say
		return r.Policy.MaxRetries == nil || *r.Policy.MaxRetries > 0
	}
	return r.hasRetry(false) && r.consents(a)
}

// resend leases a's upstream again, unless the budget or a drain is in the way.
func (r *Run) resend(a *Attempt) *upstreams.Lease {
	free, refund := isSafe(a.Request.Method), func() {}
	if !free {
		if refund = r.History.spend(r.Policy); refund == nil {
			return nil
		}
	}
	lease := r.selection.Again(a.Lease)
	if lease == nil {
		refund()
		return nil
	}
	r.resent, r.resentFree = true, free
	return lease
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
	case r.countedRetries() > 0 && r.windowEnded():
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
	if r.mayResend(a) {
		if lease := r.resend(a); lease != nil {
			return r.follow(a, lease, "stale_connection")
		}
	}
	if reason := r.forbids(a, w); reason != "" {
		return r.deny(reason)
	}
	refund := func() {}
	if a.actedOn() {
		if refund = r.History.spend(r.Policy); refund == nil {
			return r.deny(deniedBudget)
		}
	}
	r.untriedOnly = r.untriedOnly || w == byDefault
	r.selection.MarkTried(a.Lease, a.fails(w))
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
	next.Fresh = r.resent || a.Err != nil && a.Err.Stale && lease.Host == a.Lease.Host // there is only one resend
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
	returns := p.MaxRetries != nil || p.TryDuration > 0 || p.conditions.explicit && r.returns == 0 ||
		a.Err != nil && a.Err.Refused && r.returns < maxRefusedReturns
	switch asked := time.Until(r.notBefore); {
	case r.untriedOnly, !returns:
		return nil, deniedNowhere
	case p.MaxRetries != nil && r.delivered > *p.MaxRetries: // a free resend takes the place of a return
		return nil, deniedRetries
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
