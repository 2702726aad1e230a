// Package http1 is the inline client: HTTP/1.1 on the caller's own goroutine, with
// a pool of idle connections. net/http takes two more goroutines for each connection.
package http1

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

// Exchange is one request and its response.
type Exchange struct {
	// Request is only read, and its Body is ignored. Its Trailer has the declared names.
	Request *http.Request
	Body    Body // nil if there is none
	Interim InterimWriter
	// LazyCancel lets it take a moment to notice the end of its context, which is cheaper.
	LazyCancel bool

	body body

	// Room for a plain response.
	response  http.Response
	header    http.Header // empty or nil until there is one
	sized     sizedBody
	rawHeader string
}

// Recycle reports whether nothing refers to the exchange or its request any more, and if so empties
// it for another request. If the response's header went with that, its text is returned for ParseFields.
func (x *Exchange) Recycle() (rawHeader string, ok bool) {
	if x.body.upload != nil || !x.body.finished.Load() { // an upgrade never finishes
		return "", false
	}
	clear(x.header)
	rawHeader = x.rawHeader
	*x = Exchange{header: x.header}
	return rawHeader, true
}

// Do sends the request on c and reads the response header. The response's body then owns c.
func (x *Exchange) Do(ctx context.Context, c *Conn) (*http.Response, *outcome.Error) {
	b := &x.body
	*b = body{exchange: x, conn: c}
	c.canceler.attach(ctx, !x.LazyCancel)
	if timeout := c.options.ResponseHeaderTimeout; timeout > 0 {
		b.headerTimer = &headerTimer{conn: c, timeout: timeout}
	}
	askGzip, used := x.asksGzip(c.options), c.wrote
	if err := b.send(askGzip); err != nil {
		_ = b.Close()
		return nil, err
	}
	c.options.Yield() // the response may be there by our next turn
	res, answered, err := x.readHeader(c)
	if !b.headerTimer.stop() && err == nil {
		err = errHeaderTimeout
	}
	if err != nil {
		_ = b.Close()
		return nil, outcome.Response(err, answered, c.reused)
	}
	if res.StatusCode == http.StatusSwitchingProtocols {
		if !c.canceler.detach() || !b.uploaded() {
			_ = b.Close()
			return nil, outcome.Response(errors.New("switched protocols during the request"), true, false)
		}
		res.Body = c.upgrade()
		return res, nil
	}
	c.pool.NoteResponse(res)
	if used { // the wait for a first request has a timeout of its own
		c.pool.NoteSurvived(c.idleFor)
	}
	if res.ContentLength < 0 && IsEventStream(res.Header) {
		c.canceler.noteStream()
	}
	// An upstream that refuses a body may never read what the socket has already taken.
	b.keepAlive = !res.Close && res.StatusCode != http.StatusRequestEntityTooLarge
	if res.Body == http.NoBody && b.upload == nil {
		b.finish(true)
		return res, nil
	}
	b.source, res.Body = res.Body, b
	if askGzip && b.source != http.NoBody && strings.EqualFold(first(res.Header["Content-Encoding"]), "gzip") {
		res.Header, x.rawHeader = res.Header.Clone(), ""
		delete(res.Header, "Content-Encoding")
		delete(res.Header, "Content-Length")
		res.Body, res.ContentLength, res.Uncompressed = &gunzipBody{body: b}, -1, true
	}
	return res, nil
}

// asksGzip reports whether to ask for gzip and undo it here, as net/http does.
func (x *Exchange) asksGzip(options *Options) bool {
	header := x.Request.Header
	return !options.DisableCompression && x.Request.Method != http.MethodHead &&
		first(header["Accept-Encoding"]) == "" && first(header["Range"]) == ""
}

func first(values []string) string {
	if len(values) == 0 {
		return ""
	}
	return values[0]
}

// readHeader reads up to the final response header, passing on the interim ones.
func (x *Exchange) readHeader(c *Conn) (res *http.Response, answered bool, err error) {
	limit := cmp.Or(max(c.options.MaxResponseHeaderBytes, 0), defaultMaxHeaderBytes)
	for range MaxInterim + 1 {
		c.readLimit = limit - int64(c.in.Buffered())
		if _, err := c.in.Peek(1); err != nil {
			return nil, answered, err
		}
		answered = true
		res, err = x.readResponse(c.in)
		if err != nil {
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
		if x.Interim != nil {
			x.Interim.WriteInterim(res.StatusCode, res.Header)
		}
	}
	return nil, true, ErrEndlessInterim
}

// headerTimer enforces response_header_timeout, which runs from the end of the
// request. The response may come before that. A nil *headerTimer does nothing.
type headerTimer struct {
	conn    *Conn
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
