// Package proxy is the HTTP side of a request: it prepares what goes upstream,
// has package retries get a response, and gives that to the client.
// What it puts on either wire is what stock reverse_proxy would.
package proxy

import (
	"fmt"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wire"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

const (
	statusClientClosed = 499

	// A client that is still uploading completes a read well within this.
	stalledUpload = 10 * time.Millisecond
)

// Proxy serves one handler's requests.
type Proxy struct {
	// Stock holds the options that are reverse_proxy's own. Its methods are not used.
	Stock       *reverseproxy.Handler
	Client      *wire.Client
	Retries     *retries.Policy
	ErrorStatus map[outcome.Type]int
	Logger      *zap.Logger

	// These are set once the whole config is known, before the first request.
	Pool    *upstreams.Pool
	History *retries.History

	trusted          []netip.Prefix
	requestOps       []*headers.HeaderOps // the transport's, then the operator's
	requestBuffers   int64
	responseBuffers  int64
	needsLength      bool // the transport cannot send a body of unknown length
	buffersByDefault bool // only because of that
	copiesResponse   bool // some handle_response route has a copy_response
	debug            bool
}

// Provision prepares the stock options.
func (p *Proxy) Provision(ctx caddy.Context) error {
	s := p.Stock
	for _, expression := range s.TrustedProxies {
		prefix, err := caddyhttp.CIDRExpressionToPrefix(expression)
		if err != nil {
			return fmt.Errorf("trusted_proxies: %w", err)
		}
		p.trusted = append(p.trusted, prefix)
	}
	if err := p.provisionHeaders(ctx); err != nil {
		return fmt.Errorf("headers: %w", err)
	}
	if s.Rewrite != nil {
		if err := s.Rewrite.Provision(ctx); err != nil {
			return fmt.Errorf("rewrite: %w", err)
		}
	}
	for i := range s.HandleResponse {
		if err := p.provisionResponseHandler(ctx, &s.HandleResponse[i]); err != nil {
			return fmt.Errorf("handle_response %d: %w", i, err)
		}
	}
	p.provisionBuffers()
	p.debug = p.Logger.Core().Enabled(zap.DebugLevel)
	return nil
}

func (p *Proxy) provisionHeaders(ctx caddy.Context) error {
	if t, ok := p.Client.Transport.(reverseproxy.RequestHeaderOpsTransport); ok {
		if ops := t.RequestHeaderOps(); ops != nil {
			if err := ops.Provision(ctx); err != nil {
				return err
			}
			p.requestOps = append(p.requestOps, ops)
		}
	}
	if p.Stock.Headers == nil {
		return nil
	}
	if ops := p.Stock.Headers.Request; ops != nil {
		p.requestOps = append(p.requestOps, ops)
	}
	return p.Stock.Headers.Provision(ctx)
}

func (p *Proxy) provisionBuffers() {
	p.requestBuffers, p.responseBuffers = p.Stock.RequestBuffers, p.Stock.ResponseBuffers
	if p.requestBuffers < 0 || p.responseBuffers < 0 {
		p.Logger.Warn("buffering has no limit, so a large body can use up all memory")
	}
	if t, ok := p.Client.Transport.(reverseproxy.ContentLengthRequiredTransport); ok {
		p.needsLength = t.RequiresContentLength()
	}
	if t, ok := p.Client.Transport.(reverseproxy.BufferedTransport); ok {
		request, response := t.DefaultBufferSizes()
		if p.requestBuffers == 0 {
			p.requestBuffers, p.buffersByDefault = request, p.needsLength
		}
		if p.responseBuffers == 0 {
			p.responseBuffers = response
		}
	}
}

// exchange is one request and its response. It is one allocation, with room
// for a first attempt, and it answers the request's placeholders on demand.
type exchange struct {
	*Proxy
	w    http.ResponseWriter
	in   *http.Request
	repl *caddy.Replacer

	out       http.Request
	values    [4]string // of the headers that every request gets
	body      *retries.Body
	connected bool // a WebSocket by extended CONNECT

	run        retries.Run
	trip       wire.Trip
	focus      *retries.Attempt // what the placeholders describe
	focusEnded bool
	final      *retries.Attempt
	logged     *retries.Attempt

	start       time.Time
	duration    time.Duration // once the handler is done
	proxiedFor  time.Duration // once the response has been copied
	successor   *exchange     // of a later handler of the same request
	interimLock sync.Mutex
}

// ServeHTTP proxies one request.
func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	p.Client.Hold()
	x := &exchange{Proxy: p, w: w, in: r, repl: r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)}
	defer x.close()
	failure := x.prepare()
	x.start = time.Now()
	x.run = retries.Run{
		Policy: p.Retries, History: p.History, Pool: p.Pool, Sender: x,
		Request: &x.out, Body: x.body, Upgrade: wire.UpgradeType(x.out.Header) != "",
	}
	x.providePlaceholders()
	if failure == nil {
		x.final, failure = x.run.Do(r.Context(), x.start)
	}
	x.logAttempts()
	if failure != nil {
		return x.fail(failure, nil)
	}
	return x.respond(next)
}

func (x *exchange) close() {
	x.run.Close()
	x.Client.Release()
	x.duration = time.Since(x.start)
	switch {
	case x.body == nil:
	case x.final == nil: // the error routes may still want the body
		x.body.Release(0)
	case x.body.Release(stalledUpload):
		// A handler must not leave a read behind.
		if control := http.NewResponseController(x.w); control.SetReadDeadline(time.Now()) == nil {
			x.body.Release(time.Second)
		}
	}
}

// handBack leaves the request as the routes that come next expect it.
func (x *exchange) handBack() {
	if body := x.run.HandBack(); body != nil {
		x.in.Body = body
		x.closeIfUploading()
	}
}

// closeIfUploading ends an HTTP/1 connection with a response that comes before the request's end.
// Otherwise Go's server would first discard body bytes that are on their way upstream.
func (x *exchange) closeIfUploading() {
	if x.body != nil && x.in.ProtoMajor == 1 && x.body.State().EndedAt.IsZero() {
		x.w.Header().Set("Connection", "close")
	}
}

// fail hands one of the proxy's own errors to handle_errors.
// upstream is the header of the response that is being refused, if any.
func (x *exchange) fail(failure *outcome.Error, upstream http.Header) error {
	x.handBack()
	if failure.Class == outcome.Canceled {
		x.w.WriteHeader(statusClientClosed)
		return nil
	}
	x.w.Header().Set("Proxy-Status", proxyStatus(x.Stock.ProxyStatusName, failure.Type, upstream))
	status, overridden := x.ErrorStatus[failure.Type]
	if !overridden {
		status = failure.Type.Status()
	}
	return caddyhttp.Error(status, failure) // a status inside the error, such as request_body's 413, stands
}
