package upstreams

import (
	"slices"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// Lease is one attempt's place on an upstream. It must be released.
type Lease struct {
	Host  *Host
	Start time.Time
	// The upstream's figures when it was chosen, for stock's placeholders.
	Requests, MaxRequests, Fails int
	// HasPeers is false if its priority has no other upstream.
	HasPeers bool

	pool         *Pool
	view         *view
	member       *member
	level        int
	pluginHeader headerOnly

	reported, released bool
}

// take counts the request against m. The lock must be held.
func (s *Selection) take(m *member, v *view, level int, now time.Time) *Lease {
	p, h := s.pool, m.Host
	l := &Lease{
		Host: h, Start: now, Requests: h.load(), MaxRequests: m.maxRequests, Fails: len(h.passiveFails),
		HasPeers: len(v.serving) > 1 || len(p.priorities[level]) > 1,
		pool:     p, view: v, member: m, level: level, pluginHeader: s.pluginHeader,
	}
	p.picks++
	if s.retryable {
		p.lastSafe = now
	}
	h.inFlight++
	r := &h.record
	r.pickedAt, r.pickedAs = now, p.picks
	if r.awaited++; r.silentSince.IsZero() {
		r.silentSince = now
	}
	if h.ejection.due { // this is its trial: it stays out unless that succeeds
		h.ejection.extend(now)
		p.review(h, now)
	}
	return l
}

// Rival leases an untried upstream of the same priority as l, if one is free now.
func (s *Selection) Rival(l *Lease) *Lease {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	now := time.Now()
	rival, _ := s.pickAt(l.level, pass{}, now)
	if rival == nil && l.Host.failedCheck(s.pool) != "" && s.pool.FailOpen.LastResort() {
		rival, _ = s.pickAt(l.level, pass{failing: true}, now)
	}
	return rival
}

// Again leases l's upstream once more in l's place, unless it has since declined requests.
func (s *Selection) Again(l *Lease) *Lease {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	if l.Host.declines() {
		return nil
	}
	l.released = true
	l.Host.inFlight--
	return s.take(l.member, l.view, l.level, time.Now())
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
func (l *Lease) Report(r Report, now time.Time) {
	p, h := l.pool, l.Host
	if p.Breaker != nil && r.Err == nil {
		p.Breaker.RecordMetric(r.Status, now.Sub(l.Start))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	l.endSilence(r.Err == nil)
	failure := r.failure(p.typical)
	if h.perRequest && r.Err != nil && r.Err.UpstreamFault() { // the error would name the address, which came from a request
		failure = string(r.Err.Class) + ": " + string(r.Err.Type)
	}
	h.stats.noteAttempt(r, failure, now)
	if r.Excused || r.Err != nil && failure == "" {
		return
	}
	// A quick failure must not make an upstream look fast.
	if r.Waited >= 0 && (failure == "" || r.Waited > h.record.latency) {
		h.record.noteLatency(r.Waited, l.Start, now)
	}
	if r.Waited >= 0 && failure == "" {
		p.noteTypical(r.Waited)
	}
	couldNotConnect := r.Err != nil && r.Err.Unreachable()
	h.record.noteResult(failure != "")
	l.judge(failure, couldNotConnect, now)
	if couldNotConnect {
		p.hurry(l.view, now)
	}
	if p.Passive.FailDuration > 0 {
		l.checkPassively(r, now)
	}
}

// Broke records that the response, already reported, was cut short by the upstream.
func (l *Lease) Broke(err error) {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	now, failure := time.Now(), "response body: "+outcome.Brief(err)
	l.Host.stats.Failures++
	l.Host.stats.noteError(failure, now)
	l.Host.record.noteResult(true)
	l.judge(failure, false, now)
}

func (l *ledger) noteTypical(sample time.Duration) {
	if l.typical == 0 {
		l.typical = max(sample, 1)
	}
	l.typical += (sample - l.typical) / 20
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

func (l *Lease) checkPassively(r Report, now time.Time) {
	p := l.pool
	if r.Err != nil {
		if r.Err.UpstreamFault() && !r.Err.Refused { // stock retries a refused stream without counting it
			p.failPassively(l.Host, r.Err.Error(), now)
		}
		return
	}
	if slices.ContainsFunc(p.Passive.UnhealthyStatus, func(bad int) bool { return caddyhttp.StatusCodeMatches(r.Status, bad) }) {
		p.failPassively(l.Host, "status "+strconv.Itoa(r.Status), now)
	}
	if took, limit := now.Sub(l.Start), time.Duration(p.Passive.UnhealthyLatency); limit > 0 && took >= limit {
		p.failPassively(l.Host, "took "+took.Round(time.Millisecond).String(), now)
	}
}

func (l *Lease) endSilence(answered bool) {
	if l.reported {
		return
	}
	l.reported = true
	r := &l.Host.record
	if r.awaited--; answered || r.awaited == 0 {
		r.silentSince = time.Time{}
	}
}

// Release gives the place back. Only the first call counts.
func (l *Lease) Release() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	if l.released {
		return
	}
	l.released = true
	l.endSilence(false)
	l.Host.inFlight--
	l.pool.vacated(l.Host)
}

// vacated follows the end of a request or a stream.
func (l *ledger) vacated(h *Host) {
	switch {
	case h.drained && h.load() == 0:
		l.review(h, time.Now())
	case h.wanted:
		h.wanted = false
		l.dispatch(h)
	}
	l.forgetIfIdle(h)
}
