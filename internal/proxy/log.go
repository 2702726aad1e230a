package proxy

import (
	"io"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
)

const attemptsLogField = "resilient_proxy_attempts"

// logAttempts adds the trail of a request that failed or was retried to its access log entry.
func (x *exchange) logAttempts() {
	if !x.run.Eventful() {
		return
	}
	if extra, ok := x.in.Context().Value(caddyhttp.ExtraLogFieldsCtxKey).(*caddyhttp.ExtraLogFields); ok {
		extra.Set(zap.String(attemptsLogField, x.run.String()))
	}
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
