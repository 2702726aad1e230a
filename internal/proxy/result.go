package proxy

import (
	"cmp"
	"net/http"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/stats"
)

const maxShownText = 256

// ending is what the client has got so far.
type ending struct {
	start      time.Time
	answeredAt time.Time // of the response that it is getting, once that has started
	status     int
	failure    *outcome.Error // the proxy's own
	cut, left  bool           // during the response
	counted    bool
}

// answer notes the start of the client's response.
func (x *exchange) answer(status int) {
	x.ending.status = status
	x.ending.answeredAt, _ = x.run.Last().Ended() // which may be after the one whose response was kept
}

func (x *exchange) result() (_ stats.Result, problem string) {
	switch e := &x.ending; {
	case e.cut:
		return stats.Failed, string(outcome.CutResponse)
	case e.left:
		return stats.Left, ""
	case e.failure == nil && x.final != nil && e.status < http.StatusInternalServerError && conditions.GRPCUnavailable(x.final.Response):
		return stats.Failed, "grpc_unavailable"
	case e.failure == nil && (e.status >= http.StatusInternalServerError || e.status == 0): // 0 is a panic
		return stats.Failed, ""
	case e.failure == nil:
		return stats.Served, ""
	case e.failure.Class == outcome.Canceled && x.run.KeptWaiting():
		return stats.Failed, "client_gave_up"
	case e.failure.Class == outcome.Canceled, e.failure.Class == outcome.BadRequest && x.in.Context().Err() != nil:
		return stats.Left, ""
	case e.failure.Class == outcome.BadRequest && e.status < http.StatusInternalServerError: // the right answer, as an app's 4xx is
		return stats.Served, ""
	}
	return stats.Failed, string(x.ending.failure.Type)
}

// count adds the request to its pool's results, once.
func (x *exchange) count() {
	e := &x.ending
	if e.counted {
		return
	}
	e.counted = true
	now, means := time.Now(), ""
	wait := cmp.Or(e.answeredAt, now).Sub(e.start)
	result, problem := x.result()
	if result == stats.Served && e.failure == nil {
		if means = x.run.Means(x.final); means != "" {
			result = stats.Rescued
		}
	}
	x.History.NoteResult(result, means, wait, now)
	if result == stats.Failed {
		r := x.original()
		x.History.NoteFailure(history.Failure{
			At: now, Pool: x.Pool.Name, Method: shortened(r.Method), Path: shortened(r.URL.EscapedPath()), Status: e.status, Error: problem,
			WaitMillis: wait.Milliseconds(), Trail: x.run.String(), Hint: x.run.Hint(e.failure),
		})
	}
}

// original is the request before any rewrite.
func (x *exchange) original() http.Request {
	if r, ok := x.in.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request); ok {
		return r
	}
	return *x.in
}

// shortened also lets go of the request's memory.
func shortened(text string) string {
	if len(text) > maxShownText {
		return text[:maxShownText] + "…"
	}
	return strings.Clone(text)
}
