package retries

import (
	"cmp"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/replay"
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
	deniedCrashes    = "crashes_upstreams"
	deniedFutile     = "peers_failing"
	deniedOverload   = "peers_overloaded"
	deniedHold       = "hold"
	deniedNowhere    = "no_other_upstream"
	stoppedTimeout   = "retry_timeout"
)

// Stock goes back to an upstream that refuses a stream, with no option set, for about a minute.
const maxRefusedReturns = 5

// retryVerdict is how much an attempt's result calls for a retry.
type retryVerdict uint8

const (
	noRetry        retryVerdict = iota
	retryByDefault              // a 502 or 503 that no option names
	retryWanted
	retryConsented // by an lb_retry_match expression, whatever the method
)

// progress is what a request has been through so far.
type progress struct {
	retries     int  // of every kind
	repeats     int  // of the request once sent: resends and hedges too
	returns     int  // to upstreams already tried
	delivered   int  // attempts that an upstream may have acted on
	resent      bool // for a connection that had just closed
	freeResends int  // 1 if that counts against no limit
	untriedOnly bool
	hungUp      bool // an upstream has, on it
	crasher     bool // it has been at too many crashes
}

// result is all that a decision needs to know of an ended attempt.
type result struct {
	verdict   retryVerdict
	err       *outcome.Error
	delivered bool // the upstream may have acted on it
	refused   bool // by Upstream-State
	safe      bool // its method is
	consented bool // its method, or else lb_retry_match, lets it run twice
	futile    bool // its route fails on every other upstream too
	body      replay.State
	elapsed   time.Duration // since the request began
}

// decision is what may follow an attempt. A resend comes first, if it can be made.
type decision struct {
	resend bool
	// toPeer is true if the resend is the request's one repeat, which a sound peer is likelier to serve.
	toPeer bool
	denied string // why there may be no other retry, or ""
	budget budgetRule
}

// budgetRule says when a retry needs the budget.
type budgetRule uint8

const (
	free        budgetRule = iota
	freeIfSound            // unless its upstream is itself failing
	charged
)

func (p *Policy) budgetRule(state progress, r result) budgetRule {
	switch first := state.repeats == state.freeResends; {
	case !r.delivered, r.err != nil && first && p.configured():
		return free
	case r.err != nil:
		return freeIfSound
	}
	return charged
}

// decide reads no clock and changes nothing. The result's verdict must call for a retry.
func (p *Policy) decide(state progress, r result) decision {
	return decision{
		resend: p.mayResend(state, r), toPeer: r.safe && !p.configured() && !p.Pinning && !state.crasher && p.retriesOn(outcome.EmptyResponse),
		denied: p.forbids(state, r), budget: p.budgetRule(state, r),
	}
}

// mayResend reports whether the attempt met a connection that had just closed, and can go again on a new one.
func (p *Policy) mayResend(state progress, r result) bool {
	if r.err == nil || !r.err.Stale || state.resent || !r.body.Replayable {
		return false
	}
	if r.safe && p.MaxRetries != nil { // stock resends these whatever its options say
		return *p.MaxRetries > 0
	}
	return (r.safe || r.consented) && p.hasRetry(state, true)
}

func (p *Policy) forbids(state progress, r result) string {
	switch {
	case !r.delivered:
	case r.err != nil && !p.retriesOn(r.err.Class):
		return deniedCondition
	case r.verdict == retryByDefault && !r.safe, r.verdict != retryConsented && !r.consented:
		return deniedUnsafe
	}
	switch {
	case !r.body.Intact, !r.body.Replayable && (r.delivered || r.refused):
		return deniedBody
	case state.crasher && !p.configured():
		return deniedCrashes
	case r.futile && !p.configured():
		return deniedFutile
	case !p.hasRetry(state, r.delivered):
		return deniedRetries
	case p.pastWindow(state, r.elapsed):
		return deniedWindow
	}
	return ""
}

// hasRetry reports whether lb_retries allows one more, which may be a repeat of the sent request.
func (p *Policy) hasRetry(state progress, isRepeat bool) bool {
	if p.MaxRetries != nil {
		return state.retries-state.freeResends < *p.MaxRetries
	}
	return !isRepeat || state.repeats == 0 || p.TryDuration > 0
}

// pastWindow reports whether lb_try_duration rules out a retry. It never denies the first.
func (p *Policy) pastWindow(state progress, elapsed time.Duration) bool {
	return state.retries > state.freeResends && p.TryDuration > 0 && elapsed >= p.TryDuration
}

// decideReturn says how long to wait before going back to a tried upstream, or why not to.
// retryAfter is what an upstream has asked for, and jitter is from 0 to 1.
func (p *Policy) decideReturn(state progress, r result, retryAfter time.Duration, jitter float64) (wait time.Duration, denied string) {
	base, longest := p.backoff()
	wait = cmp.Or(p.TryInterval, backoff(base, longest, state.returns, jitter))
	left := p.TryDuration - r.elapsed
	if p.TryDuration > 0 { // one last try as the window closes
		wait = min(wait, max(left, base))
	}
	returns := p.configured() || p.conditions.Explicit && state.returns == 0 || r.err != nil && r.err.Refused && state.returns < maxRefusedReturns
	switch {
	case !state.untriedOnly && !returns && r.err != nil && state.hungUp && state.returns == 0:
		return 0, "" // if it has died, the new connection shows that
	case state.untriedOnly, !returns:
		return 0, deniedNowhere
	case p.MaxRetries != nil && state.delivered > *p.MaxRetries: // a free resend takes the place of a return
		return 0, deniedRetries
	case p.TryDuration > 0 && left <= 0:
		return 0, deniedWindow
	case retryAfter > longest, p.TryDuration > 0 && retryAfter > left:
		return 0, deniedRetryAfter
	}
	return max(wait, retryAfter), ""
}

// configured reports whether the operator has said how many retries to make, as they must for stock to make any.
func (p *Policy) configured() bool { return p.MaxRetries != nil || p.TryDuration > 0 }
