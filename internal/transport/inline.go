package transport

import (
	"context"
	"crypto/tls"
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
		return t.doWithDial(ctx, gate, t.Fresh)
	}
	return t.doOnUsedConn(ctx, c, gate)
}

func (t *Trip) doOnUsedConn(ctx context.Context, c *http1.Conn, gate func() bool) (*http.Response, *outcome.Error) {
	res, err := t.exchange(ctx, c, gate)
	if err == nil || ctx.Err() != nil || !err.Stale && err.Class != outcome.Connect {
		return res, err
	}
	c.NoteLost()
	if err.Sent {
		return nil, err
	}
	return t.doWithDial(ctx, gate, true)
}

func (t *Trip) doWithDial(ctx context.Context, gate func() bool, fresh bool) (*http.Response, *outcome.Error) {
	c, e := t.Client, t.Endpoint
	if !t.isInline() { // the upstream chose HTTP/2 while the trip waited for a permit or a handshake
		t.freePermit()
		return t.doTransport(ctx, gate)
	}
	if t.permits != nil {
		e.Pool.CloseOne()
	}
	start, checks := time.Now(), e.accepts.Pending() > 0
	handshook, reuses := func(bool) {}, !fresh && !c.options.DisableKeepAlives
	if c.UsesTLS(e) {
		handshook = e.Pool.AwaitHandshake(e.acceptOverdueAfter(), reuses)
	}
	var d dialed
	var released *http1.Conn
	if reuses {
		d, released = t.dialOrReuse(ctx)
	} else {
		d = c.dialInline(ctx, e)
	}
	handshook(d.conn != nil)
	if d.shares {
		return t.doWithDial(ctx, gate, fresh)
	}
	if checks && d.err == nil {
		t.checkTime = time.Since(start)
	}
	if released != nil {
		return t.doOnUsedConn(ctx, released, gate)
	}
	t.dialedAt = start
	if d.err != nil {
		return nil, d.err
	}
	return t.doOnNewConn(ctx, d, gate)
}

func (t *Trip) doOnNewConn(ctx context.Context, d dialed, gate func() bool) (res *http.Response, _ *outcome.Error) {
	secure, isTLS := d.conn.(*tls.Conn)
	if isTLS {
		t.Endpoint.secureTime.note(time.Since(t.dialedAt))
	}
	if !choseHTTP2(d.conn) {
		accepted := t.Endpoint.Pool.AwaitAccept()
		defer func() { accepted(res != nil) }()
		return t.exchange(ctx, t.Endpoint.Pool.NewConn(d.conn, d.watcher, &t.Client.options), gate)
	}
	// This connection goes to Caddy's transport, as does each later trip there.
	t.Endpoint.http2With.Store(t.Client.id)
	socketUnder(secure).closed = make(chan struct{})
	t.handover.Store(secure)
	defer func() {
		if t.handover.Swap(nil) != nil { // the transport had one already
			_ = secure.Close()
		}
	}()
	return t.doTransport(ctx, func() bool {
		// The transport has the connection now, so no other trip need wait for its own.
		t.Endpoint.handshakes.cancelAll(t.Client)
		t.freePermit()
		return gate == nil || gate()
	})
}

// freePermit is for a trip that leaves the inline client. Caddy's transport keeps its own count.
func (t *Trip) freePermit() {
	t.permits.Free()
	t.permits = nil
}

func (t *Trip) exchange(ctx context.Context, c *http1.Conn, gate func() bool) (*http.Response, *outcome.Error) {
	if ctx.Err() != nil || gate != nil && !gate() {
		c.Decline()
		return nil, overtaken()
	}
	return t.Exchange.Do(ctx, c)
}
