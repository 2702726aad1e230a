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
	for {
		c := t.conn
		t.conn = nil
		if c == nil && !t.Fresh {
			c = t.Endpoint.takeIdle(t.Client.connKey)
		}
		if c == nil {
			socket, err := t.Client.connect(ctx, t.Endpoint)
			if err != nil {
				return nil, err
			}
			if t.Client.usesTLS(t.Endpoint) {
				secure, err := t.Client.handshake(ctx, socket, t.Endpoint)
				if err != nil {
					return nil, err
				} else if secure == nil {
					return t.doTransport(ctx, gate)
				}
				socket = secure
			}
			c = t.Client.newConn(socket)
		}
		if ctx.Err() != nil || gate != nil && !gate() {
			t.Endpoint.putIdle(c, t.maxIdle())
			return nil, overtaken()
		}
		gate = nil
		res, err := t.exchange(ctx, c)
		if err == nil || err.Class != outcome.Connect || !c.reused {
			return res, err
		}
		t.Fresh = true // the idle connection took no byte
	}
}

func (t *Trip) maxIdle() int {
	if t.Client.http.Transport.DisableKeepAlives {
		return 0
	}
	return t.Client.http.Transport.MaxIdleConnsPerHost
}

// exchange sends the request on c and reads the response header.
func (t *Trip) exchange(ctx context.Context, c *conn) (*http.Response, *outcome.Error) {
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
	if res.Body == http.NoBody {
		b.finish(true)
		return res, nil
	}
	b.source, res.Body = res.Body, b
	if askGzip && strings.EqualFold(first(res.Header["Content-Encoding"]), "gzip") {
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
			if c.readErr != nil && !errors.Is(c.readErr, io.EOF) {
				err = c.readErr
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
