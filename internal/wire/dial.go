package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// dialPinned makes Caddy's dialer use an endpoint's pinned addresses, if it
// has any, and records how long connecting takes.
func dialPinned(dial dialFunc) dialFunc {
	return func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		w, ok := ctx.Value(watchKey{}).(*watch)
		if !ok {
			return dial(ctx, network, address)
		}
		start := time.Now()
		for _, info := range w.endpoint.dialInfos() {
			if conn, err = dial(context.WithValue(ctx, dialInfoKey, info), network, address); err == nil {
				w.endpoint.noteConnect(time.Since(start))
				break
			}
		}
		return conn, err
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

// Ping opens a connection to e and closes it. With handshake, it completes TLS first.
func (c *Client) Ping(ctx context.Context, e *Endpoint, handshake bool) *outcome.Error {
	switch {
	case c.speaks("3"):
		return c.pingQUIC(ctx, e)
	case handshake || c.UsesProxy(e):
		scheme := "http"
		if c.usesTLS(e) {
			scheme = "https"
		}
		w := newWatch(ctx, e)
		conn, err := c.http.Transport.NewClientConn(w.traced(), scheme, e.hostPort())
		if err != nil {
			return w.connectError(err, c.usesTLS(e))
		}
		_ = conn.Close()
	default:
		conn, err := c.connect(ctx, e)
		if err != nil {
			return err
		}
		_ = conn.Close()
	}
	return nil
}

func (c *Client) pingQUIC(ctx context.Context, e *Endpoint) *outcome.Error {
	config := new(tls.Config)
	if base := c.http.Transport.TLSClientConfig; base != nil {
		config = base.Clone()
	}
	config.NextProtos = []string{http3.NextProtoH3}
	config.ServerName = newWatch(ctx, e).replacer().ReplaceAll(config.ServerName, "")
	conn, err := quic.DialAddr(ctx, e.Address, config, nil)
	if err != nil {
		return outcome.Dial(err)
	}
	_ = conn.CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeNoError), "")
	return nil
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
