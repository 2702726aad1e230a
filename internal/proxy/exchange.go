package proxy

import (
	"math/rand/v2"
	"net/http"
	"runtime"
	"strconv"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.opentelemetry.io/otel/trace"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/placeholders"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/replay"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
)

const (
	statusClientClosed = 499

	// A client that is still uploading completes a read well within this.
	stalledUpload = 10 * time.Millisecond

	// In seconds. Each refusal draws its own, so that clients do not all return at once.
	maxRetryAfter = 5

	maxRecycledFields = 64 // a map never shrinks
)

// exchange is one request and its response, with room for a first attempt.
// Garbage is most of what a request costs, so the plainest ones are recycled.
type exchange struct {
	*Proxy
	w            http.ResponseWriter
	in           *http.Request
	repl         *caddy.Replacer
	placeholders *placeholders.Values

	out       http.Request
	values    [4]string // of the headers that every request gets
	body      *replay.Body
	smallBody []byte          // room for it
	uploaded  <-chan struct{} // nil unless the upload can outlast the response
	connected bool            // a WebSocket by extended CONNECT

	run   retries.Run
	trip  *transport.Trip // for the first attempt
	final *retries.Attempt

	ending      ending
	tracing     tracing
	source      source
	output      output
	cut         error     // the final response broke, and the client has had none of it
	resumed     *download // what attempts now ask for, or nil
	hasAffinity bool
	inRoutes    bool // handle_response has the response

	routed      bool // other routes have had it, or its body
	interimLock sync.Mutex
}

var exchanges = sync.Pool{New: func() any {
	return &exchange{out: http.Request{Header: make(http.Header)}, trip: new(transport.Trip)}
}}

// ServeHTTP proxies one request.
func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if r.ProtoMajor > 1 {
		growStack()
	}
	for f := range p.forwardings {
		f.Client.Retain()
	}
	x := exchanges.Get().(*exchange)
	x.Proxy, x.w, x.in, x.repl = p, w, r, r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	x.placeholders = placeholders.New(&x.run, x.repl)
	defer x.close()
	start := time.Now()
	x.ending.start, x.tracing.parent = start, trace.SpanFromContext(r.Context())
	failure := x.prepare()
	run := &x.run
	run.Policy, run.History, run.Pool, run.Sender = p.Retries, p.History, p.Pool, x
	run.Request, run.Body, run.Seed = &x.out, x.body, rand.Uint64()
	if x.body != nil { // it may have been buffered
		start = time.Now()
	}
	if earlier := x.placeholders.Start(r, start); earlier != nil && earlier.SetProxyStatus { // we are its fallback
		delete(w.Header(), "Proxy-Status")
	}
	if failure == nil {
		x.final, failure = run.Do(r.Context(), start)
	}
	x.placeholders.DescribeResult(x.final)
	x.logAttempts()
	for failure == nil {
		if err := x.respond(next); x.cut == nil {
			return err
		}
		cut := x.cut
		x.cut = nil
		failure = x.goOn(run.Redo, cut)
	}
	return x.fail(failure, nil)
}

// growStack makes room for a request's calls. A multiplexed request has a new goroutine,
// and moving its stack costs half as much here as in the deepest of them.
//
//go:noinline
func growStack() {
	var frame [4 << 10]byte
	runtime.KeepAlive(&frame)
}

func (x *exchange) close() {
	x.count()
	x.endSpans(x.final)
	x.run.Close()
	p := x.Proxy
	x.placeholders.End()
	switch {
	case x.body == nil:
	case x.final == nil && x.in.Context().Err() == nil: // the error routes may still want the body
		x.body.Release(stalledUpload)
	case x.body.Release(stalledUpload):
		// A handler must not leave a read behind.
		if control := http.NewResponseController(x.w); control.SetReadDeadline(time.Now()) == nil {
			x.body.Release(time.Second)
		}
	}
	x.recycle()
	p.Client.Yield() // the server writes the response next
	for f := range p.forwardings {
		f.Client.Release()
	}
}

// recycle gives x back, unless some other goroutine or module may still have a part of it.
func (x *exchange) recycle() {
	if x.final == nil || x.run.Eventful() || x.routed || x.body.State().Reading || x.Pool.HasPlugins() || len(x.out.Header) > maxRecycledFields {
		return
	}
	rawHeader, ok := x.trip.Recycle()
	if !ok {
		return
	}
	x.placeholders.Detach(rawHeader)
	header, trip, smallBody := x.out.Header, x.trip, x.smallBody
	clear(header)
	*x = exchange{}
	x.out.Header, x.trip, x.smallBody = header, trip, smallBody
	exchanges.Put(x)
}

// handBack leaves the request as the routes that come next expect it.
func (x *exchange) handBack() {
	if body := x.run.HandBack(); body != nil {
		x.in.Body, x.routed = body, true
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
	x.ending.failure, x.ending.status = failure, failure.Status(x.ErrorStatus)
	if failure.Class == outcome.Canceled {
		x.ending.status = statusClientClosed
		x.w.WriteHeader(statusClientClosed)
		return nil
	}
	if failure.Type == outcome.ConnectionLimit {
		x.History.Count(func(c *history.Counts) { c.Refused++ })
		if !x.HasFallback() {
			x.w.Header().Set("Retry-After", strconv.Itoa(1+rand.IntN(maxRetryAfter)))
		}
	}
	// A fallback's response is no error of ours, and reverse_proxy would not remove the header.
	if !x.errorRoutesHave("reverse_proxy") {
		x.w.Header().Set("Proxy-Status", proxyStatus(x.Stock.ProxyStatusName, failure.Type, upstream))
		x.placeholders.SetProxyStatus = true
	}
	err := caddyhttp.Error(x.ending.status, failure)
	x.ending.status = err.StatusCode // one inside the error, such as request_body's 413, stands
	return err
}
