package proxy

import (
	"cmp"
	"io"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
)

// logAttempts adds the request's upstream and any wait to its access log entry, and its trail if it failed or was retried.
func (x *exchange) logAttempts() {
	ctx := x.in.Context()
	if server, _ := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server); !x.run.Eventful() && (server == nil || server.Logs == nil) {
		return
	}
	extra, ok := ctx.Value(caddyhttp.ExtraLogFieldsCtxKey).(*caddyhttp.ExtraLogFields)
	if !ok {
		return
	}
	if a := cmp.Or(x.final, x.run.Last()); a != nil {
		extra.Set(zap.String("resilient_proxy_upstream", a.Lease.Host.Address))
	}
	if waited := x.run.Waited(); waited > 0 {
		extra.Set(zap.Duration("resilient_proxy_wait", waited))
	}
	if x.run.Eventful() {
		extra.Set(zap.String("resilient_proxy_attempts", x.run.String()))
	}
}

// logCut is stock's warning, without the request's query and header.
func (x *exchange) logCut(err error) {
	r := *x.in
	r.Header, r.RequestURI = nil, x.original().URL.EscapedPath()
	x.Logger.Warn("aborting with incomplete response", zap.String("upstream", x.run.Last().Lease.Host.Address), zap.Duration("duration", time.Since(x.ending.start)),
		zap.Object("request", caddyhttp.LoggableHTTPRequest{Request: &r}), zap.String("error", outcome.Brief(err)))
}

// Log implements retries.Sender, with the debug line that stock writes.
func (x *exchange) Log(a *retries.Attempt) {
	if !x.debug {
		return
	}
	server, _ := x.in.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	credentials := server != nil && server.Logs != nil && server.Logs.ShouldLogCredentials
	fields := []zap.Field{
		zap.String("upstream", a.Lease.Host.Address),
		zap.Duration("duration", a.Took),
		zap.Object("request", caddyhttp.LoggableHTTPRequest{Request: a.Request, ShouldLogCredentials: credentials}),
	}
	if a.Err != nil {
		fields = append(fields, zap.String("error", a.Err.Error()))
	} else {
		fields = append(fields,
			zap.Object("headers", caddyhttp.LoggableHTTPHeader{Header: a.Response.Header, ShouldLogCredentials: credentials}),
			zap.Int("status", a.Response.StatusCode))
	}
	x.Logger.Debug("upstream roundtrip", fields...)
}

// loggedWriter is verbose_logs.
type loggedWriter struct {
	io.Writer
	logger *zap.Logger
}

func (l loggedWriter) Write(p []byte) (int, error) {
	n, err := l.Writer.Write(p)
	l.logger.Debug("wrote to downstream", zap.Int("read", len(p)), zap.Int("written", n), zap.Error(err))
	return n, err
}
