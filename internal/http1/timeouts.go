package http1

import (
	"cmp"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

const (
	// Hardly any upstream closes idle connections sooner without saying so.
	assumedTimeout = 2 * time.Second
	// A connection that was busy this recently has met no timeout.
	busyMoment = time.Millisecond
	// An upstream that closes a connection later than this after a request has read it.
	promptClose = 250 * time.Millisecond
	// A worker that is being replaced says "Connection: close" once, and drops its other connections within this.
	workerExit = time.Second
	// A crash can look like a short timeout, and new connections cost more the shorter that is. So it is
	// believed for this many times its length, within a limit, after the last sign of it.
	beliefFactor, longestBelief = 10_000, 10 * time.Minute
)

// Timeouts is what an upstream has shown of how long its idle connections last. Its times are in nanoseconds.
type Timeouts struct {
	idleLimit  atomic.Int64 // from its Keep-Alive header
	lostUntil  atomic.Int64 // connections idle since then or earlier are presumed dead; from epoch
	survived   atomic.Int64 // the longest idle time that a connection has
	short      atomic.Int64 // an idle time under assumedTimeout that one has not
	shortUntil atomic.Int64 // from epoch
	closingAt  atomic.Int64 // of the last response to end its connection; from epoch
}

// aheadOf leaves a second before a timeout, or half of it if that is less.
func aheadOf(timeout time.Duration) time.Duration { return max(timeout-time.Second, timeout/2, 1) }

// NoteResponse learns from "Keep-Alive: timeout=n" and "Connection: close" when to retire idle connections.
func (t *Timeouts) NoteResponse(res *http.Response) {
	if res.Close {
		t.closingAt.Store(int64(time.Since(epoch)))
	}
	for _, value := range res.Header["Keep-Alive"] {
		for param := range strings.SplitSeq(value, ",") {
			name, number, _ := strings.Cut(param, "=")
			if !strings.EqualFold(strings.TrimSpace(name), "timeout") {
				continue
			}
			if seconds, err := strconv.ParseUint(strings.Trim(number, ` "`), 10, 31); err == nil {
				timeout := time.Duration(seconds) * time.Second
				t.idleLimit.Store(int64(aheadOf(timeout)))
			}
		}
	}
}

// NoteLost takes a connection that was idle for so long, was given a request that long ago, and closed without an answer.
// It is evidence against all that have been idle as long.
func (t *Timeouts) NoteLost(idle, ago time.Duration) {
	t.lostUntil.Store(max(t.lostUntil.Load(), int64(time.Since(epoch)-ago-idle)))
	if ago < promptClose && idle >= busyMoment && idle < assumedTimeout {
		t.short.Store(int64(min(idle, cmp.Or(t.shortTimeout(), idle))))
		t.believeShort()
	}
	t.noteClosed(idle)
}

// noteClosed takes a connection that did not last for so long.
func (t *Timeouts) noteClosed(idle time.Duration) {
	if int64(idle) < t.survived.Load() { // it is not the upstream that it was
		t.survived.Store(0)
	}
	if idle < assumedTimeout && t.shortTimeout() > 0 {
		t.believeShort()
	}
}

func (t *Timeouts) believeShort() {
	t.shortUntil.Store(int64(time.Since(epoch) + min(beliefFactor*time.Duration(t.short.Load()), longestBelief)))
}

func (t *Timeouts) shortTimeout() time.Duration {
	if short := t.short.Load(); short > 0 && int64(time.Since(epoch)) < t.shortUntil.Load() {
		return time.Duration(short)
	}
	return 0
}

// NoteSurvived takes a connection that worked after being idle for so long.
func (t *Timeouts) NoteSurvived(idle time.Duration) {
	t.survive(idle)
	if short := t.short.Load(); short > 0 && int64(idle) > 2*short {
		t.short.Store(0)
	}
}

// NoteOpen takes one that is still open. That is weaker evidence than an answer, and is worth using only to save a TLS handshake.
func (t *Timeouts) NoteOpen(idle time.Duration) { t.survive(idle / 2) }

func (t *Timeouts) survive(idle time.Duration) {
	if int64(idle) > t.survived.Load() {
		t.survived.Store(int64(idle))
	}
}

// Safe reports whether a connection that has not Expired is well short of any timeout, as a request that cannot be repeated needs.
func (t *Timeouts) Safe(idle time.Duration) bool {
	if at := t.closingAt.Load(); at != 0 && time.Since(epoch)-time.Duration(at) < min(idle, workerExit) {
		return false
	}
	if idle < busyMoment {
		return true
	}
	if short := t.shortTimeout(); short > 0 {
		return idle < short/4
	}
	return t.idleLimit.Load() != 0 || idle < aheadOf(max(time.Duration(t.survived.Load()), assumedTimeout))
}

// Expired reports whether the upstream has probably closed, or is about to close, a connection idle for so long.
func (t *Timeouts) Expired(idle time.Duration) bool { return t.expired(idle, time.Since(epoch)) }

func (t *Timeouts) expired(idle, now time.Duration) bool {
	limit := time.Duration(t.idleLimit.Load())
	return limit != 0 && idle >= limit || int64(now-idle) <= t.lostUntil.Load()
}
