package transport

import (
	"context"
	"crypto/tls"
	"sync/atomic"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
)

const (
	// A TLS dial goes on for this long after its trip has taken another connection.
	spareDialTimeout = 10 * time.Second
	// A TLS 1.3 server sends its session tickets within this, and two round trips, of the handshake.
	ticketWait = 10 * time.Millisecond
)

// spares is the dials that are under way for trips that have taken another connection.
type spares struct {
	cancels
	count    atomic.Int32
	awaiting atomic.Int32 // trips
	wasted   atomic.Bool  // one has been closed unused
}

// awaitSpare waits for a released connection if there is a spare dial for this trip, since another would only queue behind that.
func (t *Trip) awaitSpare(ctx context.Context, delay time.Duration) *http1.Conn {
	e := t.Endpoint
	defer e.spares.awaiting.Add(-1)
	if e.spares.awaiting.Add(1) > e.spares.count.Load() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, delay)
	defer cancel()
	return e.Pool.Await(ctx, &t.Client.options, t.Careful, nil)
}

// finishSpare pools a TLS connection that its trip no longer needs, since the upstream has had the cost of it.
func (c *Client) finishSpare(e *Endpoint, result <-chan dialed, cancel context.CancelFunc, permits http1.Permits) {
	wasted := e.spares.wasted.Load()
	remove := e.spares.add(c, cancel)
	timeout := time.AfterFunc(spareDialTimeout, cancel)
	spare := c.poolSpare(e, <-result)
	timeout.Stop()
	cancel()
	remove()
	e.spares.count.Add(-1)
	permits.Free()
	if spare == nil || wasted && !e.secureInTime.Load() { // it was not only starting up, and bursts have no other way to add to the pool
		return
	}
	if spare.CloseIfUnwanted() { // the load has passed, and each of the rest may block a thread in its turn
		e.spares.wasted.Store(true)
		e.spares.cancelAll(c)
	}
}

// poolSpare returns nil if the dial has given nothing that can be pooled.
func (c *Client) poolSpare(e *Endpoint, d dialed) *http1.Conn {
	if d.err != nil {
		return nil
	}
	// Tickets left unread would look like the upstream's goodbye.
	if secure, ok := d.conn.(*tls.Conn); ok && !choseHTTP2(secure) && http1.NoDataWithin(secure, ticketWait+2*e.connectTime.get()) {
		spare := e.Pool.NewConn(secure, d.watcher, &c.options)
		spare.Release()
		return spare
	}
	_ = d.conn.Close()
	return nil
}
