package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const (
	maxInterimResponses = 100

	// Caddy's transport probably still has a connection this soon after a response.
	warmFor = 20 * time.Millisecond
)

// Body is a request body that an attempt can read from its start.
type Body interface {
	// Small returns the whole body, if it is short and has arrived or does in a moment.
	Small() ([]byte, bool)
	// Intact reports whether the start is still there.
	Intact() bool
	// Open returns a reader whose Close ends a pending Read, and which fills
	// in trailer at its end. It fails unless the body is intact.
	Open(trailer http.Header) (io.ReadCloser, error)
}

// InterimWriter takes 1xx responses. It is not called after Do has returned.
type InterimWriter interface {
	WriteInterim(status int, header http.Header)
}

// Trip is one request on its way to one upstream.
type Trip struct {
	Client   *Client
	Endpoint *Endpoint
	// Request is only read, and its Body is ignored. Its Trailer has the declared names.
	Request *http.Request
	Body    Body // nil if there is none
	Interim InterimWriter
	// Fresh forbids a connection that has been used before.
	Fresh bool
	// Patient lets the trip take a moment to notice the end of its context, which is cheaper.
	Patient bool

	// Spare is an empty map for the response's header, or nil.
	Spare http.Header

	conn          *conn                    // taken by Warm
	handover      atomic.Pointer[tls.Conn] // for dialTLS
	body          inlineBody
	usedTransport bool

	// Room for a plain response.
	response  http.Response
	sized     sizedBody
	rawHeader string
}

// Warm reports whether the trip can expect to start without connecting.
// Do must follow, since Warm may have taken a connection.
func (t *Trip) Warm() bool {
	switch {
	case t.Fresh:
		return false
	case t.isInline():
		t.Client.Yield()
		t.conn = t.Endpoint.takeIdle(t.Client.connKey)
		return t.conn != nil
	default:
		return time.Since(epoch) < time.Duration(t.Endpoint.warmUntil.Load())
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
		return nil, err
	}
	if problem := checkStatus(t.Request, res); problem != nil {
		_ = res.Body.Close()
		return nil, outcome.Response(problem, true, false)
	}
	return res, nil
}

func (t *Trip) do(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error) {
	if t.conn != nil || t.isInline() {
		return t.doInline(ctx, gate)
	}
	return t.doTransport(ctx, gate)
}

// Recycle ends the use of a trip whose response has been closed, and reports whether
// nothing else refers to it or its request. If the response's header was in Spare,
// that is emptied, and its text is returned for ParseFields.
func (t *Trip) Recycle() (rawHeader string, ok bool) {
	if t.usedTransport || t.body.upload != nil || !t.body.finished.Load() { // an upgrade never finishes
		return "", false
	}
	clear(t.Spare)
	return t.rawHeader, true
}

func (t *Trip) isInline() bool {
	// An upgrade must leave HTTP/2 out of its handshake, and so cannot share the pool.
	return t.Client.inlines(t.Endpoint) && t.Request.Method != http.MethodConnect &&
		(!t.Client.usesTLS(t.Endpoint) || UpgradeType(t.Request.Header) == "")
}

func overtaken() *outcome.Error {
	return &outcome.Error{Class: outcome.Overtaken, Type: outcome.ConnectionTimeout, Err: outcome.ErrOvertaken}
}

var errEndlessInterim = fmt.Errorf("more than %d interim responses", maxInterimResponses)

func checkStatus(req *http.Request, res *http.Response) error {
	if res.StatusCode == http.StatusSwitchingProtocols {
		asked, got := UpgradeType(req.Header), UpgradeType(res.Header)
		if _, writable := res.Body.(io.Writer); asked == "" || asked != got || !writable {
			return errors.New("switched to a protocol that was not asked for")
		}
	} else if res.StatusCode < 200 || res.StatusCode > 999 {
		return fmt.Errorf("invalid final status %d", res.StatusCode)
	}
	return nil
}

// UpgradeType returns the protocol that a message upgrades to, in lower case, or "".
func UpgradeType(header http.Header) string {
	if upgrade := header["Upgrade"]; len(upgrade) > 0 && httpguts.HeaderValuesContainsToken(header["Connection"], "upgrade") {
		return strings.ToLower(upgrade[0])
	}
	return ""
}

// Validate refuses a request that would put a line break or a stray field on the wire.
func Validate(req *http.Request) error {
	if !httpguts.ValidHeaderFieldName(req.Method) {
		return errors.New("invalid method")
	}
	if hasControl(req.URL.RawQuery) || hasControl(req.URL.Opaque) { // the path gets escaped
		return errors.New("control character in the URI")
	}
	if hasControl(req.Host) {
		return errors.New("control character in the host")
	}
	for name, values := range req.Header {
		if !isCommonName(name) && !httpguts.ValidHeaderFieldName(name) {
			return errors.New("invalid header name")
		}
		for _, value := range values {
			if !validValue(value) {
				return fmt.Errorf("invalid value in header %s", name)
			}
		}
	}
	for name := range req.Trailer {
		if !httpguts.ValidHeaderFieldName(name) {
			return errors.New("invalid trailer name")
		}
	}
	return nil
}

func hasControl(s string) bool {
	return strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r == 0x7f })
}
