package retries

import (
	"context"
	"net/http"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/rollout"
)

// failed reports whether the upstream let the request down, by any 5xx too.
func (a *Attempt) failed() bool {
	if a.Err != nil {
		return a.Err.UpstreamFault()
	}
	return a.cut || a.Response.StatusCode >= http.StatusInternalServerError || conditions.GRPCUnavailable(a.Response)
}

// leaveTrial returns an attempt on the old backend to follow a, if that failed on the one that a gradual switch is trying, and
// may safely go again. The budget and retry_on do not apply: there is one for a request at most, where it would have gone anyway.
func (r *Run) leaveTrial(ctx context.Context, a *Attempt) *Attempt {
	if !a.Lease.OnTrial || !a.failed() || r.selection.LeftTrial() {
		return nil
	}
	r.selection.LeaveTrial()
	safe := conditions.IsSafe(a.Request.Method) && r.consents(a) && r.Body.State().Replayable
	if !a.delivered() || !safe || !r.Policy.hasRetry(r.progress, false) || ctx.Err() != nil {
		return nil
	}
	r.selection.MarkTried(a.Lease, true)
	lease, _ := r.acquire(ctx, time.Now(), time.Time{})
	if lease == nil {
		return nil
	}
	return r.follow(a, lease, causeSwitch)
}

// noteTrial tells a gradual switch how the request went where it was first sent.
func (r *Run) noteTrial() {
	first, last := &r.first, r.live
	if first.Lease == nil || first.Lease.Trial == nil || !first.reported || first.Err != nil && first.Err.Stale {
		return
	}
	trial := first.Lease.Trial
	first.Lease.Trial = nil // the run can be closed twice
	result := rollout.Result{New: first.Lease.OnTrial, Failed: first.failed(), Route: r.selection.Route()}
	if first.Err == nil || first.Err.Class == outcome.Canceled || first.Err.Class == outcome.Overtaken || first.Err.Class == outcome.Deadline {
		result.Took = first.waited
	}
	if r.selection.LeftTrial() && (result.New || last == first) {
		result.New, result.Failed = true, true
		if last.reported && !last.Lease.OnTrial && last.failed() { // it fails on both
			return
		}
	}
	trial.Note(result, time.Now())
}
