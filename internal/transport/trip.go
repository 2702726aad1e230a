package transport

import (
	"context"
	"crypto/tls"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// Caddy's transport probably still has a connection this soon after a response.
const warmFor = 20 * time.Millisecond

// Measuring from here takes one reading of the clock, where time.Now takes two.
var epoch = time.Now()

// Trip is one request on its way to one upstream.
type Trip struct {
	Client   *Client
	Endpoint *Endpoint
	// Exchange has the request. Only the inline client uses the rest of it.
	http1.Exchange
	// Fresh forbids a connection that has been used before.
	Fresh bool
	// Careful forbids one that may be near an idle timeout.
	Careful bool

	conn          *http1.Conn              // taken by Reserve
	permits       http1.Permits            // of which it has one
	handover      atomic.Pointer[tls.Conn] // for dialTLS
	usedTransport bool
	dialedAt      time.Time // zero unless it has a new connection
	checkTime     time.Duration
}

// Reserve takes an idle connection if it can, so Do must follow.
// It reports whether the trip can expect to start without connecting.
func (t *Trip) Reserve() bool {
	switch {
	case t.Fresh:
		return false
	case t.isInline():
		t.Client.Yield()
		return t.reserveInline()
	default:
		return !t.Client.options.DisableKeepAlives && time.Since(epoch) < time.Duration(t.Endpoint.warmUntil.Load())
	}
}

// Do sends the request, at most once, and returns at the response header.
// Ending ctx ends the trip, the response's body included. So does closing
// that body, which is safe during a Read. An upgraded connection ends only
// that way, since a client that half-closes also ends its request's context.
//
// If the client CanRace, a non-nil gate is asked once between connecting and
// sending, and nothing is sent if it says no.
func (t *Trip) Do(ctx context.Context, gate func() bool) (res *http.Response, err *outcome.Error) {
	if gate != nil {
		gate = sync.OnceValue(gate)
	}
	res, err = t.do(ctx, gate)
	if err != nil && err.Class == outcome.Local && (t.Body == nil || t.Body.Intact()) {
		closeAllIdle()
		res, err = t.do(ctx, gate)
	}
	if err != nil {
		if ctx.Err() != nil {
			interrupted := outcome.Interrupted(ctx)
			interrupted.Sent, interrupted.Running = err.Sent, err.Running
			err = interrupted
		}
		t.noteFailure(err)
		return nil, err
	}
	if problem := http1.CheckStatus(t.Request, res); problem != nil {
		_ = res.Body.Close()
		return nil, outcome.Response(problem, true, false)
	}
	return res, nil
}

// CheckTime is how long Do waited to see a new connection stay open.
func (t *Trip) CheckTime() time.Duration { return t.checkTime }

func (t *Trip) do(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error) {
	if t.conn != nil || t.isInline() {
		return t.doInline(ctx, gate)
	}
	return t.doTransport(ctx, gate)
}

// Recycle is Exchange's, for a trip whose response has been closed.
func (t *Trip) Recycle() (rawHeader string, ok bool) {
	if t.usedTransport {
		return "", false
	}
	rawHeader, ok = t.Exchange.Recycle()
	if ok {
		t.Client, t.Endpoint, t.dialedAt, t.checkTime = nil, nil, time.Time{}, 0
	}
	return rawHeader, ok
}

func (t *Trip) isInline() bool {
	// An upgrade must leave HTTP/2 out of its handshake, and so cannot share the pool.
	return t.Client.inlines(t.Endpoint) && t.Request.Method != http.MethodConnect &&
		(!t.Client.UsesTLS(t.Endpoint) || http1.UpgradeType(t.Request.Header) == "")
}

func overtaken() *outcome.Error {
	return &outcome.Error{Class: outcome.Overtaken, Type: outcome.ConnectionTimeout, Err: outcome.ErrOvertaken}
}
