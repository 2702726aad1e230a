package hosts

import (
	"strconv"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// Attempt is one request's place on a host. It must be released.
type Attempt struct {
	Host  *Host
	Start time.Time
	// Paced is for the backend's own use.
	Paced bool
	// Unreached is true once it has failed to connect.
	Unreached bool
	// Unanswered is true once its client has given up, after far longer than it should have taken.
	Unanswered bool

	// Share, if not nil, counts it for its client until it is reported.
	Share *admission.Share

	backend            Backend
	place              admission.Place
	judged             outlier.Attempt
	reported, released bool

	route        uint64
	waitNoted    bool
	begun        time.Time // unlike Start, it is never changed
	request      Request   // or nil, if it is not watched
	list         *attempts
	older, newer *Attempt
}

// Backend is the hosts that an attempt was chosen among. It is called with the lock held.
type Backend interface {
	Hosts(yield func(*Host) bool)
	// Ended follows the attempt's result, with a status of 0 if there was no response.
	Ended(a *Attempt, status int, now time.Time)
}

// Begin counts a request against the host. route is its outlier.RouteKey.
func (h *Host) Begin(route uint64, backend Backend, now time.Time) Attempt {
	r := h.registry
	r.Picks++
	r.pickedAt = now
	h.Load++
	if h.Ejection.Due { // this is its trial: it stays out unless that succeeds
		h.Ejection.Extend(now)
		h.review(now)
	} else {
		h.noteLastResort(now)
	}
	a := Attempt{Host: h, Start: now, begun: now, route: route, backend: backend, judged: h.Record.Begin(r.routes.Get(route), r.Picks, now)}
	if !a.judged.Route.Bypasses() {
		a.place = h.Limit.Take(now)
	}
	return a
}

// FailsOnPeers reports whether the attempt's route has lately done nothing but fail on the other hosts.
func (a *Attempt) FailsOnPeers() bool {
	a.Host.registry.Lock()
	defer a.Host.registry.Unlock()
	return a.judged.Route.FailsOnPeersOf(&a.Host.Record)
}

// Timing is outlier.Route's, for an attempt that has just been answered. It needs the lock held.
func (a *Attempt) Timing(now time.Time) (prompt, late bool) {
	return a.judged.Route.Timing(now.Sub(a.Start))
}

// HedgeDelay is how long the attempt must take to be slow for its route, or 0 if it should not be hedged.
func (a *Attempt) HedgeDelay() time.Duration {
	a.Host.registry.Lock()
	defer a.Host.registry.Unlock()
	return a.judged.Route.HedgeDelay(a.Start)
}

// NoteHedge is outlier.Route's, for the attempt's route.
func (a *Attempt) NoteHedge(won bool) {
	a.Host.registry.Lock()
	defer a.Host.registry.Unlock()
	a.judged.Route.NoteHedge(won, time.Now())
}

// Report is how an attempt ended, up to the response header.
type Report struct {
	Status int            // if there was a response
	Err    *outcome.Error // if there was none
	// Unavailable is true for gRPC's status 14.
	Unavailable bool
	// Waited is how long the upstream took, or -1 if it was still waiting for the client.
	Waited time.Duration
	// Excused is true for a failure that says nothing about the upstream.
	Excused bool
	// Resent is true for a reused connection that closed, if the request will go again. That is no
	// failure to show or to count passively, but requests that cannot be resent do better elsewhere.
	Resent bool
	// LostRepeat is true if the upstream hung up on a request that had been hung up on before.
	LostRepeat bool
	// SkipPassive is true if the request has had its one passive failure, or is itself at fault.
	SkipPassive bool
	// AwaitsBody is true if the request can be rescued until the response's body begins.
	AwaitsBody bool
}

// Report records how the attempt went, and reports whether that was a passive failure.
func (a *Attempt) Report(r Report, now time.Time) (failedPassively bool) {
	h := a.Host
	h.registry.Lock()
	defer h.registry.Unlock()
	if h.registry.rules.LearnsLimit {
		defer h.reviewLimit(now)
	}
	defer a.backend.Ended(a, r.Status, now)
	result, failure := a.classify(r)
	a.Unanswered = r.Err != nil && (r.Err.Class == outcome.Canceled || r.Err.Class == outcome.Deadline) && h.Record.Unanswered(a.judged.Route, r.Waited, now)
	a.noteSilence(r.Err, now)
	a.end(result, r.Waited, now)
	if r.AwaitsBody && a.request != nil {
		h.answered.add(a)
	}
	if r.Err == nil || r.Err.Sent {
		h.Stalls = 0
	}
	if r.Err == nil {
		h.LostRepeats = 0
	} else if r.LostRepeat {
		h.LostRepeats++
	}
	if r.Resent {
		failure = ""
	} else if h.PerRequest && r.Err != nil && r.Err.UpstreamFault() { // the error would name the address, which came from a request
		failure = string(r.Err.Class) + ": " + string(r.Err.Type)
	}
	h.stats.NoteAttempt(r.Status, r.Err, r.Waited, failure, now)
	a.noteReach(r.Err, now)
	if a.Unanswered {
		h.noteResult(notAnswering, now)
	}
	if r.Excused || r.Err != nil && failure == "" {
		return false
	}
	a.judge(failure, r.Err, now)
	if result != outlier.GivenUp {
		h.noteResult(failure, now)
	}
	if why := a.passiveFailure(r, now); why != "" {
		h.failPassively(why, r.Err, now)
		return true
	}
	return false
}

// Broke records that the response, already reported, was cut short by the upstream.
func (a *Attempt) Broke(err error) {
	h, now, failure := a.Host, time.Now(), "response body: "+outcome.Brief(err)
	h.registry.Lock()
	defer h.registry.Unlock()
	h.stats.NoteFailure(failure, now)
	h.Record.Broke(a.judged.Route, now)
	a.judge(failure, nil, now)
	h.noteFailure(failure, now)
}

// classify says how the attempt counts, and describes it if it counts against its upstream.
func (a *Attempt) classify(r Report) (_ outlier.Result, failure string) {
	switch err := r.Err; {
	case r.Excused:
		return outlier.Excused, ""
	case err == nil && r.Unavailable:
		return outlier.Failure, "gRPC status 14"
	case err == nil && r.Status >= 500:
		return outlier.Failure, "status " + strconv.Itoa(r.Status)
	case err == nil && r.Status >= 400:
		return outlier.ClientError, ""
	case err == nil:
		return outlier.Success, ""
	case err.Class == outcome.BadRequest || err.Class == outcome.Local:
		return outlier.Excused, ""
	case err.Unreachable():
		return outlier.NoConnection, err.Error()
	case err.UpstreamFault():
		return outlier.Failure, err.Error()
	}
	overtaken, failure := r.Err.Class == outcome.Overtaken, "given up after "+r.Waited.Round(time.Millisecond).String()
	switch {
	case overtaken && !r.Err.Sent: // it lost a connect race
		return outlier.NoConnection, failure
	case a.judged.Route.GaveUpOn(r.Waited, overtaken):
		return outlier.GivenUp, failure
	}
	return outlier.Abandoned, ""
}

func (a *Attempt) end(result outlier.Result, took time.Duration, now time.Time) {
	a.unlist()
	if !a.reported {
		a.reported = true
		a.noteLimit(result, took, now)
		if result <= outlier.ClientError && took >= 0 || result != outlier.Excused && a.Host.Record.Outwaited(took, now) {
			a.noteWait(took)
		}
		a.Host.Record.End(a.judged, result, took, now)
	}
}

// Release gives the place back. Only the first call counts.
func (a *Attempt) Release() {
	a.Host.registry.Lock()
	defer a.Host.registry.Unlock()
	if !a.released {
		a.released = true
		a.end(outlier.Excused, 0, time.Time{})
		a.backend.Ended(a, 0, a.Start)
		a.Host.vacate()
	}
}

// Renew passes the place to another attempt of the same request. It needs the lock held.
func (a *Attempt) Renew() {
	a.released = true
	a.Host.Load--
}

// vacate follows the end of a request or a stream.
func (h *Host) vacate() {
	h.Load--
	switch {
	case h.drained && h.Load == 0:
		h.review(time.Now())
	case h.Wanted:
		h.Wanted = false
		h.registry.observer.HostFreed(h)
	}
	h.forgetIfIdle()
}
