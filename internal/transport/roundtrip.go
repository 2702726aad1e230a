package transport

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// doTransport makes the trip through Caddy's transport, or a plugin's.
func (t *Trip) doTransport(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error) {
	t.usedTransport = true
	t.Client.Yield()
	start, checks := time.Now(), t.Endpoint.accepts.Pending() > 0
	if checks && t.Client.IsFastCGI() { // it has a dialer of its own
		if failure := t.Client.Ping(ctx, t.Endpoint, false); failure != nil {
			return nil, failure
		}
		t.checkTime = time.Since(start)
	}
	tries := streamTries{since: start}
	for {
		rt := newTracedRoundTrip(ctx, t, gate, start)
		rt.dials.Store(tries.dials)
		req, err := t.transportRequest(rt)
		if err != nil {
			rt.cancel(nil)
			return nil, outcome.Invalid(err)
		}
		res, err := rt.send(req)
		if err == nil && ctx.Err() != nil { // it may be an answer to our own close_notify
			_ = rt.own(res).Close()
			err = context.Cause(ctx)
		}
		failure, again := rt.classify(err)
		if checks && !rt.gotConnAt.IsZero() {
			t.checkTime = rt.gotConnAt.Sub(start)
		}
		if failure == nil {
			t.Endpoint.Pool.NoteResponse(res)
			t.Endpoint.warmUntil.Store(int64(time.Since(epoch) + warmFor))
			t.Endpoint.Pool.NoteSurvived(rt.idleFor)
			if res.StatusCode == http.StatusSwitchingProtocols || res.ContentLength < 0 && http1.IsEventStream(res.Header) {
				rt.watch(nil)
			}
			res.Body = rt.own(res)
			return res, nil
		}
		rt.finish()
		failure.Running = rt.running
		if failure.Stale && ctx.Err() == nil {
			t.Endpoint.Pool.NoteLost(rt.idleFor, time.Since(rt.gotConnAt))
		} else if !rt.reused {
			t.dialedAt = start
		}
		if refused := errors.Is(failure.Err, errRefusedStream); refused || errors.Is(failure.Err, errNoStream) {
			tries.dials = rt.dials.Load()
			again = tries.again(ctx, t.Endpoint, refused)
		}
		// Every other turn has used up an idle connection, so this ends.
		if !again || ctx.Err() != nil || t.Body != nil && !t.Body.Intact() {
			return nil, failure
		}
	}
}

func (t *Trip) transportRequest(rt *tracedRoundTrip) (*http.Request, error) {
	req := t.Request.WithContext(rt.traced())
	target := *req.URL
	target.Host = t.Endpoint.Address
	if p, ok := t.Client.Transport.(reverseproxy.ProxyProtocolTransport); ok && p.ProxyProtocolEnabled() {
		// Connections are pooled by this host, and each belongs to one client.
		target.Host = url.QueryEscape(clientAddress(rt).String() + "->" + target.Host)
		if t.Client.http != nil && !t.Client.UsesTLS(t.Endpoint) {
			target.Scheme = "http"
		}
	}
	req.URL, req.Body, req.GetBody = &target, nil, nil
	if t.Client.http == nil {
		req.Header = req.Header.Clone() // other attempts share it, and a plugin may write to it
	}
	if http1.UpgradeType(req.Header) == "websocket" {
		rt.vars[http1OnlyVar] = true
	}
	if t.Body == nil {
		return req, nil
	}
	trailer := make(http.Header, len(req.Trailer))
	for name := range req.Trailer {
		trailer[name] = nil
	}
	req.Trailer = trailer
	if t.Client.http != nil {
		req.GetBody = func() (io.ReadCloser, error) {
			if err := rt.beforeResend(); err != nil {
				return nil, err
			}
			return rt.openBody(trailer)
		}
	}
	var err error
	req.Body, err = rt.openBody(trailer)
	return req, err
}

// vetoResend is the transport's Proxy function, which net/http calls before each try.
func (c *Client) vetoResend(req *http.Request) (*url.URL, error) {
	if dc, ok := req.Context().Value(dialContextKey{}).(*dialContext); ok && dc.roundTrip != nil {
		if err := dc.roundTrip.beforeResend(); err != nil {
			return nil, err
		}
		if dc.dials.Load() >= maxDials {
			return nil, dc.roundTrip.stop(errNoStream)
		}
		dc.roundTrip.forgetMultiplexedConn()
	}
	return c.proxyFor(req)
}

func (rt *tracedRoundTrip) send(req *http.Request) (*http.Response, error) {
	if !rt.trip.Client.IsFastCGI() {
		return rt.trip.Client.Transport.RoundTrip(req)
	}
	// FastCGI ignores its context once connected, so it has to be left behind.
	// By then it is done with everything that it shares with the request.
	var res *http.Response
	var err error
	done, connected := make(chan struct{}), make(chan struct{})
	noteConnected, noteDial := sync.OnceFunc(func() { close(connected) }), rt.trace.ConnectDone
	rt.trace.ConnectDone = func(network, address string, err error) {
		noteDial(network, address, err)
		noteConnected()
	}
	req = req.WithContext(rt.traced())
	go func() {
		defer close(done)
		defer noteConnected()
		defer func() {
			if p := recover(); p != nil {
				err = fmt.Errorf("FastCGI transport panicked: %v", p)
			}
		}()
		res, err = rt.trip.Client.Transport.RoundTrip(req)
	}()
	<-connected
	select {
	case <-done:
	case <-rt.Done():
	}
	if rt.Err() == nil {
		return res, err
	}
	rt.running = make(chan struct{})
	go func() {
		defer close(rt.running)
		<-done
		if err == nil {
			awaitNextOutput(res.Body)
			_ = res.Body.Close()
		}
	}()
	return nil, context.Cause(rt)
}

// awaitNextOutput reads what came with the header, and then what follows. A script
// notices a closed connection only when it writes, so it keeps its worker until then.
func awaitNextOutput(body io.Reader) {
	buffer := make([]byte, 32<<10)
	if _, err := body.Read(buffer); err == nil {
		_, _ = body.Read(buffer)
	}
}

// own makes closing the response's body end the round trip.
func (rt *tracedRoundTrip) own(res *http.Response) io.ReadCloser {
	if res.Body == nil {
		res.Body = http.NoBody
	}
	body := &transportBody{ReadCloser: res.Body, roundTrip: rt}
	if stream, isUpgrade := res.Body.(io.Writer); isUpgrade {
		return transportStream{body, stream}
	}
	return body
}

type transportBody struct {
	io.ReadCloser
	roundTrip *tracedRoundTrip
	once      sync.Once
}

func (b *transportBody) Close() error {
	b.once.Do(func() { _ = b.ReadCloser.Close() })
	b.roundTrip.finish()
	return nil
}

type transportStream struct {
	*transportBody
	io.Writer
}

func (s transportStream) CloseWrite() error { return http1.CloseWrite(s.Writer) }
