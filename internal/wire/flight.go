package wire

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
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

var (
	errClosedOnReuse = errors.New("the upstream closed a reused connection without answering")
	errRefusedStream = errors.New("the upstream refused the stream")
	errCannotUpgrade = errors.New("only an HTTP/1.1 connection can be upgraded")
	errRetired       = errors.New("the connection was retired before use")
)

// flight follows one RoundTrip call through httptrace. It learns whether the
// request was sent, and stops net/http from sending it again on its own.
type flight struct {
	*watch
	trip   *Trip
	start  time.Time // of the trip
	gate   func() bool
	cancel context.CancelCauseFunc

	running chan struct{} // for a FastCGI request that was left behind

	mu          sync.Mutex
	body        io.Closer
	asked       bool // the transport looked for a connection, so it does trace
	conn        net.Conn
	gotConnAt   time.Duration // from epoch
	reused      bool
	multiplexed bool
	sent        bool
	answered    bool
	stopped     error // why we stopped the request before it was sent
	interim     int
	landed      bool
}

func newFlight(ctx context.Context, t *Trip, gate func() bool, start time.Time) *flight {
	f := &flight{trip: t, gate: gate, start: start}
	ctx, f.cancel = context.WithCancelCause(ctx)
	f.watch = newWatch(ctx, t.Endpoint)
	f.flight = f
	f.trace.GetConn = f.getConn
	f.trace.GotConn = f.gotConn
	f.trace.WroteHeaders = func() { f.set(&f.sent) }
	f.trace.GotFirstResponseByte = func() { f.set(&f.answered) }
	f.trace.Got1xxResponse = f.gotInterim
	return f
}

func (f *flight) set(flag *bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	*flag = true
}

func (f *flight) getConn(string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.asked = true
	// HTTP/3 asks again only if the upstream has not acted, and calls no other hook first.
	if f.trip.Client.speaks("3") {
		f.sent, f.conn = false, nil
	}
}

func (f *flight) stop(why error) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stopped = why
	return why
}

// gotConn runs between connecting and sending.
func (f *flight) gotConn(info httptrace.GotConnInfo) {
	f.mu.Lock()
	defer f.mu.Unlock()
	c, previous := f.trip.Client, f.conn
	f.conn, f.reused, f.gotConnAt = info.Conn, info.Reused, time.Since(epoch)
	if c.http == nil { // a plugin may make several round trips, as it sees fit
		f.sent = true
		return
	}
	secure, isTLS := info.Conn.(*tls.Conn)
	f.multiplexed = c.speaks("3") || isTLS && secure.ConnectionState().NegotiatedProtocol == "h2" || !isTLS && c.speaks("h2c")
	switch {
	case f.stopped != nil:
	case f.multiplexed && UpgradeType(f.trip.Request.Header) != "":
		f.stopped = errCannotUpgrade
	case f.gate != nil && !f.gate():
		f.stopped = outcome.ErrOvertaken
	case f.multiplexed && previous == info.Conn:
		f.stopped = errRefusedStream // HTTP/2 would go on trying for a minute
	case !f.multiplexed && info.Reused && (f.trip.Fresh && info.IdleTime > time.Since(f.start) || f.endpoint.expired(info.IdleTime, f.gotConnAt)):
		f.stopped = errRetired
	default:
		// HTTP/2 writes on another goroutine, which may report too late.
		f.sent = f.multiplexed
		if !f.multiplexed && f.body != nil {
			f.endBodyWith(info.Conn)
		}
		return
	}
	// HTTP/2 checks the context before it writes. HTTP/1 does not.
	f.cancel(f.stopped)
	if !f.multiplexed {
		_ = info.Conn.Close()
	}
}

func (f *flight) endBodyWith(conn net.Conn) {
	if socket := socketUnder(conn); socket != nil {
		body := new(f.body)
		socket.body.Store(body)
		context.AfterFunc(f.Context, func() { socket.body.CompareAndSwap(body, nil) })
	}
}

// beforeResend decides whether net/http may try again. HTTP/2 and HTTP/3 ask
// only when the upstream has said that it did not act. HTTP/1 asks when it wrote
// nothing, but also, for requests that it deems idempotent, when it wrote it all.
func (f *flight) beforeResend() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.sent && !f.multiplexed && netHTTPReplays(f.trip.Request) {
		return errClosedOnReuse
	}
	f.sent = false
	return nil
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

func (f *flight) gotInterim(status int, header textproto.MIMEHeader) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.interim++; f.interim > maxInterimResponses {
		return errEndlessInterim
	}
	if !f.landed && f.trip.Interim != nil {
		f.trip.Interim.WriteInterim(status, http.Header(header))
	}
	return nil
}

// openBody gives the transport a reader that ends when the flight does.
func (f *flight) openBody(trailer http.Header) (io.ReadCloser, error) {
	body, err := f.trip.Body.Open(trailer)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(f.Context, func() { _ = body.Close() })
	f.mu.Lock()
	defer f.mu.Unlock()
	f.body = body
	return body, nil
}

func (f *flight) finish() { f.cancel(nil) }

// land classifies RoundTrip's error. again means that only an idle connection
// was at fault and nothing was sent, so another can be tried at no risk.
func (f *flight) land(err error) (failure *outcome.Error, again bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.landed = true
	if err == nil {
		return nil, false
	}
	_, isRefusal := errors.AsType[caddyhttp.HandlerError](err)
	unsent := &outcome.Error{Class: outcome.Connect, Type: outcome.ConnectionTerminated, Err: err}
	switch {
	case errors.Is(f.stopped, outcome.ErrOvertaken):
		return overtaken(), false
	case errors.Is(f.stopped, errCannotUpgrade):
		return &outcome.Error{Class: outcome.BadRequest, Type: outcome.ProtocolError, Err: f.stopped}, false
	case errors.Is(f.stopped, errRefusedStream):
		return outcome.Refused(f.stopped), false
	case f.stopped != nil:
		unsent.Err = f.stopped
		return unsent, true
	case isRefusal: // FastCGI's 400 and 411
		return outcome.Invalid(err), false
	case f.sent || f.answered:
		return f.responseError(err), false
	case isDialError(err) || f.conn == nil && (f.asked || f.trip.Client.http != nil), f.handshakeFailed.Load():
		return f.connectError(err, f.trip.Client), false
	case f.conn != nil:
		return unsent, f.reused && !f.multiplexed
	default: // the transport says nothing of its progress, so assume the worst
		_, malformed := errors.AsType[textproto.ProtocolError](err)
		return outcome.Response(err, malformed, false), false
	}
}

// responseError classifies a failure once the request was, or may have been, written.
func (f *flight) responseError(err error) *outcome.Error {
	if f.multiplexed && !f.answered {
		if failure := classifyStreamError(err, f.trip.Request); failure != nil {
			return failure
		}
	}
	if secure, ok := f.conn.(*tls.Conn); ok && !f.multiplexed && !f.answered {
		// net/http may give its writer's error, though its reader met an alert. The connection remembers that.
		_ = secure.Close()
		if _, readErr := secure.Read(make([]byte, 1)); outcome.RefusesCertificate(readErr) {
			err = readErr
		}
	}
	if socket := socketUnder(f.conn); socket != nil {
		if readErr := socket.readErr.Load(); readErr != nil && (outcome.IsTimeout(*readErr) || f.answered && !f.multiplexed) {
			err = *readErr
		}
	}
	return outcome.Response(err, f.answered, f.reused && !f.multiplexed)
}
