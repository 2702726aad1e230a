package proxy

import (
	"crypto/rand"
	"encoding/base64"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"golang.org/x/net/http/httpguts"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
)

// HTTP/3 does not say that a GET has no body. net/http waits this long to see.
const emptyBodyPatience = 200 * time.Millisecond

// prepare makes x.out, the request that every attempt starts from.
// It shares the client's URL and header values, so those are only ever replaced.
func (x *exchange) prepare() *outcome.Error {
	in, out := x.in, &x.out
	header := out.Header
	*out = *in
	out.Body, out.Close, out.Trailer = nil, false, in.Trailer.Clone()
	rewrite := x.Stock.Rewrite
	if rewrite != nil || in.URL.Scheme != "" || in.URL.Host != "" {
		target := *in.URL
		target.Scheme, target.Host = "", "" // a client must not choose where we dial
		out.URL = &target
	}
	hasBody := in.Body != nil && (in.ContentLength != 0 || len(in.Trailer) > 0)
	if rewrite != nil && rewrite.Rewrite(out, x.repl) && (rewrite.Method == http.MethodGet || rewrite.Method == http.MethodHead) {
		hasBody = false // it is left for later handlers, as forward_auth needs
	}
	x.prepareHeader(header)
	if x.connected || !hasBody {
		out.ContentLength, out.TransferEncoding, out.Trailer = 0, nil, nil
		return nil
	}
	return x.prepareBody()
}

func (x *exchange) prepareHeader(header http.Header) {
	in := x.in
	x.out.Header = header
	copyEndToEnd(header, in.Header)
	if httpguts.HeaderValuesContainsToken(in.Header["Te"], "trailers") {
		header["Te"] = []string{"trailers"}
	}
	upgrade := http1.UpgradeType(in.Header)
	if in.Method == http.MethodConnect && (in.ProtoMajor == 2 && in.Header.Get(":protocol") == "websocket" || in.ProtoMajor == 3 && in.Proto == "websocket") {
		var key [16]byte
		_, _ = rand.Read(key[:]) // never fails
		delete(header, ":protocol")
		header["Sec-Websocket-Key"] = []string{base64.StdEncoding.EncodeToString(key[:])}
		x.connected, x.out.Method, upgrade = true, http.MethodGet, "websocket"
	}
	if upgrade != "" {
		x.run.Upgrade = true
		header["Connection"], header["Upgrade"] = []string{"Upgrade"}, []string{upgrade}
	}
	if in.TLS != nil && !in.TLS.HandshakeComplete {
		header["Early-Data"] = []string{"1"} // RFC 8470
	}
	x.addForwarded(header)
	x.values[3] = via(in.ProtoMajor, in.ProtoMinor)
	addValues(header, "Via", x.values[3:4:4])
	if !x.changesHeaders {
		finishHeader(header)
	}
}

// finishHeader makes the changes that come after header_up.
func finishHeader(header http.Header) {
	if _, ok := header["User-Agent"]; !ok {
		header["User-Agent"] = []string{""} // or net/http would send its own
	}
	if http1.UpgradeType(header) != "" {
		spellWebSocketHeaders(header)
	}
}

func (x *exchange) prepareBody() *outcome.Error {
	out := &x.out
	incremental := caddyhttp.IsIncremental(out.Header)
	if incremental && x.mustBuffer(out, x.buffersByDefault) {
		return refuseIncremental()
	}
	sendsTrailer := len(out.Trailer) > 0 && !x.needsLength
	if sendsTrailer {
		out.ContentLength = -1
	}
	x.body = x.Retries.NewBody(x.in, out.ContentLength, &x.smallBody)
	switch {
	case out.ContentLength < 0 && len(out.TransferEncoding) == 0 && !sendsTrailer && usuallyLacksBody(out.Method) &&
		x.body.EndsEmpty(emptyBodyPatience):
		x.body, out.ContentLength = nil, 0
		return nil
	case incremental:
	case x.requestBuffers != 0:
		if length, trailer, whole := x.body.Buffer(x.requestBuffers); whole && (len(trailer) == 0 || x.needsLength) {
			out.ContentLength, out.TransferEncoding = length, nil
			out.Header["Content-Length"] = []string{strconv.FormatInt(length, 10)}
		} else if whole {
			out.Trailer = trailer.Clone()
		}
	}
	if err := x.body.State().Err; err != nil {
		return outcome.Invalid(err)
	}
	if out.ContentLength < 0 {
		delete(out.Header, "Content-Length")
	} else if out.ContentLength == 0 {
		x.body.Release(0)
		x.body = nil
	}
	return nil
}

// mustBuffer reports whether the request's content cannot be forwarded as it comes.
func (x *exchange) mustBuffer(req *http.Request, ignoreBuffers bool) bool {
	hasContent := req.ContentLength > 0 || req.ContentLength < 0 && !usuallyLacksBody(req.Method) && req.Method != http.MethodConnect
	return hasContent && (x.requestBuffers != 0 && !ignoreBuffers || req.ContentLength < 0 && x.needsLength)
}

func refuseIncremental() *outcome.Error {
	return &outcome.Error{Class: outcome.BadRequest, Type: outcome.IncrementalRefused, Err: errors.New("refusing to forward the message incrementally")}
}

func usuallyLacksBody(method string) bool {
	return slices.Contains([]string{"GET", "HEAD", "DELETE", "OPTIONS", "TRACE", "PROPFIND", "SEARCH"}, method)
}

func expectsContinue(r *http.Request) bool {
	return httpguts.HeaderValuesContainsToken(r.Header["Expect"], "100-continue")
}

// Prepare implements retries.Sender. It applies header_up afresh for each attempt.
func (x *exchange) Prepare(a *retries.Attempt) (retries.Trip, *outcome.Error) {
	if x.final != nil { // this may be its rescue, which goOn does not see
		x.placeholders.ForgetResult()
	}
	x.placeholders.DescribeStart(a)
	a.Request = &x.out
	to := x.forwarding(a.Lease)
	traced := x.tracing.parent.IsRecording()
	if x.changesHeaders || x.resumed != nil || traced {
		a.Request = new(x.out)
		a.Request.Header = x.out.Header.Clone()
		if traced {
			x.startSpan(a, to.Client.UsesTLS(a.Lease.Host.Endpoint))
		}
		for _, ops := range to.RequestOps {
			ops.ApplyToRequest(a.Request)
		}
		finishHeader(a.Request.Header)
		if x.resumed != nil {
			x.resumed.askFor(a.Request.Header)
		}
		if caddyhttp.IsIncremental(a.Request.Header) && !caddyhttp.IsIncremental(x.out.Header) && x.mustBuffer(a.Request, false) {
			return nil, refuseIncremental()
		}
	}
	if err := http1.Validate(a.Request); err != nil {
		return nil, outcome.Invalid(err)
	}
	trip := x.trip
	if trip.Client != nil {
		trip = new(transport.Trip)
	}
	trip.Client, trip.Endpoint, trip.Request, trip.Fresh, trip.Interim = to.Client, a.Lease.Host.Endpoint, a.Request, a.Fresh, x
	trip.LazyCancel = x.Retries.Timeout == 0 && x.Retries.Hedge == nil
	trip.Careful = x.Client.HidesFaults && !conditions.IsSafe(a.Request.Method)
	if x.body != nil {
		trip.Body = x.body
	}
	return trip, nil
}

// Describe implements retries.Sender.
func (x *exchange) Describe(a *retries.Attempt) *http.Request { return x.placeholders.For(a) }
