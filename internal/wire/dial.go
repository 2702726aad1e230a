package wire

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const defaultFallbackDelay = 300 * time.Millisecond // as in net.Dialer

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// dialPinned makes Caddy's dialer use an endpoint's pinned addresses, if it
// has any, and records how long connecting takes.
func dialPinned(dial dialFunc, fallbackDelay time.Duration) dialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		w, ok := ctx.Value(watchKey{}).(*watch)
		if !ok {
			return dial(ctx, network, address)
		}
		start := time.Now()
		conn, err := dialFirst(ctx, w.endpoint.dialInfos(), fallbackDelay, func(ctx context.Context, info reverseproxy.DialInfo) (net.Conn, error) {
			return dial(context.WithValue(ctx, dialInfoKey, info), network, address)
		})
		if err == nil {
			w.dials.Add(1)
			w.endpoint.noteConnect(time.Since(start))
		}
		return conn, err
	}
}

// dialFirst returns the first connection to any of the addresses. It starts each dial when the one
// before has failed or has taken fallbackDelay, which has the meaning that it has in net.Dialer.
func dialFirst(ctx context.Context, infos []reverseproxy.DialInfo, fallbackDelay time.Duration,
	dial func(context.Context, reverseproxy.DialInfo) (net.Conn, error),
) (net.Conn, error) {
	if len(infos) == 1 {
		return dial(ctx, infos[0])
	}
	type result struct {
		conn net.Conn
		err  error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results, returned := make(chan result), make(chan struct{})
	defer close(returned)
	for started, failed := 0, 0; ; {
		var fallback <-chan time.Time
		if started < len(infos) {
			go func(info reverseproxy.DialInfo) {
				conn, err := dial(ctx, info)
				select {
				case results <- result{conn, err}:
				case <-returned:
					if err == nil {
						_ = conn.Close()
					}
				}
			}(infos[started])
			if started++; fallbackDelay >= 0 {
				fallback = time.After(cmp.Or(fallbackDelay, defaultFallbackDelay))
			}
		}
		select {
		case <-fallback:
		case r := <-results:
			if failed++; r.err == nil || failed == len(infos) {
				return r.conn, r.err
			}
		}
	}
}

// connect opens a connection with the transport's dialer and nothing more.
func (c *Client) connect(ctx context.Context, e *Endpoint) (net.Conn, *outcome.Error) {
	w := newWatch(ctx, e)
	conn, err := c.dial(w.traced(), e.Network, e.Address)
	if err != nil {
		return nil, outcome.Dial(w.cause(err))
	}
	return conn, nil
}

func envProxies(scheme, address string) bool {
	proxy, err := http.ProxyFromEnvironment(&http.Request{URL: &url.URL{Scheme: scheme, Host: address}})
	return proxy != nil || err != nil
}

// NewResolver returns a resolver that takes the configured servers in turn,
// so that a repeated query reaches another one. It is nil if config is.
func NewResolver(config *reverseproxy.UpstreamResolver, timeout, fallbackDelay caddy.Duration) (*net.Resolver, error) {
	if config == nil {
		return nil, nil
	}
	var servers []caddy.NetworkAddress
	for _, address := range config.Addresses {
		server, err := caddy.ParseNetworkAddressWithDefaults(address, "udp", 53)
		if err != nil {
			return nil, err
		}
		servers = append(servers, server)
	}
	if len(servers) == 0 {
		return nil, errors.New("resolvers: expected at least one address")
	}
	dialer := &net.Dialer{Timeout: time.Duration(timeout), FallbackDelay: time.Duration(fallbackDelay)}
	var turn atomic.Uint64
	return &net.Resolver{
		PreferGo: true,
		Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			server := servers[turn.Add(1)%uint64(len(servers))]
			// Go asks for TCP when an answer is too large for UDP.
			if network != "tcp" || server.IsUnixNetwork() {
				network = server.Network
			}
			return dialer.DialContext(ctx, network, server.JoinHostPort(0))
		},
	}, nil
}
