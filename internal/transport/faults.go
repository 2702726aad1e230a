package transport

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

const (
	// A port forwarder accepts, and then closes if the app is away. It takes no longer than this over it, unless it has been seen to.
	minAcceptWait = 20 * time.Millisecond
	maxAcceptWait = 250 * time.Millisecond
	// An upstream that hangs up on some requests and is not away is believed, after so many waits in vain.
	maxFalseAlarms  = 3
	falseAlarmsLast = 10 * time.Second

	// One connect answers for all the connections that stall within this time.
	connectsFor = 200 * time.Millisecond
)

// acceptCheck follows a hang-up. Until a new connection has stayed open for a moment, nothing is sent on one that has not.
type acceptCheck struct {
	mu          sync.Mutex
	wait        time.Duration // 0 if there is no need to
	hungUpAt    time.Time
	confirmed   bool // one has closed
	falseAlarms int
	alarmedAt   time.Time
}

// noteHangUp takes the time since a new connection was begun, or 0 for one that had been used.
func (a *acceptCheck) noteHangUp(after time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	if now.Sub(a.alarmedAt) > falseAlarmsLast {
		a.falseAlarms = 0
	}
	if a.falseAlarms >= maxFalseAlarms {
		return
	}
	a.hungUpAt, a.wait = now, max(a.wait, minAcceptWait)
	if wait := minAcceptWait + 2*after; wait <= maxAcceptWait {
		a.wait = max(a.wait, wait)
	}
}

func (a *acceptCheck) pending() time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.wait
}

// passes reports whether a new connection may be used.
func (a *acceptCheck) passes(conn net.Conn) bool {
	wait := a.pending()
	if wait == 0 {
		return true
	}
	start := time.Now()
	closed := sockets.ClosesWithin(conn, wait)
	a.mu.Lock()
	defer a.mu.Unlock()
	if closed {
		a.confirmed, a.falseAlarms, a.hungUpAt, a.wait = true, 0, time.Now(), max(a.wait, wait)
		return false
	}
	if !a.confirmed && a.wait > 0 {
		a.falseAlarms, a.alarmedAt = a.falseAlarms+1, start
	}
	if start.After(a.hungUpAt) || a.falseAlarms >= maxFalseAlarms {
		a.wait, a.confirmed = 0, false
	}
	return true
}

// noteFailure looks for the sign of a port forwarder with nothing behind it, which HTTP/2 may report as a refusal.
func (t *Trip) noteFailure(err *outcome.Error) {
	switch closed := err.HungUp() || err.Refused || err.Type == outcome.ConnectionTerminated; {
	case !closed || t.Body != nil && t.Body.Broken(): // which makes us hang up
	case t.dialedAt.IsZero():
		t.Client.NoteHangUp(t.Endpoint)
	default:
		t.Client.noteHangUp(t.Endpoint, time.Since(t.dialedAt))
	}
}

// NoteHangUp takes a response from e that was cut short.
func (c *Client) NoteHangUp(e *Endpoint) { c.noteHangUp(e, 0) }

func (c *Client) noteHangUp(e *Endpoint, after time.Duration) {
	if c.HidesFaults && !c.UsesTLS(e) { // a handshake makes the same check
		e.accepts.noteHangUp(after)
	}
}

// peer implements sockets.Peer.
type peer struct {
	*Client
	endpoint *Endpoint
}

func (c *Client) newWatcher(conn net.Conn, e *Endpoint) *sockets.Watcher {
	if !c.HidesFaults || e == nil {
		conn = nil // which has no state to read
	}
	return sockets.NewWatcher(conn, peer{c, e})
}

func (p peer) Connects() bool {
	last := &p.endpoint.lastConnect
	last.Lock()
	defer last.Unlock()
	if time.Since(last.at) > connectsFor {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		last.worked = p.Ping(ctx, p.endpoint, false) == nil
		last.at = time.Now()
	}
	return last.worked
}

func (p peer) Vanished() { p.CloseIdle(p.endpoint) }
