package transport

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

// dialed is a new connection for the inline client, or why there is none.
type dialed struct {
	conn    net.Conn // a *tls.Conn over a *tracedSocket, if it is secure
	watcher *sockets.Watcher
	err     *outcome.Error
	shares  bool // the dial was ended, since there is an HTTP/2 connection to share
}

// dialInline connects, and completes any handshake.
func (c *Client) dialInline(ctx context.Context, e *Endpoint) dialed {
	start := time.Now()
	socket, failure := c.connect(ctx, e)
	if failure != nil {
		return dialed{err: failure}
	}
	watcher := c.newWatcher(socket, e)
	if !c.UsesTLS(e) {
		return dialed{conn: socket, watcher: watcher}
	}
	secure, err := c.handshake(ctx, &tracedSocket{Conn: socket, watcher: watcher}, e.Host, false)
	if err != nil {
		return dialed{err: outcome.Handshake(err)}
	}
	if time.Since(start) < e.overdueAfter() {
		e.secureInTime.Store(true)
	}
	return dialed{conn: secure, watcher: watcher}
}

// dialOrReuse gives a new connection or, once that is overdue, one that another trip releases first.
// An upstream whose backlog or slots are full goes on serving the connections that it has.
func (t *Trip) dialOrReuse(ctx context.Context) (dialed, *http1.Conn) {
	c, e := t.Client, t.Endpoint
	delay := e.overdueAfter()
	if released := t.awaitSpare(ctx, delay); released != nil {
		return dialed{}, released
	}
	// The dial may outlive the request, and so has nothing of its context.
	dialing, cancel := context.WithCancel(context.Background())
	waiting, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	var shares atomic.Bool
	if c.UsesTLS(e) {
		defer e.handshakes.add(c, func() {
			shares.Store(true)
			stopWaiting()
		})()
	}
	result := make(chan dialed, 1)
	go func() {
		result <- c.dialInline(dialing, e)
		stopWaiting()
	}()
	var released *http1.Conn
	select {
	case <-waiting.Done():
	case <-time.After(delay):
		released = e.Pool.Await(waiting, &c.options, t.Careful, t.permits) // the dial keeps the first permit
	}
	if released == nil {
		cancel()
		d := <-result
		d.shares = d.err != nil && shares.Load()
		return d, nil
	}
	// A plain connection is cheap to make again, and an unused one may block a thread of the upstream's.
	if !c.UsesTLS(e) {
		cancel()
	}
	e.spares.count.Add(1)
	go c.finishSpare(e, result, cancel, t.permits)
	return dialed{}, released
}
