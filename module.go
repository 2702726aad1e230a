// Package resilientproxy is a Caddy module: a reverse proxy that
// takes reverse_proxy's config and keeps backend failures from its clients.
package resilientproxy

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"unicode"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/failopen"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/healthcheck"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/proxy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/overload"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

func init() {
	caddy.RegisterModule(Handler{})
}

// Stock is reverse_proxy's fields, without its methods.
type Stock reverseproxy.Handler

// Handler is a reverse proxy that retries, checks health, fails over and fails
// open. It takes every field of reverse_proxy, and sets the same placeholders.
// It also sets `{http.resilient_proxy.attempts}`: each attempt's upstream,
// outcome and time, and why no more were made.
type Handler struct {
	Stock

	// The pool's name in the admin API, logs and metrics. Handlers may share
	// one only if they are identical. Default: derived from the first upstream
	Name string `json:"name,omitempty"`

	// Named groups of upstreams. Those at the top level form the backend "default".
	Backends []*Backend `json:"backends,omitempty"`

	// When a request may leave the backend that it drew. Default: never
	Failover *upstreams.Failover `json:"failover,omitempty"`

	// As in reverse_proxy. The default policy is "adaptive".
	LoadBalancing *LoadBalancing `json:"load_balancing,omitempty"`

	// Which attempts are retried, and at what cost.
	Retry *retries.Config `json:"retry,omitempty"`

	// As in reverse_proxy, with more types of probe, and readiness.
	HealthChecks *healthcheck.Config `json:"health_checks,omitempty"`

	// Use upstreams that failed their checks, rather than none. Default: off
	FailOpen *failopen.Policy `json:"fail_open,omitempty"`

	// Set aside an upstream that fails where its peers succeed. Default: true
	OutlierEjection *bool `json:"outlier_ejection,omitempty"`

	// Raise a recovered or new upstream's share from 10% to full over this time. Default: off
	SlowStart caddy.Duration `json:"slow_start,omitempty"`

	// How long into an outage requests wait for a backend's return, or 0 for not at all. Default: 10s for
	// a backend that has answered before, unless try_duration is set or the error routes have a proxy
	Hold *caddy.Duration `json:"hold,omitempty"`

	// Learn how many requests each upstream can work on, and queue the rest. Default: off
	AdaptiveLimit *overload.Policy `json:"adaptive_limit,omitempty"`

	// The most requests that each upstream may have at once, unless it or its backend says otherwise. Default: no limit
	MaxRequests int `json:"max_requests,omitempty"`

	// The status for each type of the proxy's own errors, where the default will not do.
	ErrorStatus map[outcome.Type]int `json:"error_status,omitempty"`

	app   *App
	state *handlerState
}

// LoadBalancing is reverse_proxy's, except that it tells 0 retries from the default.
type LoadBalancing struct {
	reverseproxy.LoadBalancing

	// How many retries of any kind to allow. Default: a request that was not sent may try
	// every upstream not known to be down, and a sent one is repeated once, or until try_duration ends
	Retries *int `json:"retries,omitempty"`
}

func (lb *LoadBalancing) hidesFaults() bool { return lb.Retries == nil || *lb.Retries > 0 }

// CaddyModule returns the Caddy module information.
func (Handler) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.handlers.resilient_proxy",
		New: func() caddy.Module { return new(Handler) },
	}
}

// Provision loads the handler's modules. It sends nothing and
// touches no running state, since the config may yet be rejected.
func (h *Handler) Provision(ctx caddy.Context) error {
	if err := h.validate(); err != nil {
		return err
	}
	app, err := ctx.App(appName)
	if err != nil {
		return err
	}
	h.app = app.(*App)
	config, err := json.Marshal(h) // now, since loading a module erases its JSON
	if err != nil {
		return err
	}
	var isNew bool
	h.state, isNew, err = h.app.stateFor(string(config), h.Name)
	if !isNew {
		return err
	}
	return h.state.provision(ctx, h)
}

// ServeHTTP proxies the request.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	h.app.bind()
	return h.state.proxy.ServeHTTP(w, r, next)
}

// allBackends has the top-level upstreams first.
func (h *Handler) allBackends() []*Backend {
	if len(h.Backends) > 0 && len(h.Upstreams) == 0 && h.DynamicUpstreamsRaw == nil {
		return h.Backends
	}
	implicit := &Backend{Name: upstreams.DefaultBackend, Implicit: true, Upstreams: h.Upstreams, DynamicUpstreamsRaw: h.DynamicUpstreamsRaw}
	return append([]*Backend{implicit}, h.Backends...)
}

// validate serves both forms of config. Each message starts with the subdirective at fault.
func (h *Handler) validate() error {
	lb := cmp.Or(h.LoadBalancing, new(LoadBalancing))
	switch {
	case h.Name == "." || h.Name == ".." || strings.ContainsFunc(h.Name, func(r rune) bool { return r == '/' || !unicode.IsPrint(r) }):
		return fmt.Errorf("name: expected printable text that can be one part of a URL path, got %q", h.Name)
	case lb.Retries != nil && *lb.Retries < 0:
		return fmt.Errorf("lb_retries: expected 0 or more, got %d", *lb.Retries)
	case lb.TryDuration < 0:
		return errors.New("lb_try_duration: expected a positive duration")
	case lb.TryInterval < 0:
		return errors.New("lb_try_interval: expected a positive duration")
	case h.Hold != nil && *h.Hold < 0:
		return errors.New("hold: expected a positive duration or off")
	case h.Hold != nil && *h.Hold > 0 && lb.TryDuration > 0:
		return errors.New("hold: expected either hold or lb_try_duration, which replaces it, not both")
	case h.Hold != nil && *h.Hold > 0 && !lb.hidesFaults():
		return errors.New("hold: expected either hold or lb_retries 0, which turns it off, not both")
	case h.MaxRequests < 0:
		return fmt.Errorf("max_requests: expected 0 or more, got %d", h.MaxRequests)
	case h.MaxRequests > 0 && h.HealthChecks != nil && h.HealthChecks.Passive != nil && h.HealthChecks.Passive.UnhealthyRequestCount > 0:
		return errors.New("max_requests: expected either max_requests or unhealthy_request_count, which means the same, not both")
	case h.SlowStart < 0:
		return errors.New("slow_start: expected a positive duration")
	case h.ProxyStatusName != "" && proxy.CheckStatusName(h.ProxyStatusName) != nil:
		return fmt.Errorf("proxy_status_name: expected printable ASCII, got %q", h.ProxyStatusName)
	}
	for errorType, status := range h.ErrorStatus {
		if err := checkErrorStatus(errorType, status); err != nil {
			return err
		}
	}
	err := cmp.Or(upstreams.ValidateBackends(groups(h.allBackends())), h.Retry.Validate(), h.HealthChecks.Validate(), h.FailOpen.Validate(), h.AdaptiveLimit.Validate())
	for i := 0; err == nil && i < len(h.Backends); i++ {
		err = h.Backends[i].validate(h.HealthChecks)
	}
	return err
}

func checkErrorStatus(errorType outcome.Type, status int) error {
	if errorType.Status() == 0 {
		return fmt.Errorf("error_status: expected one of the error types %v, got %q", outcome.Types(), errorType)
	}
	if status < 200 || status > 599 {
		return fmt.Errorf("error_status: expected a status from 200 to 599, got %d", status)
	}
	return nil
}

var (
	_ caddy.Provisioner           = (*Handler)(nil)
	_ caddyhttp.MiddlewareHandler = (*Handler)(nil)
)
