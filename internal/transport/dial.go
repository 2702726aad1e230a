package transport

import (
	"context"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/dial"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// dialPinned makes Caddy's dialer use an endpoint's pinned addresses, if it
// has any, and records how long connecting takes.
func dialPinned(next dialFunc, fallbackDelay time.Duration) dialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		dc, ok := ctx.Value(dialContextKey{}).(*dialContext)
		if !ok {
			return next(ctx, network, address)
		}
		start := time.Now()
		conn, err := dial.First(ctx, dc.endpoint.dialInfos(), fallbackDelay, func(ctx context.Context, info reverseproxy.DialInfo) (net.Conn, error) {
			return next(context.WithValue(ctx, dialInfoKey, info), network, address)
		})
		if err != nil {
			return nil, err
		}
		dc.endpoint.connectTime.note(time.Since(start))
		if !dc.endpoint.accepts.Passes(conn) {
			_ = conn.Close()
			return nil, outcome.ErrClosedAtOnce
		}
		dc.dials.Add(1)
		return conn, nil
	}
}

// connect opens a connection with the transport's dialer and nothing more.
func (c *Client) connect(ctx context.Context, e *Endpoint) (net.Conn, *outcome.Error) {
	dc := newDialContext(ctx, e)
	conn, err := c.dial(dc.traced(), e.Network, e.Address)
	if err != nil {
		return nil, outcome.Dial(dc.cause(err))
	}
	return conn, nil
}

func envProxies(scheme, address string) bool {
	proxy, err := http.ProxyFromEnvironment(&http.Request{URL: &url.URL{Scheme: scheme, Host: address}})
	return proxy != nil || err != nil
}
