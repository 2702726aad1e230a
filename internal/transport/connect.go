package transport

import (
	"context"
	"crypto/tls"
	"net"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

const (
	// A TLS dial goes on for this long after its trip has taken another connection.
	spareDialTimeout = 10 * time.Second
	// A TLS 1.3 server sends its session tickets within this, and two round trips, of the handshake.
	ticketWait = 10 * time.Millisecond
)

// dialed is a new connection for the inline client, or why there is none.
type dialed struct {
	conn    net.Conn // a *tls.Conn over a *tracedSocket, if it is secure
	watcher *sockets.Watcher
	err     *outcome.Error
}

func (d dialed) speaksHTTP2() bool {
	secure, ok := d.conn.(*tls.Conn)
	return ok && secure.ConnectionState().NegotiatedProtocol == "h2"
}

// dialInline connects, and completes any handshake.
func (c *Client) dialInline(ctx context.Context, e *Endpoint) dialed {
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
	return dialed{conn: secure, watcher: watcher}
}

// dialOrReuse gives a new connection or, once that is overdue, one that another trip releases first.
// An upstream whose backlog or slots are full goes on serving the connections that it has.
func (t *Trip) dialOrReuse(ctx context.Context) (dialed, *http1.Conn) {
	c, e := t.Client, t.Endpoint
	delay := max(minRaceDelay, slowFactor*e.connectTime.get())
	if released := t.awaitSpare(ctx, delay); released != nil {
		return dialed{}, released
	}
	// The dial may outlive the request, and so has nothing of its context.
	dialing, cancel := context.WithCancel(context.Background())
	waiting, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	result := make(chan dialed, 1)
	go func() {
		result <- c.dialInline(dialing, e)
		stopWaiting()
	}()
	var released *http1.Conn
	select {
	case <-waiting.Done():
	case <-time.After(delay):
		released = e.Pool.Await(waiting, &c.options, t.Careful)
	}
	if released == nil {
		cancel()
		return <-result, nil
	}
	// A plain connection is cheap to make again, and an unused one may block a thread of the upstream's.
	if !c.UsesTLS(e) {
		cancel()
	}
	e.spareDials.Add(1)
	go c.finishSpare(e, result, cancel)
	return dialed{}, released
}

// awaitSpare waits for a released connection if there is a spare dial for this trip, since another would only queue behind that.
func (t *Trip) awaitSpare(ctx context.Context, delay time.Duration) *http1.Conn {
	e := t.Endpoint
	defer e.awaitingSpare.Add(-1)
	if e.awaitingSpare.Add(1) > e.spareDials.Load() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, delay)
	defer cancel()
	return e.Pool.Await(ctx, &t.Client.options, t.Careful)
}

// finishSpare pools a TLS connection that its trip no longer needs. Otherwise slow handshakes would never add to the pool.
func (c *Client) finishSpare(e *Endpoint, result <-chan dialed, cancel context.CancelFunc) {
	defer e.spareDials.Add(-1)
	defer cancel()
	defer time.AfterFunc(spareDialTimeout, cancel).Stop()
	d := <-result
	if d.err != nil {
		return
	}
	// Tickets left unread would look like the upstream's goodbye.
	if secure, ok := d.conn.(*tls.Conn); ok && !d.speaksHTTP2() && http1.NoDataWithin(secure, ticketWait+2*e.connectTime.get()) {
		e.Pool.NewConn(secure, d.watcher, &c.options).Release()
	} else {
		_ = d.conn.Close()
	}
}
