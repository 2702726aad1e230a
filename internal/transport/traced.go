package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

var (
	errClosedOnReuse = errors.New("the upstream closed a reused connection without answering")
	errRefusedStream = errors.New("the upstream refused the stream")
	errNoStream      = errors.New("the connection had no stream for the request")
	errCannotUpgrade = errors.New("only an HTTP/1.1 connection can be upgraded")
	errRetired       = errors.New("the connection was retired before use")
)

// tracedRoundTrip follows one RoundTrip call through httptrace. It learns whether the
// request was sent, and stops net/http from sending it again on its own.
type tracedRoundTrip struct {
	*dialContext
	trip   *Trip
	start  time.Time // of the trip
	gate   func() bool
	cancel context.CancelCauseFunc

	watcher atomic.Pointer[sockets.Watcher]
	running chan struct{} // for a FastCGI request that was left behind

	mu          sync.Mutex
	body        io.Closer
	asked       bool // the transport looked for a connection, so it does trace
	conn        net.Conn
	idleFor     time.Duration // if it is HTTP/1
	gotConnAt   time.Time
	reused      bool
	multiplexed bool
	sent        bool // or may have been
	wrote       bool
	answered    bool
	stopped     error // why we stopped the request before it was sent
	interim     int
	returned    bool
}

func newTracedRoundTrip(ctx context.Context, t *Trip, gate func() bool, start time.Time) *tracedRoundTrip {
	rt := &tracedRoundTrip{trip: t, gate: gate, start: start}
	ctx, rt.cancel = context.WithCancelCause(ctx)
	rt.dialContext = newDialContext(ctx, t.Endpoint)
	rt.roundTrip = rt
	rt.trace.GetConn = rt.getConn
	rt.trace.GotConn = rt.gotConn
	rt.trace.WroteHeaders = rt.wroteHeaders
	rt.trace.GotFirstResponseByte = rt.gotFirstByte
	rt.trace.Got1xxResponse = rt.gotInterim
	return rt
}

func (rt *tracedRoundTrip) wroteHeaders() {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.sent, rt.wrote = true, true
}

func (rt *tracedRoundTrip) gotFirstByte() {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.answered = true
}

func (rt *tracedRoundTrip) getConn(string) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.asked = true
	// HTTP/3 asks again only if the upstream has not acted, and calls no other hook first.
	if rt.trip.Client.speaks("3") {
		rt.sent, rt.conn = false, nil
	}
}

func (rt *tracedRoundTrip) stop(why error) error {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.stopped = why
	return why
}

// gotConn runs between connecting and sending.
func (rt *tracedRoundTrip) gotConn(info httptrace.GotConnInfo) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.endStream(false)
	c, previous := rt.trip.Client, rt.conn
	rt.conn, rt.reused, rt.gotConnAt = info.Conn, info.Reused, time.Now()
	if c.http == nil { // a plugin may make several round trips, as it sees fit
		rt.sent = true
		return
	}
	_, isTLS := info.Conn.(*tls.Conn)
	rt.multiplexed = c.speaks("3") || choseHTTP2(info.Conn) || !isTLS && c.speaks("h2c")
	if isTLS && !info.Reused && rt.trip.dialedAt.IsZero() { // or the inline client made it
		rt.endpoint.secureTime.note(time.Since(rt.start))
	}
	if !rt.multiplexed {
		rt.idleFor = info.IdleTime
		if isTLS {
			rt.endpoint.Pool.NoteOpen(info.IdleTime)
		}
	} else if !info.Reused {
		rt.endpoint.streams.noteNewConn()
	}
	switch {
	case rt.stopped != nil:
	case rt.multiplexed && http1.UpgradeType(rt.trip.Request.Header) != "":
		rt.stopped = errCannotUpgrade
	case rt.gate != nil && !rt.gate():
		rt.stopped = outcome.ErrOvertaken
	case rt.multiplexed && previous == info.Conn && rt.wrote:
		rt.stopped = errRefusedStream // HTTP/2 would go on trying for a minute
	case rt.multiplexed && previous != nil:
		rt.stopped = errNoStream // after another, HTTP/2 would sleep for 1 s, then 2 s, in step with other requests
	case !rt.multiplexed && info.Reused && rt.retires(info.IdleTime):
		rt.stopped = errRetired
	default:
		// HTTP/2 writes on another goroutine, which may report too late.
		rt.sent = rt.multiplexed
		if rt.multiplexed {
			rt.endpoint.streams.begin(rt)
		}
		if !rt.multiplexed && rt.body != nil {
			rt.endBodyWith(info.Conn)
		}
		if socket := socketUnder(info.Conn); socket != nil {
			rt.watch(socket.watcher)
			if rt.multiplexed {
				socket.multiplexedBy.Store(c)
			}
		}
		return
	}
	// HTTP/2 checks the context before it writes. HTTP/1 does not.
	rt.cancel(rt.stopped)
	if !rt.multiplexed {
		_ = info.Conn.Close()
	}
}

// retires reports whether the trip may not use a connection that has been idle for so long.
func (rt *tracedRoundTrip) retires(idle time.Duration) bool {
	pool := &rt.endpoint.Pool
	return rt.trip.Fresh && idle > time.Since(rt.start) || pool.Expired(idle) || rt.trip.Careful && !pool.Safe(idle)
}

// watch moves the round trip to another connection's watcher, or to none.
func (rt *tracedRoundTrip) watch(next *sockets.Watcher) {
	if next != nil {
		next.Begin()
	}
	if previous := rt.watcher.Swap(next); previous != nil {
		previous.End()
	}
}

func (rt *tracedRoundTrip) endBodyWith(conn net.Conn) {
	if socket := socketUnder(conn); socket != nil {
		body := new(rt.body)
		socket.body.Store(body)
		context.AfterFunc(rt.Context, func() { socket.body.CompareAndSwap(body, nil) })
	}
}

// beforeResend decides whether net/http may try again. HTTP/2 and HTTP/3 ask
// only when the upstream has said that it did not act. HTTP/1 asks when it wrote
// nothing, but also, for requests that it deems idempotent, when it wrote it all.
func (rt *tracedRoundTrip) beforeResend() error {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.sent && !rt.multiplexed && netHTTPReplays(rt.trip.Request) {
		return errClosedOnReuse
	}
	rt.sent = false
	rt.endStream(false)
	return nil
}

// forgetMultiplexedConn is for a try that is about to dial. HTTP/2 then counts its failures anew, and so the next costs no sleep.
func (rt *tracedRoundTrip) forgetMultiplexedConn() {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.multiplexed {
		rt.conn = nil
	}
}

func (rt *tracedRoundTrip) endStream(answered bool) {
	if rt.multiplexed {
		rt.endpoint.streams.end(rt, answered)
	}
}

func netHTTPReplays(req *http.Request) bool {
	switch req.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	_, hasKey := req.Header["Idempotency-Key"]
	_, hasOldKey := req.Header["X-Idempotency-Key"]
	return hasKey || hasOldKey
}

func (rt *tracedRoundTrip) gotInterim(status int, header textproto.MIMEHeader) error {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.interim++
	if rt.interim > http1.MaxInterim {
		return http1.ErrEndlessInterim
	}
	if !rt.returned && rt.trip.Interim != nil {
		rt.trip.Interim.WriteInterim(status, http.Header(header))
	}
	return nil
}

// openBody gives the transport a reader that ends when the round trip does.
func (rt *tracedRoundTrip) openBody(trailer http.Header) (io.ReadCloser, error) {
	body, err := rt.trip.Body.Open(trailer)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(rt.Context, func() { _ = body.Close() })
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.body = body
	return body, nil
}

func (rt *tracedRoundTrip) finish() {
	rt.cancel(nil)
	rt.watch(nil)
}

// classify classifies RoundTrip's error. again means that only an idle connection
// was at fault and nothing was sent, so another can be tried at no risk.
func (rt *tracedRoundTrip) classify(err error) (failure *outcome.Error, again bool) {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	rt.returned = true
	rt.endStream(err == nil)
	if err == nil {
		return nil, false
	}
	_, isRefusal := errors.AsType[caddyhttp.HandlerError](err)
	unsent := &outcome.Error{Class: outcome.Connect, Type: outcome.ConnectionTerminated, Err: err}
	switch {
	case errors.Is(rt.stopped, outcome.ErrOvertaken):
		return overtaken(), false
	case errors.Is(rt.stopped, errCannotUpgrade):
		return &outcome.Error{Class: outcome.BadRequest, Type: outcome.ProtocolError, Err: rt.stopped}, false
	case errors.Is(rt.stopped, errRefusedStream), errors.Is(rt.stopped, errNoStream):
		return outcome.Refused(rt.stopped), false
	case rt.stopped != nil:
		unsent.Err = rt.stopped
		return unsent, true
	case isRefusal: // FastCGI's 400 and 411
		return outcome.Invalid(err), false
	case rt.sent || rt.answered:
		return rt.responseError(err), false
	case isDialError(err) || rt.conn == nil && (rt.asked || rt.trip.Client.http != nil), rt.handshakeFailed.Load():
		return rt.connectError(err, rt.trip.Client), false
	case rt.conn != nil:
		return unsent, rt.reused && !rt.multiplexed
	default: // the transport says nothing of its progress, so assume the worst
		_, malformed := errors.AsType[textproto.ProtocolError](err)
		return outcome.Response(err, malformed, false), false
	}
}

// responseError classifies a failure once the request was, or may have been, written.
func (rt *tracedRoundTrip) responseError(err error) *outcome.Error {
	if rt.multiplexed && !rt.answered {
		if failure := outcome.Stream(err, rt.trip.Request); failure != nil {
			return failure
		}
	}
	if secure, ok := rt.conn.(*tls.Conn); ok && !rt.multiplexed && !rt.answered {
		// net/http may give its writer's error, though its reader met an alert. The connection remembers that.
		_ = secure.Close()
		if _, readErr := secure.Read(make([]byte, 1)); outcome.RefusesCertificate(readErr) {
			err = readErr
		}
	}
	if socket := socketUnder(rt.conn); socket != nil {
		if readErr := socket.readErr.Load(); readErr != nil && (outcome.IsTimeout(*readErr) || rt.answered && !rt.multiplexed) {
			err = *readErr
		}
	}
	return outcome.Response(err, rt.answered, rt.reused && !rt.multiplexed)
}
