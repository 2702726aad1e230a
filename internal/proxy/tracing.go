package proxy

import (
	"cmp"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/contrib/propagators/autoprop"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
)

const instrumentation = "github.com/caddyresilientproxy/caddy-resilient-proxy"

// propagator is the one that Caddy's tracing uses.
var propagator = sync.OnceValue(func() propagation.TextMapPropagator { return autoprop.NewTextMapPropagator() })

var knownMethods = []string{"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"}

// tracing is a request's span, and those of its attempts that are open.
type tracing struct {
	parent trace.Span
	spans  []attemptSpan
}

type attemptSpan struct {
	trace.Span
	attempt *retries.Attempt
}

// startSpan follows OpenTelemetry's conventions for an HTTP client, and puts the span's context in the attempt's own header.
func (x *exchange) startSpan(a *retries.Attempt, secure bool) {
	x.endSpans(nil)
	endpoint, name, method := a.Lease.Host.Endpoint, a.Request.Method, a.Request.Method
	target := url.URL{Scheme: "http", Host: endpoint.URLHost(), Path: a.Request.URL.Path, RawPath: a.Request.URL.RawPath} // a query may hold secrets
	if secure {
		target.Scheme = "https"
	}
	var attributes []attribute.KeyValue
	if !slices.Contains(knownMethods, method) {
		attributes = append(attributes, attribute.String("http.request.method_original", method))
		name, method = "HTTP", "_OTHER"
	}
	attributes = append(attributes,
		attribute.String("http.request.method", method), attribute.String("url.full", target.String()), attribute.String("server.address", cmp.Or(endpoint.Host, "localhost")),
		attribute.String("resilient_proxy.pool", x.Pool.Name), attribute.String("resilient_proxy.backend", a.Lease.Backend()),
		attribute.String("resilient_proxy.upstream", a.Lease.Host.Address))
	if port, _ := strconv.Atoi(endpoint.Port); port != 0 {
		attributes = append(attributes, attribute.Int("server.port", port))
	}
	if n := x.run.Retries(); n > 0 {
		attributes = append(attributes, attribute.Int("http.request.resend_count", n))
	}
	ctx, span := x.tracing.parent.TracerProvider().Tracer(instrumentation).Start(x.in.Context(), name, trace.WithSpanKind(trace.SpanKindClient), trace.WithAttributes(attributes...))
	propagator().Inject(ctx, propagation.HeaderCarrier(a.Request.Header))
	x.tracing.spans = append(x.tracing.spans, attemptSpan{span, a})
}

// endSpans ends those of the attempts that have ended. The delivered one's, if that is not nil, lasts until now.
func (x *exchange) endSpans(delivered *retries.Attempt) {
	x.tracing.spans = slices.DeleteFunc(x.tracing.spans, func(s attemptSpan) bool {
		at, ended := s.attempt.Ended()
		if s.attempt == delivered {
			at = time.Now()
		}
		if ended {
			s.describe()
			s.End(trace.WithTimestamp(at))
		}
		return ended
	})
}

func (s attemptSpan) describe() {
	a, result := s.attempt, s.attempt.Outcome()
	s.SetAttributes(attribute.String("resilient_proxy.outcome", result))
	failed := a.Err != nil && (a.Lease.Unanswered || a.Err.Class != outcome.Canceled && a.Err.Class != outcome.Overtaken)
	if res := a.Response; res != nil {
		version := strings.TrimSuffix(fmt.Sprintf("%d.%d", res.ProtoMajor, res.ProtoMinor), ".0")
		if version == "1" {
			version = "1.0"
		}
		s.SetAttributes(attribute.Int("http.response.status_code", res.StatusCode), attribute.String("network.protocol.version", version))
		failed = res.StatusCode >= http.StatusBadRequest || result != strconv.Itoa(res.StatusCode)
	}
	if failed {
		s.SetAttributes(attribute.String("error.type", result))
		s.SetStatus(codes.Error, "")
	}
}
