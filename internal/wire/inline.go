package wire

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

var errHeaderTimeout = fmt.Errorf("awaiting the response header: %w", os.ErrDeadlineExceeded)

func (t *Trip) doInline(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error) {
	c := t.conn
	t.conn = nil
	if c == nil && !t.Fresh {
		c = t.Endpoint.takeIdle(t.Client.connKey)
	}
	if c == nil {
		return t.doOnNewConn(ctx, gate)
	}
	res, err := t.exchange(ctx, c, gate)
	if err == nil || !err.Stale && err.Class != outcome.Connect {
		return res, err
	}
	t.Endpoint.noteLost(c.idleSince)
	if err.Sent {
		return nil, err
	}
	return t.doOnNewConn(ctx, gate)
}

func (t *Trip) doOnNewConn(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error) {
	socket, failure := t.Client.connect(ctx, t.Endpoint)
	if failure != nil {
		return nil, failure
	}
	defer t.Endpoint.idle.awaitAccept()()
	if !t.Client.usesTLS(t.Endpoint) {
		return t.exchange(ctx, t.Client.newConn(socket), gate)
	}
	watched := &watchedSocket{Conn: socket}
	secure, err := t.Client.handshake(ctx, watched, t.Endpoint.Host, false)
	if err != nil {
		return nil, outcome.Handshake(err)
	}
	if secure.ConnectionState().NegotiatedProtocol != "h2" {
		return t.exchange(ctx, t.Client.newConn(secure), gate)
	}
	// This connection goes to Caddy's transport, as does each later trip there.
	t.Endpoint.http2With.Store(t.Client.id)
	watched.closed = make(chan struct{})
	t.handover.Store(secure)
	defer func() {
		if t.handover.Swap(nil) != nil { // the transport had one already
			_ = secure.Close()
		}
	}()
	return t.doTransport(ctx, gate)
}

// exchange sends the request on c and reads the response header.
func (t *Trip) exchange(ctx context.Context, c *conn, gate func() bool) (*http.Response, *outcome.Error) {
	if ctx.Err() != nil || gate != nil && !gate() {
		t.Endpoint.putIdle(c)
		return nil, overtaken()
	}
	b := &t.body
	*b = inlineBody{trip: t, conn: c}
	c.hook.attach(ctx, !t.Patient)
	if timeout := t.Client.http.Transport.ResponseHeaderTimeout; timeout > 0 {
		b.headerTimer = &headerTimer{conn: c, timeout: timeout}
	}
	askGzip := t.asksGzip()
	if err := b.send(askGzip); err != nil {
		_ = b.Close()
		return nil, err
	}
	t.Client.Yield() // the response may be there by our next turn
	res, answered, err := t.readHeader(c)
	if !b.headerTimer.stop() && err == nil {
		err = errHeaderTimeout
	}
	if err != nil {
		_ = b.Close()
		return nil, outcome.Response(err, answered, c.reused)
	}
	if res.StatusCode == http.StatusSwitchingProtocols {
		if !c.hook.detach() || !b.uploaded() {
			_ = b.Close()
			return nil, outcome.Response(errors.New("switched protocols during the request"), true, false)
		}
		res.Body = upgraded{c}
		return res, nil
	}
	t.Endpoint.noteKeepAlive(res.Header)
	// An upstream that refuses a body may never read what the socket has already taken.
	b.keepAlive = !res.Close && res.StatusCode != http.StatusRequestEntityTooLarge
	if res.Body == http.NoBody && b.upload == nil {
		b.finish(true)
		return res, nil
	}
	b.source, res.Body = res.Body, b
	if askGzip && b.source != http.NoBody && strings.EqualFold(first(res.Header["Content-Encoding"]), "gzip") {
		res.Header, t.rawHeader = res.Header.Clone(), ""
		delete(res.Header, "Content-Encoding")
		delete(res.Header, "Content-Length")
		res.Body, res.ContentLength, res.Uncompressed = &gunzipBody{inlineBody: b}, -1, true
	}
	return res, nil
}

// asksGzip reports whether to ask for gzip and undo it here, as net/http does.
func (t *Trip) asksGzip() bool {
	header := t.Request.Header
	return !t.Client.http.Transport.DisableCompression && t.Request.Method != http.MethodHead &&
		first(header["Accept-Encoding"]) == "" && first(header["Range"]) == ""
}

func first(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[0]
}

// readHeader reads up to the final response header, passing on the interim ones.
func (t *Trip) readHeader(c *conn) (res *http.Response, answered bool, err error) {
	limit := cmp.Or(max(t.Client.http.MaxResponseHeaderSize, 0), defaultMaxHeaderBytes)
	for range maxInterimResponses + 1 {
		c.readLimit = limit - int64(c.in.Buffered())
		if _, err := c.in.Peek(1); err != nil {
			return nil, answered, err
		}
		answered = true
		if res, err = t.readResponse(c.in); err != nil {
			if errors.Is(c.readErr, io.EOF) {
				err = io.ErrUnexpectedEOF
			} else if c.readErr != nil {
				err = c.readErr // the parser would call a line that was cut off malformed
			}
			return nil, true, err
		}
		if res.StatusCode/100 != 1 || res.StatusCode == http.StatusSwitchingProtocols {
			c.readLimit = unlimited
			res.Close = res.Close || c.readErr != nil || res.StatusCode < 100 || res.ProtoMajor != 1
			return res, true, nil
		}
		if t.Interim != nil {
			t.Interim.WriteInterim(res.StatusCode, res.Header)
		}
	}
	return nil, true, errEndlessInterim
}

// headerTimer enforces response_header_timeout, which runs from the end of the
// request. The response may come before that. A nil *headerTimer does nothing.
type headerTimer struct {
	conn    *conn
	timeout time.Duration

	mu      sync.Mutex
	timer   *time.Timer
	stopped bool
}

func (h *headerTimer) start() {
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.stopped {
		h.timer = time.AfterFunc(h.timeout, func() { h.conn.abort(errHeaderTimeout) })
	}
}

// stop reports whether it was in time.
func (h *headerTimer) stop() bool {
	if h == nil {
		return true
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stopped = true
	return h.timer == nil || h.timer.Stop()
}
