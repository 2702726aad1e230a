package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http/httptrace"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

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

type watchKey struct{}

// watch is the context that one attempt gives to Caddy's dialer and transports.
// A dial can outlive its attempt, so it has its own address, vars and replacer.
// It also collects the cause of a failed dial, which Caddy's error hides.
type watch struct {
	context.Context
	endpoint *Endpoint
	vars     map[string]any
	trace    httptrace.ClientTrace
	flight   *flight // nil if there is only a connection to make

	dials           atomic.Int32 // that succeeded
	handshakeFailed atomic.Bool

	mu        sync.Mutex
	dialErr   error
	connected bool
}

func newWatch(ctx context.Context, e *Endpoint) *watch {
	shared, _ := ctx.Value(caddyhttp.VarsCtxKey).(map[string]any)
	w := &watch{Context: ctx, endpoint: e, vars: make(map[string]any, len(shared)+2)}
	maps.Copy(w.vars, shared)
	w.vars[proxyProtocolVar] = reverseproxy.ProxyProtocolInfo{AddrPort: clientAddress(ctx)}
	w.trace.DNSDone = func(info httptrace.DNSDoneInfo) { w.noteDial(info.Err, false) }
	w.trace.ConnectDone = func(_, address string, err error) { w.noteDial(explainNoAddress(err, address), err == nil) }
	w.trace.TLSHandshakeDone = func(_ tls.ConnectionState, err error) { w.handshakeFailed.Store(err != nil) }
	return w
}

// explainNoAddress tells a lack of ports from a lack of any address to send from, as
// on a machine without IPv6. Both are EADDRNOTAVAIL, but only the second stops UDP too.
func explainNoAddress(err error, address string) error {
	if call, ok := errors.AsType[*os.SyscallError](err); !ok || call.Syscall != "connect" || !errors.Is(err, syscall.EADDRNOTAVAIL) {
		return err
	}
	conn, udpErr := net.Dial("udp", address) // which sends nothing
	if udpErr != nil {
		return err
	}
	_ = conn.Close()
	return outcome.ErrNoPorts
}

func clientAddress(ctx context.Context) netip.AddrPort {
	client, _ := caddyhttp.GetVar(ctx, caddyhttp.ClientIPVarKey).(string)
	if addr, err := netip.ParseAddr(client); err == nil {
		return netip.AddrPortFrom(addr, 0)
	}
	addrPort, _ := netip.ParseAddrPort(client)
	return addrPort
}

func (w *watch) traced() context.Context { return httptrace.WithClientTrace(w, &w.trace) }

// Value implements context.Context.
func (w *watch) Value(key any) any {
	switch key {
	case watchKey{}:
		return w
	case dialInfoKey:
		return w.endpoint.DialInfo
	case caddyhttp.VarsCtxKey:
		return w.vars
	case caddy.ReplacerCtxKey:
		return w.replacer()
	}
	return w.Context.Value(key)
}

func (w *watch) replacer() *caddy.Replacer {
	repl := caddy.NewEmptyReplacer()
	repl.Map(func(key string) (any, bool) { return w.endpoint.Placeholder(key) })
	if shared, ok := w.Context.Value(caddy.ReplacerCtxKey).(*caddy.Replacer); ok {
		repl.Map(shared.Get)
	}
	return repl
}

func (w *watch) noteDial(err error, connected bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.connected = w.connected || connected
	if err != nil {
		w.dialErr = err
	}
}

// cause returns what lies behind a dial error.
func (w *watch) cause(err error) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.dialErr == nil || w.connected {
		return err
	}
	if errno, ok := errors.AsType[syscall.Errno](w.dialErr); ok {
		return errno // without the address, which every report has anyway
	}
	return w.dialErr
}

func (w *watch) isConnected() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.connected
}

// connectError classifies a failure to get a connection that a request could use.
func (w *watch) connectError(err error, c *Client) *outcome.Error {
	switch {
	case c.speaks("3"):
		return quicError(err)
	case isDialError(err) || !w.isConnected():
	case w.handshakeFailed.Load():
		return outcome.Handshake(err)
	case c.UsesProxy(w.endpoint):
		err = fmt.Errorf("the forward proxy: %w", err)
	case c.usesTLS(w.endpoint): // a TLS dialer's handshake is not traced
		return outcome.Handshake(err)
	}
	return outcome.Dial(w.cause(err))
}

func isDialError(err error) bool {
	_, ok := errors.AsType[reverseproxy.DialError](err)
	return ok
}
