package retries

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/replay"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// maxTrail bounds what a request that is retried for minutes remembers.
const maxTrail = 32

// Sender turns attempts into round trips. It is called on one goroutine at a time.
type Sender interface {
	// Prepare sets the attempt's Request, and returns its trip.
	Prepare(*Attempt) (Trip, *outcome.Error)
	// Describe returns the attempt's request for matchers, with placeholders that describe the attempt.
	Describe(*Attempt) *http.Request
	// HasFallback reports whether the error routes may send the request to another proxy.
	HasFallback() bool
	// Log is told of each attempt once it has ended.
	Log(*Attempt)
}

// Run is one request's attempts. Set its exported fields, call Do once, then Close.
type Run struct {
	Policy  *Policy
	History *history.History
	Pool    *upstreams.Pool
	Sender  Sender
	// Request is as it goes upstream, before each attempt's own changes.
	Request *http.Request
	Body    *replay.Body // nil if there is none
	Upgrade bool
	// Seed fixes the request's random choices.
	Seed uint64

	selection upstreams.Selection
	start     time.Time
	cancel    context.CancelCauseFunc

	first Attempt
	trail []*Attempt // the latest of the others
	live  *Attempt   // the one whose result is being judged or delivered
	kept  *Attempt   // the last one with a response, once it has been set aside

	rescue rescue

	progress
	resumes         int
	refund          func() // for the latest repeat, if it was charged
	failedPassively bool
	notBefore       time.Time      // from Retry-After
	limited         *outcome.Error // a wait for a retry met max_requests or a full queue
	stopped         string         // why no more attempts were made, if more were wanted
}

// Do returns the attempt whose response the client should get, or else why there is none.
func (r *Run) Do(ctx context.Context, now time.Time) (*Attempt, *outcome.Error) {
	r.start = now
	r.History.NoteRequest(now)
	repeatable := r.Policy.mayConsent(r.Request)
	r.selection.Protect = !r.Policy.configured() && !r.Policy.conditions.Explicit
	r.selection.Start(r.Pool, r.Request, repeatable, r.Seed, now)
	r.selection.Owner = r
	r.selection.SetRescuable(repeatable && r.rescuable())
	if r.Body != nil && (repeatable || r.Policy.ReadyHeader || conditions.IsSafe(r.Request.Method)) {
		r.Body.Record()
	}
	return r.loopInTime(ctx, nil)
}

// loopInTime is loop, within retry_timeout.
func (r *Run) loopInTime(ctx context.Context, ended *Attempt) (*Attempt, *outcome.Error) {
	if r.Policy.Timeout == 0 {
		return r.loop(ctx, ended)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	r.cancel = cancel
	timer := time.AfterFunc(time.Duration(r.Policy.Timeout)-time.Since(r.start), func() { cancel(outcome.ErrDeadline) })
	a, err := r.loop(ctx, ended)
	if !timer.Stop() {
		<-ctx.Done()
		r.stopped = stoppedTimeout
		return nil, outcome.Interrupted(ctx)
	}
	return a, err
}

// loop makes the attempts that follow a, or all of them if that is nil.
func (r *Run) loop(ctx context.Context, a *Attempt) (*Attempt, *outcome.Error) {
	if a == nil {
		lease, err := r.acquire(ctx, r.start, r.waitUntil())
		if err != nil {
			r.stopped = string(err.Type)
			if r.selection.Held() && ctx.Err() == nil {
				r.stopped = deniedHold
			}
			return nil, err
		}
		a = r.attempt(ctx, r.newAttempt(lease))
	}
	for {
		if next := r.next(ctx, a); next != nil {
			a = r.attempt(ctx, next)
			continue
		}
		switch {
		case ctx.Err() != nil && (a.Err == nil || a.Err.Class != outcome.BadRequest):
			return nil, outcome.Interrupted(ctx)
		case a.Err == nil:
			return a, nil
		case r.kept != nil && a.Err.Retryable() && (!r.kept.refused || !a.Err.Sent):
			// After a refusal, though, a 503 would hide that the request may now have run.
			a.release()
			return r.kept, nil
		case r.limited != nil && r.delivered == 0:
			return nil, r.limited
		}
		return nil, a.Err
	}
}

func (r *Run) waitUntil() time.Time { return r.start.Add(r.Policy.maxWait()) }

func (r *Run) acquire(ctx context.Context, now, until time.Time) (*upstreams.Lease, *outcome.Error) {
	return r.selection.Acquire(ctx, now, until, r.beforeWait)
}

func (r *Run) beforeWait() {
	if r.live != nil {
		r.setAside(r.live)
	}
	// Handlers before us may have copied the request, so a body that we have read cannot be put back.
	if r.Body != nil && !r.Sender.HasFallback() {
		r.Body.ReadAhead()
	}
}

func (r *Run) newAttempt(lease *upstreams.Lease) *Attempt {
	a := &r.first
	if a.Lease != nil {
		a = new(Attempt)
		r.trail = append(r.trail[max(0, len(r.trail)+2-maxTrail):], a)
	}
	a.Lease = lease
	return a
}

// attempt runs a, and returns it or the rival that took its place.
func (r *Run) attempt(ctx context.Context, a *Attempt) *Attempt {
	r.live = a
	if r.prepare(a) {
		races, rescues, hedgeDelay := r.mayRace(a), r.mayRescue(a), r.hedgeDelay(a)
		r.rescue.allowed = rescues
		if races || hedgeDelay > 0 {
			r.live = r.runParallel(ctx, a, races, rescues, hedgeDelay)
			return r.live
		}
		if rescues {
			r.live = r.runRescuable(ctx, a)
			return r.live
		}
		a.run(ctx, nil)
	}
	r.report(a)
	return a
}

func (r *Run) prepare(a *Attempt) bool {
	a.trip, a.Err = r.Sender.Prepare(a)
	if a.Err != nil {
		a.end()
	}
	return a.Err == nil
}

// report tells the pool how an attempt went.
func (r *Run) report(a *Attempt) {
	a.reported = true
	body := r.Body.State()
	if a.Err != nil && body.Err != nil {
		sent := a.Err.Sent
		a.Err = outcome.Invalid(fmt.Errorf("reading the request body: %w", body.Err))
		a.Err.Sent = sent
	}
	// The time of our own check, or of the client's upload, would look like a queue in the upstream.
	report := hosts.Report{Err: a.Err, Waited: a.Took - a.checked}
	if r.Body != nil && body.EndedAt.IsZero() && a.delivered() {
		report.Waited = -1
	} else if body.EndedAt.After(a.Lease.Start) {
		report.Waited = min(max(a.endedAt.Sub(body.EndedAt), 0), report.Waited)
	}
	a.waited = report.Waited
	if res := a.Response; res != nil {
		report.Status, report.Unavailable = res.StatusCode, conditions.GRPCUnavailable(res)
		report.AwaitsBody = r.awaitsBody(a)
		report.Excused = r.Policy.ReadyHeader && !r.Policy.IgnoreHeader[a.Lease.Backend()] && a.obeyUpstreamState()
	} else {
		// An upstream that times out waiting for the client has done nothing wrong, nor has one whose connection the network lost.
		report.Excused = a.Err.Class == outcome.Timeout && body.Reading || errors.Is(a.Err.Err, sockets.ErrVanished)
	}
	if a.delivered() {
		r.delivered++
	}
	r.Sender.Log(a)
	// A request that makes any upstream hang up says nothing about this one.
	if a.Err != nil && a.Err.Class == outcome.EmptyResponse && !report.Excused {
		r.crasher, report.SkipPassive = r.History.Crashes.Add(r.Request, a.Lease.Host.Address, a.Lease.Start, a.endedAt)
		report.Resent, report.LostRepeat = r.Policy.mayResend(r.progress, r.resultOf(a)), r.hungUp
	}
	// Stock's one attempt marks one upstream. It marks more only when told to retry, and then we do if none has had the request.
	report.SkipPassive = report.SkipPassive || r.failedPassively && (r.delivered > 0 || !r.Policy.configured())
	if a.Lease.Report(report, a.endedAt) {
		r.failedPassively = true
	}
}

// Close frees what the request still holds. Read the response first.
func (r *Run) Close() {
	r.noteTrial()
	if a := r.live; a != nil {
		if a.Response != nil && !a.cut && a.Response.StatusCode < http.StatusInternalServerError {
			r.History.Crashes.Clear(r.Request, a.endedAt)
		}
		a.release()
	}
	if r.kept != nil {
		r.kept.release()
	}
	if r.cancel != nil {
		r.cancel(nil)
	}
}

// HandBack is replay.Body's, for this request.
func (r *Run) HandBack() io.ReadCloser { return r.Body.HandBack(r.delivered > 0) }

// Last returns the latest attempt that has ended, or nil.
func (r *Run) Last() *Attempt { return r.live }

// Retries is the number of attempts after the first.
func (r *Run) Retries() int { return r.retries }

// Eventful reports whether there is more to tell than that one attempt succeeded.
func (r *Run) Eventful() bool {
	return r.retries > 0 || r.stopped != "" || r.first.Response == nil || r.first.cut || r.first.Response.StatusCode >= 500
}

// String gives each attempt's upstream, outcome and time, and why no more were made.
func (r *Run) String() string {
	var parts []string
	for i, a := range append([]*Attempt{&r.first}, r.trail...) {
		if left := r.retries - len(r.trail); i == 1 && left > 0 {
			parts = append(parts, fmt.Sprintf("%d more", left))
		}
		if a.reported {
			parts = append(parts, Describe(a.Lease.Host.Address, a.Outcome(), a.Took))
		}
	}
	if r.stopped != "" {
		parts = append(parts, "stopped: "+r.stopped)
	}
	return strings.Join(parts, "; ")
}

// Describe is one attempt, as a Run's String gives it.
func Describe(upstream, outcome string, took time.Duration) string {
	return fmt.Sprintf("%s %s %.1fms", upstream, outcome, took.Seconds()*1e3)
}

// SetAffinity adds the affinity cookie for the attempt that served.
func (r *Run) SetAffinity(a *Attempt, w http.ResponseWriter) { r.selection.SetAffinity(a.Lease, w) }
