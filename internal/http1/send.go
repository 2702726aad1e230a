package http1

import (
	"bufio"
	"cmp"
	"io"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/textproto"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// upload is a request body that is written while the response is read.
type upload struct {
	source io.ReadCloser
	done   chan struct{}
	err    error // set before done is closed
}

// send writes the request, or starts to. It fails only if nothing was sent:
// after any other write error, the upstream may still have answered.
func (b *body) send(askGzip bool) *outcome.Error {
	x, c := b.exchange, b.conn
	var small []byte
	var source io.ReadCloser
	var trailer http.Header
	if x.Body != nil {
		var ok bool
		small, ok = x.Body.Small()
		if !ok || x.Request.ContentLength < 0 {
			var err error
			small, trailer = nil, http.Header{}
			source, err = x.Body.Open(trailer)
			if err != nil {
				return outcome.Invalid(err)
			}
		}
	}
	c.wrote = false
	x.writeHead(c, askGzip)
	_, _ = c.out.Write(small) // a bufio.Writer keeps its error for Flush
	err := c.out.Flush()
	if err != nil && source != nil {
		_ = source.Close()
	}
	switch {
	case err != nil && !c.wrote:
		return &outcome.Error{Class: outcome.Connect, Type: outcome.ConnectionTerminated, Err: err}
	case err != nil || source == nil:
		b.writeFailed = err != nil
		b.wroteRequest(err)
	default:
		up := &upload{source: source, done: make(chan struct{})}
		b.upload = up
		go func() {
			defer close(up.done)
			up.err = writeBody(c, source, x.Request.ContentLength, trailer)
			b.wroteRequest(up.err)
		}()
	}
	return nil
}

func (b *body) wroteRequest(err error) {
	if outcome.IsTimeout(err) {
		b.conn.abort(err)
	}
	b.headerTimer.start()
}

// writeHead writes what net/http would, without its cost. The request has passed Validate.
func (x *Exchange) writeHead(c *Conn, askGzip bool) {
	w, req := c.out, x.Request
	line := append(w.AvailableBuffer(), req.Method...)
	line = append(line, ' ')
	line = append(line, req.URL.RequestURI()...)
	_, _ = w.Write(append(line, " HTTP/1.1\r\n"...))

	host, err := httpguts.PunycodeHostPort(cmp.Or(req.Host, c.pool.Address))
	if err != nil || !httpguts.ValidHostHeader(host) {
		host = ""
	}
	writeField(w, "Host", host)
	for name, values := range req.Header {
		switch name {
		case "Host", "Content-Length", "Transfer-Encoding", "Trailer":
		case "User-Agent":
			if agent := first(values); agent != "" {
				writeField(w, name, agent)
			}
		default:
			for _, value := range values {
				writeField(w, name, value)
			}
		}
	}
	switch {
	case req.ContentLength < 0:
		writeField(w, "Transfer-Encoding", "chunked")
		if len(req.Trailer) > 0 {
			writeField(w, "Trailer", strings.Join(slices.Sorted(maps.Keys(req.Trailer)), ","))
		}
	case req.ContentLength > 0, req.Method == http.MethodPost, req.Method == http.MethodPut, req.Method == http.MethodPatch:
		writeField(w, "Content-Length", strconv.FormatInt(req.ContentLength, 10))
	}
	if askGzip {
		writeField(w, "Accept-Encoding", "gzip")
	}
	if c.options.DisableKeepAlives && UpgradeType(req.Header) == "" {
		writeField(w, "Connection", "close")
	}
	_, _ = w.WriteString("\r\n")
}

func writeField(w *bufio.Writer, name, value string) {
	line := append(w.AvailableBuffer(), name...)
	line = append(line, ": "...)
	line = append(line, textproto.TrimString(value)...)
	_, _ = w.Write(append(line, "\r\n"...))
}

// writeBody sends each piece as it comes. If source fails, it breaks the
// connection, so that the upstream cannot take what it got for the whole.
func writeBody(c *Conn, source io.ReadCloser, size int64, trailer http.Header) error {
	defer source.Close()
	sink := flushWriter{pieces: c.out, out: c.out}
	if size < 0 {
		sink.pieces = httputil.NewChunkedWriter(c.out)
	}
	readErr, writeErr := Copy(sink, source, size)
	if readErr != nil {
		c.abort(readErr)
		return readErr
	}
	if writeErr == nil && size < 0 {
		_, _ = c.out.WriteString("0\r\n")
		_ = trailer.Write(c.out)
		_, _ = c.out.WriteString("\r\n")
	}
	return c.out.Flush()
}

type flushWriter struct {
	pieces io.Writer
	out    *bufio.Writer
}

func (f flushWriter) Write(p []byte) (int, error) {
	n, _ := f.pieces.Write(p)
	return n, f.out.Flush()
}
