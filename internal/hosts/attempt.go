package hosts

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// Attempt is one request's place on a host. It must be released.
type Attempt struct {
	Host  *Host
	Start time.Time

	peers              Peers
	reported, released bool
}

// Peers yields the hosts that serve the same backend as an attempt's, that one included.
type Peers interface{ Hosts(yield func(*Host) bool) }

// Begin counts a request against the host.
func (h *Host) Begin(peers Peers, now time.Time) Attempt {
	h.registry.Picks++
	h.Load++
	h.Record.Begin(h.registry.Picks, now)
	if h.Ejection.Due { // this is its trial: it stays out unless that succeeds
		h.Ejection.Extend(now)
		h.review(now)
	}
	return Attempt{Host: h, Start: now, peers: peers}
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
}

// Report records how the attempt went.
func (a *Attempt) Report(r Report, now time.Time) {
	h, registry := a.Host, a.Host.registry
	registry.Lock()
	defer registry.Unlock()
	a.endSilence(r.Err == nil)
	failure := r.failure(registry.typical)
	if h.PerRequest && r.Err != nil && r.Err.UpstreamFault() { // the error would name the address, which came from a request
		failure = string(r.Err.Class) + ": " + string(r.Err.Type)
	}
	h.stats.noteAttempt(r, failure, now)
	if r.Excused || r.Err != nil && failure == "" {
		return
	}
	if r.Waited >= 0 {
		h.Record.NoteLatency(r.Waited, failure != "", a.Start, now)
	}
	if r.Waited >= 0 && failure == "" {
		registry.typical = cmp.Or(registry.typical, max(r.Waited, 1))
		registry.typical += (r.Waited - registry.typical) / 20
	}
	h.Record.NoteResult(failure != "")
	a.judge(failure, r.Err != nil && r.Err.Unreachable(), now)
	if registry.rules.Passive.FailDuration > 0 {
		a.checkPassively(r, now)
	}
}

// Broke records that the response, already reported, was cut short by the upstream.
func (a *Attempt) Broke(err error) {
	h, now, failure := a.Host, time.Now(), "response body: "+outcome.Brief(err)
	h.registry.Lock()
	defer h.registry.Unlock()
	h.stats.Failures++
	h.stats.noteError(failure, now)
	h.Record.NoteResult(true)
	a.judge(failure, false, now)
}

// failure says how the attempt counts against its upstream, or "" if it does not.
func (r Report) failure(typical time.Duration) string {
	if r.Excused {
		return ""
	}
	switch {
	case r.Err == nil && r.Unavailable:
		return "gRPC status 14"
	case r.Err == nil && r.Status >= 500:
		return "status " + strconv.Itoa(r.Status)
	case r.Err == nil || r.Err.Class == outcome.BadRequest || r.Err.Class == outcome.Local:
		return ""
	case r.Err.UpstreamFault():
		return r.Err.Error()
	case r.Err.Class == outcome.Overtaken && r.Waited > 3*typical,
		typical > 0 && r.Waited > 10*typical+100*time.Millisecond:
		return "given up after " + r.Waited.Round(time.Millisecond).String()
	}
	return ""
}

// judge ejects or restores the host after an attempt.
func (a *Attempt) judge(failure string, couldNotConnect bool, now time.Time) {
	h, e, rules := a.Host, &a.Host.Ejection, &a.Host.registry.rules
	before := e.Cause
	switch {
	case !rules.EjectUnreachable:
	case couldNotConnect:
		e.Begin(outlier.Unreachable, failure, now)
	case e.Cause != outlier.None && a.Start.Before(e.Since):
		// The attempt is older than the ejection, so it says nothing new.
	case failure == "":
		e.End(now)
	case rules.EjectFaulty && h.Record.Failing() && (e.Cause == outlier.Faulty || a.standsOut()):
		e.Begin(outlier.Faulty, failure, now)
	case e.Cause == outlier.Unreachable:
		e.End(now)
	}
	if e.Cause != before {
		h.review(now)
	}
}

// standsOut reports whether the host does worse than some peer,
// and ejecting it would leave at least half of the backend.
func (a *Attempt) standsOut() bool {
	all, ejected, outdone := 0, 1, false
	for peer := range a.peers.Hosts {
		all++
		switch {
		case peer == a.Host:
		case peer.Ejection.Cause == outlier.Faulty:
			ejected++
		case peer.Ejection.Cause == outlier.None && peer.Eligibility() <= Failing:
			outdone = outdone || peer.Record.Outdoes(&a.Host.Record)
		}
	}
	return outdone && 2*ejected <= all
}

func (a *Attempt) checkPassively(r Report, now time.Time) {
	h, rule := a.Host, &a.Host.registry.rules.Passive
	if r.Err != nil {
		if r.Err.UpstreamFault() && !r.Err.Refused { // stock retries a refused stream without counting it
			h.failPassively(r.Err.Error(), now)
		}
		return
	}
	if slices.ContainsFunc(rule.UnhealthyStatus, func(bad int) bool { return caddyhttp.StatusCodeMatches(r.Status, bad) }) {
		h.failPassively("status "+strconv.Itoa(r.Status), now)
	}
	if took, limit := now.Sub(a.Start), time.Duration(rule.UnhealthyLatency); limit > 0 && took >= limit {
		h.failPassively("took "+took.Round(time.Millisecond).String(), now)
	}
}

func (a *Attempt) endSilence(answered bool) {
	if !a.reported {
		a.reported = true
		a.Host.Record.End(answered)
	}
}

// Release gives the place back. Only the first call counts.
func (a *Attempt) Release() {
	a.Host.registry.Lock()
	defer a.Host.registry.Unlock()
	if !a.released {
		a.released = true
		a.endSilence(false)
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
