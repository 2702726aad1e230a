package transport

import (
	"context"
	"net/http"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

func (t *Trip) reserveInline() (warm bool) {
	t.permits = t.Endpoint.Pool.Permits(t.Client.options.MaxConnsPerHost)
	if !t.permits.Try() {
		return true // its wait for a permit is no slow connect
	}
	if t.conn = t.Endpoint.Pool.Take(&t.Client.options, t.Careful); t.conn == nil {
		t.permits.Free()
	}
	return t.conn != nil
}

func (t *Trip) doInline(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error) {
	c := t.conn
	t.conn = nil
	if c == nil {
		if t.permits = t.Endpoint.Pool.Permits(t.Client.options.MaxConnsPerHost); !t.permits.Take(ctx) {
			return nil, overtaken()
		}
	}
	defer func() { t.FreeAtEnd(t.permits) }()
	if c == nil && !t.Fresh {
		c = t.Endpoint.Pool.Take(&t.Client.options, t.Careful)
	}
	if c == nil {
		return t.doOnNewConn(ctx, gate)
	}
	res, err := t.exchange(ctx, c, gate)
	if err == nil || ctx.Err() != nil || !err.Stale && err.Class != outcome.Connect {
		return res, err
	}
	c.NoteLost()
	if err.Sent {
		return nil, err
	}
	return t.doOnNewConn(ctx, gate)
}

func (t *Trip) doOnNewConn(ctx context.Context, gate func() bool) (res *http.Response, _ *outcome.Error) {
	if t.permits != nil {
		t.Endpoint.Pool.CloseOne()
	}
	t.dialedAt = time.Now()
	checks := t.Endpoint.accepts.Pending() > 0
	socket, failure := t.Client.connect(ctx, t.Endpoint)
	if failure != nil {
		return nil, failure
	}
	if checks {
		t.checkTime = time.Since(t.dialedAt)
	}
	accepted := t.Endpoint.Pool.AwaitAccept()
	defer func() { accepted(res != nil) }()
	watcher := t.Client.newWatcher(socket, t.Endpoint)
	if !t.Client.UsesTLS(t.Endpoint) {
		return t.exchange(ctx, t.Endpoint.Pool.NewConn(socket, watcher, &t.Client.options), gate)
	}
	traced := &tracedSocket{Conn: socket, watcher: watcher}
	// A handshake's usual time is left out, since it includes any waits for a slot.
	done, start := t.Endpoint.Pool.AwaitHandshake(max(firstRaceDelay, slowFactor*t.Endpoint.connectTime.get())), time.Now()
	secure, err := t.Client.handshake(ctx, traced, t.Endpoint.Host, false)
	done(err == nil)
	if err != nil {
		return nil, outcome.Handshake(err)
	}
	t.Endpoint.handshakeTime.note(time.Since(start))
	if secure.ConnectionState().NegotiatedProtocol != "h2" {
		return t.exchange(ctx, t.Endpoint.Pool.NewConn(secure, watcher, &t.Client.options), gate)
	}
	// This connection goes to Caddy's transport, as does each later trip there.
	t.Endpoint.http2With.Store(t.Client.id)
	traced.closed = make(chan struct{})
	t.handover.Store(secure)
	defer func() {
		if t.handover.Swap(nil) != nil { // the transport had one already
			_ = secure.Close()
		}
	}()
	return t.doTransport(ctx, gate)
}

func (t *Trip) exchange(ctx context.Context, c *http1.Conn, gate func() bool) (*http.Response, *outcome.Error) {
	if ctx.Err() != nil || gate != nil && !gate() {
		c.Release()
		return nil, overtaken()
	}
	return t.Exchange.Do(ctx, c)
}
