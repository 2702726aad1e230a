// Package transport carries one request to one upstream and says exactly what
// happened to it. HTTP/1.1 goes through an inline client that runs on the
// caller's goroutine; the rest goes through Caddy's transports. Every use of
// Caddy's private context keys is here.
package transport

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy/fastcgi"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/dial"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

// With fewer requests than this, there is too little to gain from Yield.
const busyUsers = 8

// Client is a pool's transport.
type Client struct {
	// Transport is the transport module, for its optional interfaces.
	Transport http.RoundTripper
	// Settings is equal for two clients that connect in the same way.
	Settings string
	// Resolver is the transport's own DNS resolver, if it has one.
	Resolver *net.Resolver
	// HidesFaults turns on the checks of connections that stock does not make.
	HidesFaults bool

	http     *reverseproxy.HTTPTransport // nil for other modules
	pinger   *Client                     // nil unless it needs another for pings
	proxyFor func(*http.Request) (*url.URL, error)
	dial     dialFunc
	id       uint64
	options  http1.Options
	inline   bool
	proxied  bool // a forward proxy is configured
	users    atomic.Int64
}

var lastClientID atomic.Uint64

type httpConfig struct {
	Protocol string `json:"protocol"`
	reverseproxy.HTTPTransport
}

// NewClient provisions the transport that stock's "transport" field describes.
// The caller has retained the client, and must Release it.
func NewClient(ctx caddy.Context, stock *reverseproxy.Handler) (*Client, error) {
	if err := checkPrivateKeys(); err != nil {
		return nil, err
	}
	settings, named := string(stock.TransportRaw), struct{ Protocol string }{"http"}
	if settings != "" {
		if err := json.Unmarshal(stock.TransportRaw, &named); err != nil {
			return nil, err
		}
	}
	if named.Protocol == "http" {
		return newTrafficClient(ctx, settings)
	}
	module, err := ctx.LoadModule(stock, "TransportRaw")
	if err != nil {
		return nil, err
	}
	transport, ok := module.(http.RoundTripper)
	if !ok {
		return nil, fmt.Errorf("module %T is not a transport", module)
	}
	c := &Client{Transport: transport, Settings: settings, dial: dialPinned(new(net.Dialer).DialContext, 0)}
	c.Retain()
	return c, nil
}

func newTrafficClient(ctx caddy.Context, settings string) (*Client, error) {
	c, err := newHTTPClient(ctx, settings, func(*reverseproxy.HTTPTransport) {})
	if err == nil && c.http.MaxConnsPerHost > 0 {
		c.pinger, err = c.ForProbes(ctx, "", false, 0)
	}
	return c, err
}

// newHTTPClient provisions the transport itself, rather than as a module, because
// Caddy would clean a module up while the old config's requests still use it.
func newHTTPClient(ctx caddy.Context, settings string, adjust func(*reverseproxy.HTTPTransport)) (*Client, error) {
	var config httpConfig
	if settings != "" {
		if err := caddy.StrictUnmarshalJSON([]byte(settings), &config); err != nil {
			return nil, err
		}
	}
	t := &config.HTTPTransport
	adjust(t)
	t.KeepAlive = cmp.Or(t.KeepAlive, new(reverseproxy.KeepAlive))

	c := &Client{Transport: t, Settings: settings, http: t, proxied: t.NetworkProxyRaw != nil || t.ForwardProxyURL != ""}
	c.options = http1.Options{Key: settings, KeepSurplus: t.KeepAlive.MaxIdleConnsPerHost == 0, Yield: c.Yield}
	var err error
	c.Resolver, err = dial.NewResolver(t.Resolver, t.DialTimeout, t.FallbackDelay)
	if err != nil {
		return nil, err
	}
	if err := t.Provision(ctx); err != nil {
		return nil, err
	}
	c.inline = sockets.CanPeek && !c.proxied && inlinesTLS(t) && !c.speaks("h2c") && !c.speaks("3") && t.ProxyProtocol == "" && t.ExpectContinueTimeout == 0
	if t.KeepAlive.MaxIdleConns > 0 {
		c.options.IdleLimit = &http1.IdleLimit{Max: t.KeepAlive.MaxIdleConns}
	}
	// A TLS connection does not outlive its config, which may have read other certificates from the same files.
	c.id, c.options.Transport = lastClientID.Add(1), t.Transport
	if t.TLS != nil {
		c.options.Key = fmt.Sprint(c.id)
	}
	c.wrapDialers()
	c.proxyFor = t.Transport.Proxy
	t.Transport.Proxy = c.vetoResend
	// A transport adds "h2" to its TLS settings at its first use, and the inline client shares them.
	t.Transport.CloseIdleConnections()
	httpClients.Store(c, true)
	c.Retain()
	return c, nil
}

func (c *Client) wrapDialers() {
	t, delay := c.http.Transport, time.Duration(c.http.FallbackDelay)
	c.dial = dialPinned(t.DialContext, delay)
	t.DialContext = c.dialTraced
	if t.DialTLSContext != nil { // Caddy's own, which does not call DialContext
		t.DialTLSContext = dialPinned(t.DialTLSContext, delay)
	} else if c.inline && c.http.TLS != nil {
		t.DialTLSContext = c.dialTLS
	}
}

// ForProbes returns a client like c that speaks scheme ("" for c's own), and
// HTTP/2 if needH2. The caller has retained it, and must Release it.
func (c *Client) ForProbes(ctx caddy.Context, scheme string, needH2 bool, timeout time.Duration) (*Client, error) {
	if t, ok := c.Transport.(*fastcgi.Transport); ok && scheme == "" {
		bounded := *t // only a timeout of its own ends a probe that hangs
		bounded.ReadTimeout = caddy.Duration(timeout)
		c = &Client{Transport: &bounded, dial: c.dial}
	}
	if scheme == "" && (c.http == nil || !needH2 && c.http.MaxConnsPerHost == 0) {
		c.Retain()
		return c, nil
	}
	var settings string
	if c.http != nil {
		settings = c.Settings
	}
	return newHTTPClient(ctx, settings, func(t *reverseproxy.HTTPTransport) {
		// A probe must not queue behind traffic, and net/http panics if Ping meets this limit.
		t.MaxConnsPerHost = 0
		t.KeepAlive = &reverseproxy.KeepAlive{Enabled: new(false)} // or it would take a slot from the traffic
		switch scheme {
		case "http":
			t.TLS = nil
			t.Versions = slices.DeleteFunc(t.Versions, func(v string) bool { return v == "3" })
		case "https":
			t.TLS = cmp.Or(t.TLS, new(reverseproxy.TLSConfig))
			t.TLS.ExceptPorts = nil
			t.Versions = slices.DeleteFunc(t.Versions, func(v string) bool { return v == "h2c" })
		}
		if needH2 && !slices.Contains(t.Versions, "3") {
			t.Versions = []string{"h2c", "2"}
		}
	})
}

// Retain keeps the transport open until the matching Release.
func (c *Client) Retain() { c.users.Add(1) }

// Release closes the transport's own connections once nobody has retained it.
func (c *Client) Release() {
	if c.users.Add(-1) == 0 && c.http != nil {
		httpClients.Delete(c)
		_ = c.http.Cleanup() // never fails
		if c.pinger != nil {
			c.pinger.Release()
		}
	}
}

// Yield lets other requests catch up, if there are many. Called before a socket
// write, it brings their writes together, so that the peer is woken once for all of them.
func (c *Client) Yield() {
	if c.busy() {
		runtime.Gosched()
	}
}

func (c *Client) busy() bool { return c.users.Load() > busyUsers }

// CanRace reports whether the transport can connect without sending.
func (c *Client) CanRace() bool { return c.http != nil && !c.speaks("3") }

// CanPing reports whether Ping connects as any request would, with nothing between us and the upstream.
func (c *Client) CanPing() bool {
	return c.IsFastCGI() || c.http != nil && !c.proxied && (c.http.TLS == nil || !strings.Contains(c.http.TLS.ServerName, "{"))
}

// IsFastCGI reports whether the transport is FastCGI, which cannot take a request back.
func (c *Client) IsFastCGI() bool {
	_, ok := c.Transport.(*fastcgi.Transport)
	return ok
}

// UsesProxy reports whether requests to e go through a forward proxy.
func (c *Client) UsesProxy(e *Endpoint) bool {
	if c.proxied || c.http == nil {
		return c.proxied
	}
	if c.UsesTLS(e) {
		return e.envProxiesHTTPS
	}
	return e.envProxiesHTTP
}

// inlines reports whether plain requests to e go through the inline client.
func (c *Client) inlines(e *Endpoint) bool {
	return c.inline && !c.UsesProxy(e) && (!c.UsesTLS(e) || e.http2With.Load() != c.id)
}

func (c *Client) speaks(version string) bool {
	return c.http != nil && slices.Contains(c.http.Versions, version)
}

// UsesTLS reports whether requests to e have a TLS handshake.
func (c *Client) UsesTLS(e *Endpoint) bool {
	return c.http != nil && c.http.TLS != nil && !slices.Contains(c.http.TLS.ExceptPorts, e.Port)
}

// CloseIdle closes the client's idle connections to e. Caddy's transport can only close those to every upstream.
func (c *Client) CloseIdle(e *Endpoint) {
	e.Pool.CloseIdle()
	if c.http != nil && !c.inlines(e) {
		c.http.Transport.CloseIdleConnections()
	}
}

// httpClients is the set of *Client that have one of Caddy's HTTP transports open.
var httpClients sync.Map

// closeAllIdle frees what it can of the process's descriptors and ports.
func closeAllIdle() {
	http1.CloseAllIdle()
	for c := range httpClients.Range {
		c.(*Client).http.Transport.CloseIdleConnections()
	}
}
