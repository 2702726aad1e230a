package transport

import (
	"context"
	"net"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

// One connect answers for all the connections that stall within this time.
const connectsFor = 200 * time.Millisecond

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
		e.accepts.NoteHangUp(after)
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
