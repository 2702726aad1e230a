package proxy

import (
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
)

// WriteInterim implements http1.InterimWriter.
func (x *exchange) WriteInterim(status int, header http.Header) {
	// Go's server sends a 100 of its own at the first read of the body, from the
	// reading goroutine. The upstream's would be a second, and a hint could collide with it.
	if (x.in.ProtoMajor > 1 || expectsContinue(x.in)) && (status == http.StatusContinue || expectsContinue(x.in) && !x.body.State().Begun) {
		return
	}
	if !x.in.ProtoAtLeast(1, 1) || x.resumed != nil {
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
	if res.StatusCode != http.StatusSwitchingProtocols {
		x.closeIfUploading()
	}
	if x.responseBuffers != 0 && res.StatusCode != http.StatusSwitchingProtocols && !caddyhttp.IsIncremental(res.Header) {
		if err := x.buffer(x.responseBuffers); err != nil && x.Client.HidesFaults && x.brokeUpstream(err) {
			x.cut = err
			return nil
		}
	}
	for i := range x.Stock.HandleResponse {
		if handler := &x.Stock.HandleResponse[i]; handler.Match == nil || handler.Match.Match(res.StatusCode, res.Header) {
			return x.handleResponse(handler, next)
		}
	}
	return x.deliver(x.w, res.StatusCode)
}

// deliver writes the final response. Its header stays as it came, for the placeholders.
func (x *exchange) deliver(w http.ResponseWriter, status int) error {
	res := x.final.Response
	if res.StatusCode == http.StatusSwitchingProtocols && status == res.StatusCode {
		x.setAffinity()
		return x.upgrade(w)
	}
	header := res.Header
	if h := x.Stock.Headers; h != nil && h.Response != nil {
		header = make(http.Header, len(res.Header))
		copyEndToEnd(header, res.Header.Clone())
		if h.Response.Require == nil || h.Response.Require.Match(status, header) {
			h.Response.ApplyTo(header, x.repl)
		}
	}
	incremental := isIncremental(res.Header) || isIncremental(header)
	if incremental && x.responseBuffers != 0 && x.hasContent(status) {
		delete(w.Header(), "Server")
		w.Header().Add("Via", responseVia(res))
		return x.fail(refuseIncremental(), header)
	}
	interval := time.Duration(x.Stock.FlushInterval)
	if incremental || res.ContentLength < 0 || http1.IsEventStream(header) {
		interval = -1
	}
	if len(res.Trailer) > 0 {
		w.Header().Add("Trailer", strings.Join(slices.Sorted(maps.Keys(res.Trailer)), ", "))
	}
	x.output = output{exchange: x, to: w, status: status, header: header, flushInterval: interval}
	x.copyBody(&x.output)
	if x.cut != nil {
		return nil
	}
	x.finishUpload(w)
	if len(res.Trailer) > 0 {
		_ = http.NewResponseController(w).Flush() // or a short body would get a length, and no trailer
		for name, values := range res.Trailer {
			addValues(w.Header(), http.TrailerPrefix+name, values)
		}
	}
	x.placeholders.Delivered = true
	return nil
}

// writeHeader starts the client's response. header is the upstream's, after header_down.
func (x *exchange) writeHeader(w http.ResponseWriter, status int, header http.Header) {
	x.setAffinity()
	x.answer(status)
	ours := w.Header()
	delete(ours, "Server")
	via := append(slices.Clip(ours["Via"]), responseVia(x.final.Response))
	delete(ours, "Via") // so that there is usually nothing to merge with
	if h := x.Stock.Headers; h != nil && h.Response != nil {
		for name, values := range header { // with any hop-by-hop field that header_down set
			addValues(ours, name, values)
		}
	} else {
		copyEndToEnd(ours, header)
	}
	ours["Via"] = append(via, ours["Via"]...)
	w.WriteHeader(status)
}

func (x *exchange) setAffinity() {
	if !x.hasAffinity {
		x.hasAffinity = true
		x.run.SetAffinity(x.final, x.w)
	}
}

func isIncremental(header http.Header) bool {
	return header["Incremental"] != nil && caddyhttp.IsIncremental(header)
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
