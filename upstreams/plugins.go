package upstreams

import (
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"
)

// LogPanic is deferred to stop a panic in another module's code. We call
// that code from timers too, where no server is above it to keep the process alive.
func LogPanic(logger *zap.Logger, module string) {
	if p := recover(); p != nil {
		logger.Error(module+" panicked", zap.Any("error", p), zap.Stack("stack"))
	}
}

// guardedSelector chooses nothing if its selector panics.
type guardedSelector struct {
	selector reverseproxy.Selector
	logger   *zap.Logger
}

func (g guardedSelector) Select(pool reverseproxy.UpstreamPool, r *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	defer LogPanic(g.logger, "the selection policy")
	return g.selector.Select(pool, r, w)
}

// GuardBreaker returns a breaker that lets requests through if the given one panics.
func GuardBreaker(breaker reverseproxy.CircuitBreaker, logger *zap.Logger) reverseproxy.CircuitBreaker {
	return guardedBreaker{breaker, logger}
}

type guardedBreaker struct {
	reverseproxy.CircuitBreaker
	logger *zap.Logger
}

func (g guardedBreaker) OK() (ok bool) {
	defer LogPanic(g.logger, "the circuit breaker")
	ok = true
	return g.CircuitBreaker.OK()
}
