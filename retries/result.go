package retries

import (
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// What calls for an attempt, beside the outcome of the one before.
const (
	causeStale  = "stale_connection"
	causeRace   = "connect_race"
	causeHedge  = "hedge"
	causeRescue = "not_answering"
	causeSwitch = "switch"
)

// Means says what kept the request from failing, given the attempt that served it, or "" if nothing had to.
func (r *Run) Means(a *Attempt) string {
	switch _, held := r.selection.Waited(); {
	case r.resumes > 0:
		return "resume"
	case held:
		return "hold"
	case a.cause == causeStale, a.cause == causeRace, a.cause == causeRescue, a.cause == causeSwitch:
		return a.cause
	case a.cause == causeHedge && r.first.failed(), a.cause != causeHedge && a.cause != "":
		return "retry"
	case a.Lease.FailedOpen:
		return "fail_open"
	}
	return ""
}

// Waited is how long the request spent in the proxy for want of an upstream, or before a retry.
func (r *Run) Waited() time.Duration {
	waited, _ := r.selection.Waited()
	return waited
}

// KeptWaiting reports whether a client that has left had reason to: an upstream did not answer it or failed it, or there was none to be had.
func (r *Run) KeptWaiting() bool {
	letDown := func(a *Attempt) bool { return a.reported && (a.Lease.Unanswered || a.failed() && r.Waited() > 0) }
	waited, held := r.selection.Waited()
	return held || waited >= outlier.MinPatience || letDown(&r.first) || slices.ContainsFunc(r.trail, letDown)
}

// hints are by the reason that no more attempts were made.
var hints = map[string]string{
	deniedUnsafe:    "It may have run. If it is safe to run twice, match it with lb_retry_match.",
	deniedCondition: "Add this failure to retry_on to have it retried.",
	deniedBody:      "Its body was not kept for a retry. Raise retry_buffer above its size.",
	deniedRetries:   "Raise lb_retries to allow another attempt.",
	deniedWindow:    "Raise lb_try_duration to keep trying for longer.",
	deniedBudget:    "Raise retry_budget to allow more repeats.",
	deniedHold:      "Raise hold to wait longer for the backend's return.",
	stoppedTimeout:  "Raise retry_timeout to allow the request more time.",
}

// Hint names an option that would have helped a request that failed, or is "".
func (r *Run) Hint(failure *outcome.Error) string {
	a, p := r.live, r.Policy
	answered := a != nil && a.reported && a.Response != nil
	switch {
	case failure != nil && failure.Class == outcome.Canceled:
		if a != nil && a.reported && a.Lease.Unanswered && p.Timeout == 0 {
			return "With response_header_timeout in the transport, it would have got an answer or a retry before the client left."
		}
		return ""
	case r.stopped == string(outcome.DestinationUnavailable), r.stopped == deniedNowhere, r.stopped == string(outcome.DestinationNotFound):
		return r.Pool.Hint(r.stopped == string(outcome.DestinationNotFound))
	case r.stopped == string(outcome.ConnectionLimit) && r.Pool.Overload == nil && p.TryDuration == 0:
		return "With lb_try_duration or adaptive_limit, it would have waited for a place."
	case r.stopped == "" && answered && !a.cut && a.Lease.HasAlternative() && r.consents(a) && r.verdictOf(a) == noRetry:
		return "Add " + a.Outcome() + " to retry_on to have another upstream try it."
	}
	return hints[r.stopped]
}
