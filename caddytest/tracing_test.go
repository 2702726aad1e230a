package caddytest

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"slices"
	"testing"

	collector "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"
)

func attributesOf(span *tracepb.Span) (text string) {
	for _, a := range span.Attributes {
		text += fmt.Sprintf("%s=%s ", a.Key, cmp.Or(a.Value.GetStringValue(), fmt.Sprint(a.Value.GetIntValue())))
	}
	return text
}

func TestEachAttemptIsASpanThatItsUpstreamContinues(t *testing.T) {
	forEach(t, []transport{inline, overH2}, func(t *testing.T, tr transport) {
		spans, parents := make(chan *tracepb.Span, 100), make(chan string, 100)
		otlp := newUpstream(t, "").does(func(_ http.ResponseWriter, r *http.Request) {
			var export collector.ExportTraceServiceRequest
			check(proto.Unmarshal(must(io.ReadAll(r.Body)), &export))
			for _, scope := range export.ResourceSpans[0].ScopeSpans {
				for _, span := range scope.Spans {
					spans <- span
				}
			}
		})
		telling := func(then http.HandlerFunc) http.HandlerFunc {
			return func(w http.ResponseWriter, r *http.Request) {
				parents <- r.Header.Get("Traceparent")
				then(w, r)
			}
		}
		a := tr.upstream(t, "A").does(telling(answers(503, ""))).on("/cut", func(w http.ResponseWriter, r *http.Request) {
			cutsShort(w, r)
			check(http.NewResponseController(w).Flush())
		})
		b := tr.upstream(t, "B").does(telling(answers(200, "B")))
		c := newCaddy(t)
		c.env = []string{"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + otlp.address, "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf", "OTEL_BSP_SCHEDULE_DELAY=10"}
		c.start("@traced not path /plain\ntracing @traced\nresilient_proxy %s {\nname shop\nbackup %s\n%s\n}", a, b, tr)

		c.get("/items?key=hunter2").expect(t, 200, "B")
		all := []*tracepb.Span{receive(t, spans), receive(t, spans), receive(t, spans)}
		slices.SortFunc(all, func(a, b *tracepb.Span) int { return cmp.Compare(a.StartTimeUnixNano, b.StartTimeUnixNano) })
		for _, span := range all[1:] {
			equal(t, "name and kind", fmt.Sprint(span.Name, " ", span.Kind), "GET SPAN_KIND_CLIENT")
			equal(t, "parent", string(span.ParentSpanId), string(all[0].SpanId))
			equal(t, "the upstream's context", receive(t, parents), fmt.Sprintf("00-%x-%x-01", span.TraceId, span.SpanId))
			contains(t, attributesOf(span), "http.request.method=GET", "/items ", "server.address=127.0.0.1", "resilient_proxy.pool=shop")
		}
		contains(t, attributesOf(all[1]), "server.port="+portOf(a.address), "http.response.status_code=503", "error.type=503", "resilient_proxy.outcome=503")
		contains(t, attributesOf(all[2]), "resilient_proxy.upstream="+b.address, "http.request.resend_count=1", "resilient_proxy.backend=backup")
		equal(t, "statuses", fmt.Sprint(all[1].Status.Code, all[2].Status.Code), "STATUS_CODE_ERROR STATUS_CODE_UNSET")
		equal(t, "the first ends before the second", all[1].EndTimeUnixNano <= all[2].StartTimeUnixNano, true)

		c.get("/plain").expect(t, 200)
		equal(t, "a context without tracing", receive(t, parents)+receive(t, parents), "")

		c.do("PAY", "/cut", "")
		span := receive(t, spans)
		for span.Kind != tracepb.Span_SPAN_KIND_CLIENT {
			span = receive(t, spans)
		}
		contains(t, attributesOf(span), "error.type=cut_response", "http.request.method=_OTHER", "http.request.method_original=PAY")
	})
}
