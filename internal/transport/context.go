package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net/http/httptrace"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/dial"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// Caddy's transports read these, and Caddy exports no way to set them.
const (
	dialInfoKey      = caddy.CtxKey("reverse_proxy.dial_info")
	proxyProtocolVar = "reverse_proxy.proxy_protocol_info"
	http1OnlyVar     = "reverse_proxy.tls_h1_only"
)

var checkPrivateKeys = sync.OnceValue(func() error {
	if _, ok := reverseproxy.GetDialInfo(context.WithValue(context.Background(), dialInfoKey, reverseproxy.DialInfo{})); !ok {
		return errors.New("this version of Caddy passes dial addresses in a way that resilient_proxy does not know")
	}
	return nil
})

type dialContextKey struct{}

// dialContext is the context that one attempt gives to Caddy's dialer and transports.
// A dial can outlive its attempt, so it has its own address, vars and replacer.
// It also collects the cause of a failed dial, which Caddy's error hides.
type dialContext struct {
	context.Context
	endpoint  *Endpoint
	vars      map[string]any
	trace     httptrace.ClientTrace
	roundTrip *tracedRoundTrip // nil if there is only a connection to make

	dials           atomic.Int32 // that succeeded
	handshakeFailed atomic.Bool

	mu        sync.Mutex
	dialErr   error
	connected bool
}

func newDialContext(ctx context.Context, e *Endpoint) *dialContext {
	shared, _ := ctx.Value(caddyhttp.VarsCtxKey).(map[string]any)
	dc := &dialContext{Context: ctx, endpoint: e, vars: make(map[string]any, len(shared)+2)}
	maps.Copy(dc.vars, shared)
	dc.vars[proxyProtocolVar] = reverseproxy.ProxyProtocolInfo{AddrPort: clientAddress(ctx)}
	dc.trace.DNSDone = func(info httptrace.DNSDoneInfo) { dc.noteDial(info.Err, false) }
	dc.trace.ConnectDone = func(_, address string, err error) { dc.noteDial(dial.ExplainNoAddress(err, address), err == nil) }
	dc.trace.TLSHandshakeDone = func(_ tls.ConnectionState, err error) { dc.handshakeFailed.Store(err != nil) }
	return dc
}

func clientAddress(ctx context.Context) netip.AddrPort {
	client, _ := caddyhttp.GetVar(ctx, caddyhttp.ClientIPVarKey).(string)
	if addr, err := netip.ParseAddr(client); err == nil {
		return netip.AddrPortFrom(addr, 0)
	}
	addrPort, _ := netip.ParseAddrPort(client)
	return addrPort
}

func (dc *dialContext) traced() context.Context { return httptrace.WithClientTrace(dc, &dc.trace) }

// Value implements context.Context.
func (dc *dialContext) Value(key any) any {
	switch key {
	case dialContextKey{}:
		return dc
	case dialInfoKey:
		return dc.endpoint.DialInfo
	case caddyhttp.VarsCtxKey:
		return dc.vars
	case caddy.ReplacerCtxKey:
		return dc.replacer()
	}
	return dc.Context.Value(key)
}

func (dc *dialContext) replacer() *caddy.Replacer {
	repl := caddy.NewEmptyReplacer()
	repl.Map(func(key string) (any, bool) { return dc.endpoint.Placeholder(key) })
	if shared, ok := dc.Context.Value(caddy.ReplacerCtxKey).(*caddy.Replacer); ok {
		repl.Map(shared.Get)
	}
	return repl
}

func (dc *dialContext) noteDial(err error, connected bool) {
	dc.mu.Lock()
	defer dc.mu.Unlock()
	dc.connected = dc.connected || connected
	if err != nil {
		dc.dialErr = err
	}
}

// cause returns what lies behind a dial error.
func (dc *dialContext) cause(err error) error {
	dc.mu.Lock()
	defer dc.mu.Unlock()
	if dc.dialErr == nil || dc.connected {
		return err
	}
	if errno, ok := errors.AsType[syscall.Errno](dc.dialErr); ok {
		return errno // without the address, which every report has anyway
	}
	return dc.dialErr
}

func (dc *dialContext) isConnected() bool {
	dc.mu.Lock()
	defer dc.mu.Unlock()
	return dc.connected
}

// connectError classifies a failure to get a connection that a request could use.
func (dc *dialContext) connectError(err error, c *Client) *outcome.Error {
	switch {
	case c.speaks("3"):
		return quicError(err)
	case isDialError(err) || !dc.isConnected():
	case dc.handshakeFailed.Load():
		return outcome.Handshake(err)
	case c.UsesProxy(dc.endpoint):
		err = fmt.Errorf("the forward proxy: %w", err)
	case c.UsesTLS(dc.endpoint): // a TLS dialer's handshake is not traced
		return outcome.Handshake(err)
	}
	return outcome.Dial(dc.cause(err))
}

func isDialError(err error) bool {
	_, ok := errors.AsType[reverseproxy.DialError](err)
	return ok
}

// StockHasRun reports whether reverse_proxy has handled the request, as it has behind forward_auth.
func StockHasRun(ctx context.Context) bool { return caddyhttp.GetVar(ctx, proxyProtocolVar) != nil }
