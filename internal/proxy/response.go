package proxy

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// WriteInterim implements http1.InterimWriter.
func (x *exchange) WriteInterim(status int, header http.Header) {
	// Go's server sends a 100 of its own at the first read of the body, from the
	// reading goroutine. The upstream's would be a second, and a hint could collide with it.
	if (x.in.ProtoMajor > 1 || expectsContinue(x.in)) && (status == http.StatusContinue || expectsContinue(x.in) && !x.body.State().Begun) {
		return
	}
	if !x.in.ProtoAtLeast(1, 1) {
		return
	}
	x.interimLock.Lock() // hedged attempts may both have one
	defer x.interimLock.Unlock()
	ours := x.w.Header()
	saved := maps.Clone(ours)
	copyEndToEnd(ours, header)
	if x.Retries.ReadyHeader {
		delete(ours, "Upstream-State")
	}
	x.w.WriteHeader(status)
	clear(ours)
	maps.Copy(ours, saved)
}

// respond gives the final response to the client, or to a handle_response route.
func (x *exchange) respond(next caddyhttp.Handler) error {
	res := x.final.Response
	x.uploaded = http1.Uploaded(res)
	x.run.SetAffinity(x.final, x.w)
	if res.StatusCode != http.StatusSwitchingProtocols {
		x.closeIfUploading()
	}
	if x.responseBuffers != 0 && res.StatusCode != http.StatusSwitchingProtocols && !caddyhttp.IsIncremental(res.Header) {
		res.Body = buffered(res.Body, x.responseBuffers)
	}
	for i := range x.Stock.HandleResponse {
		if handler := &x.Stock.HandleResponse[i]; handler.Match == nil || handler.Match.Match(res.StatusCode, res.Header) {
			return x.handleResponse(handler, next)
		}
	}
	return x.deliver(x.w, res.StatusCode)
}

// buffered reads up to limit bytes of body now, or all if limit is negative.
func buffered(body io.ReadCloser, limit int64) io.ReadCloser {
	var source io.Reader = body
	if limit > 0 {
		source = io.LimitReader(body, limit)
	}
	start, err := io.ReadAll(source)
	rest := io.Reader(body)
	if err != nil {
		rest = failedReader{err}
	}
	return struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(start), rest), body}
}

type failedReader struct{ err error }

func (f failedReader) Read([]byte) (int, error) { return 0, f.err }

// deliver writes the final response. Its header stays as it came, for the placeholders.
func (x *exchange) deliver(w http.ResponseWriter, status int) error {
	res := x.final.Response
	if res.StatusCode == http.StatusSwitchingProtocols && status == res.StatusCode {
		return x.tunnel(w)
	}
	header := res.Header
	if h := x.Stock.Headers; h != nil && h.Response != nil {
		header = make(http.Header, len(res.Header))
		copyEndToEnd(header, res.Header.Clone())
		if h.Response.Require == nil || h.Response.Require.Match(status, header) {
			h.Response.ApplyTo(header, x.repl)
		}
	}
	ours := w.Header()
	delete(ours, "Server")
	via := append(slices.Clip(ours["Via"]), responseVia(res))
	delete(ours, "Via") // so that there is usually nothing to merge with
	incremental := isIncremental(res.Header) || isIncremental(header)
	if incremental && x.responseBuffers != 0 && x.hasContent(status) {
		ours["Via"] = via
		return x.fail(refuseIncremental(), header)
	}
	if h := x.Stock.Headers; h != nil && h.Response != nil {
		for name, values := range header { // with any hop-by-hop field that header_down set
			addValues(ours, name, values)
		}
	} else {
		copyEndToEnd(ours, header)
	}
	ours["Via"] = append(via, ours["Via"]...)
	if len(res.Trailer) > 0 {
		ours.Add("Trailer", strings.Join(slices.Sorted(maps.Keys(res.Trailer)), ", "))
	}
	w.WriteHeader(status)

	interval := time.Duration(x.Stock.FlushInterval)
	if incremental || res.ContentLength < 0 || isEventStream(header) {
		interval = -1
	}
	x.copyBody(w, interval)
	x.finishUpload(w)
	if len(res.Trailer) > 0 {
		_ = http.NewResponseController(w).Flush() // or a short body would get a length, and no trailer
		for name, values := range res.Trailer {
			addValues(ours, http.TrailerPrefix+name, values)
		}
	}
	x.placeholders.delivered = true
	return nil
}

func isIncremental(header http.Header) bool {
	return header["Incremental"] != nil && caddyhttp.IsIncremental(header)
}

func isEventStream(header http.Header) bool {
	values := header["Content-Type"]
	if len(values) == 0 {
		return false
	}
	mediaType, _, _ := strings.Cut(values[0], ";")
	return strings.EqualFold(strings.TrimSpace(mediaType), "text/event-stream")
}

func responseVia(res *http.Response) string {
	value := via(res.ProtoMajor, res.ProtoMinor)
	if protocol, _, ok := strings.Cut(res.Proto, "/"); ok && !strings.EqualFold(protocol, "HTTP") {
		value = protocol + "/" + value
	}
	return value
}

func (x *exchange) hasContent(status int) bool {
	res := x.final.Response
	switch {
	case x.out.Method == http.MethodHead, res.ContentLength == 0, x.out.Method == http.MethodConnect && status/100 == 2:
		return false
	default:
		return status != http.StatusNoContent && status != http.StatusResetContent && status != http.StatusNotModified
	}
}

// copyBody streams the response. If that fails, the client gets what there was, and then an abort.
func (x *exchange) copyBody(w http.ResponseWriter, flushInterval time.Duration) {
	res := x.final.Response
	if res.Body == http.NoBody {
		return
	}
	var dst io.Writer = w
	stop := func() {}
	if flushInterval != 0 {
		flusher := newFlusher(w, flushInterval)
		dst, stop = flusher, flusher.stop
	}
	if x.Stock.VerboseLogs {
		dst = loggedWriter{dst, x.Logger}
	}
	readErr, writeErr := http1.Copy(dst, res.Body, res.ContentLength)
	stop()
	switch {
	case readErr == nil && (writeErr == nil || errors.Is(writeErr, http.ErrBodyNotAllowed)): // as after replace_status 204
		return
	case readErr != nil && x.in.Context().Err() == nil && x.body.State().Err == nil:
		x.final.Lease.Broke(readErr)
		x.Logger.Warn("aborting with incomplete response", zap.String("upstream", x.final.Lease.Host.Address), zap.String("error", outcome.Brief(readErr)))
	default:
		x.Logger.Debug("client did not take the whole response", zap.String("error", outcome.Brief(cmp.Or(readErr, writeErr))))
	}
	_ = http.NewResponseController(w).Flush()
	panic(http.ErrAbortHandler)
}
