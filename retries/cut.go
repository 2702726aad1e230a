package retries

import (
	"context"
	"errors"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const (
	maxResumes    = 3
	deniedResumes = "too_many_resumes"
)

// Replays reports whether a's request could be made again, were its response to break.
func (r *Run) Replays(a *Attempt) bool {
	return r.Policy.retriesOn(outcome.CutResponse) && r.Body.State().Replayable && r.consents(a)
}

// HasRepeat reports whether lb_retries, or its default, allows another.
func (r *Run) HasRepeat() bool { return r.Policy.hasRetry(r.progress, true) }

// Broke takes the error with which a's response did.
func (r *Run) Broke(a *Attempt, err error) {
	a.cut = true
	a.Lease.Broke(err)
	if r.repeats > 0 && a == r.live { // it was taken off the budget too soon
		r.spend()
	}
}

// Redo goes on as Do would, after a's response Broke before the client had any of it.
func (r *Run) Redo(ctx context.Context, a *Attempt, err error) (*Attempt, *outcome.Error) {
	if errors.Is(err, errRescued) {
		return r.loop(ctx, r.live)
	}
	r.crasher, _ = r.History.Crashes.Add(r.Request, a.Lease.Host.Address, a.Lease.Start, time.Now())
	return r.followCut(ctx, a, err)
}

// Resume is Redo for a request that now asks for the rest of a download. It has a repeat and a wait of its own.
func (r *Run) Resume(ctx context.Context, a *Attempt, err error) (*Attempt, *outcome.Error) {
	if r.resumes == maxResumes {
		r.deny(deniedResumes)
		return nil, outcome.Cut(err)
	}
	r.resumes++
	r.start, r.progress = time.Now(), progress{retries: r.retries, delivered: r.delivered}
	r.selection.Renew()
	return r.followCut(ctx, a, err)
}

func (r *Run) followCut(ctx context.Context, a *Attempt, err error) (*Attempt, *outcome.Error) {
	a.release()
	if r.cancel != nil {
		r.cancel(nil)
	}
	a.Response, a.Err, r.stopped = nil, outcome.Cut(err), ""
	return r.loopInTime(ctx, a)
}

// Stop says why the caller wants no more attempts.
func (r *Run) Stop(reason string) { r.deny(reason) }
