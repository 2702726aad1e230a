// Package admin shows the running pools to an operator, and lets them drain and
// switch: through Caddy's admin API, a status page, a command and metrics.
package admin

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/deploy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

const root = "/resilient_proxy"

func init() {
	caddy.RegisterModule(API{})
}

// Pool is a running pool.
type Pool struct {
	deploy.Pool
	History *history.History
	Sites   []Site
}

// Site is where a pool is used.
type Site struct {
	Address string `json:"address"`
	// Path has the matchers that lead to it, the outermost first.
	Path string `json:"path,omitempty"`
}

// Status is a pool as the API shows it.
type Status struct {
	upstreams.PoolStatus
	history.Counts
	Sites []Site `json:"sites"`
	// Now is by the clock that its other times are.
	Now    time.Time            `json:"now"`
	Switch *deploy.SwitchStatus `json:"switch,omitempty"`
}

func (p Pool) status() Status {
	return Status{p.Status(), p.History.Counts(), append([]Site{}, p.Sites...), time.Now(), deploys().SwitchOf(p.Pool)}
}

// Caddy makes the admin modules again for each config, rejected
// ones too, so they keep nothing and look here on each request.
var (
	published atomic.Pointer[[]Pool]
	manager   atomic.Pointer[deploy.Manager]
)

func deploys() *deploy.Manager { return manager.Load() }

// Publish replaces the running pools, and their manager.
func Publish(pools []Pool, m *deploy.Manager) {
	manager.Store(m)
	slices.SortFunc(pools, func(a, b Pool) int { return cmp.Compare(a.Name, b.Name) })
	published.Store(&pools)
}

func allPools() []Pool { return *cmp.Or(published.Load(), new([]Pool)) }

// API is the part of the admin API under /resilient_proxy.
type API struct{}

// CaddyModule returns the Caddy module information.
func (API) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.resilient_proxy", New: func() caddy.Module { return new(API) }}
}

// Routes implements caddy.AdminRouter.
func (API) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		route(http.MethodGet, "/{$}", servePage),
		route(http.MethodGet, "/pools", listPools),
		route(http.MethodGet, "/pools/{pool}", showPool),
		route(http.MethodGet, "/pools/{pool}/ready", showReady),
		route(http.MethodGet, "/failures", listFailures),
		route(http.MethodGet, "/pools/{pool}/failures", listFailures),
		route(http.MethodPost, "/drain", drain, "upstream", "wait"),
		route(http.MethodPost, "/pools/{pool}/drain", drain, "upstream", "backend", "wait"),
		route(http.MethodPost, "/resume", resume, "upstream", "wait"),
		route(http.MethodPost, "/pools/{pool}/resume", resume, "upstream", "backend", "wait"),
		route(http.MethodGet, "/work", showWork, "upstream"),
		route(http.MethodGet, "/pools/{pool}/work", showWork, "upstream", "backend"),
		route(http.MethodPost, "/pools/{pool}/switch", switchPool, "backend", "over", "wait", "reset"),
	}
}

func route(method, pattern string, handle caddy.AdminHandlerFunc, parameters ...string) caddy.AdminRoute {
	return caddy.AdminRoute{Pattern: root + pattern, Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if r.Method != method && (r.Method != http.MethodHead || method != http.MethodGet) {
			w.Header().Set("Allow", method)
			return apiError(http.StatusMethodNotAllowed, "method not allowed: expected %s", method)
		}
		query, err := url.ParseQuery(r.URL.RawQuery)
		if err != nil {
			return apiError(http.StatusBadRequest, "malformed query: %v", err)
		}
		for name, values := range query {
			if !slices.Contains(parameters, name) {
				return apiError(http.StatusBadRequest, "unknown parameter %q", name)
			} else if len(values) > 1 || values[0] == "" {
				return apiError(http.StatusBadRequest, "parameter %q: expected one value", name)
			}
		}
		return handle(w, r)
	})}
}

func apiError(status int, format string, args ...any) error {
	return caddy.APIError{HTTPStatus: status, Err: fmt.Errorf(format, args...)}
}

func respond[T Status | []Status | []history.Failure | readiness | drainStatus | switchResult](w http.ResponseWriter, status int, body T) error {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // it fails only if the client has gone
	return nil
}

// poolsIn returns the pool that the path names, or all if it names none.
func poolsIn(r *http.Request) ([]Pool, error) {
	pools, name := allPools(), r.PathValue("pool")
	if name == "" {
		return pools, nil
	}
	at := slices.IndexFunc(pools, func(p Pool) bool { return p.Name == name })
	if at < 0 {
		return nil, apiError(http.StatusNotFound, "unknown pool %q", name)
	}
	return pools[at : at+1], nil
}

func listPools(w http.ResponseWriter, _ *http.Request) error {
	statuses := []Status{}
	for _, p := range allPools() {
		statuses = append(statuses, p.status())
	}
	return respond(w, http.StatusOK, statuses)
}

func showPool(w http.ResponseWriter, r *http.Request) error {
	pools, err := poolsIn(r)
	if err != nil {
		return err
	}
	return respond(w, http.StatusOK, pools[0].status())
}

func listFailures(w http.ResponseWriter, r *http.Request) error {
	pools, err := poolsIn(r)
	if err != nil {
		return err
	}
	failures := []history.Failure{}
	for _, p := range pools {
		failures = append(failures, p.History.Failures()...)
	}
	slices.SortStableFunc(failures, func(a, b history.Failure) int { return a.At.Compare(b.At) })
	return respond(w, http.StatusOK, failures[max(0, len(failures)-history.KeptFailures):])
}

type readiness struct {
	Ready bool `json:"ready"`
}

func showReady(w http.ResponseWriter, r *http.Request) error {
	pools, err := poolsIn(r)
	if err != nil {
		return err
	}
	if !pools[0].Ready() {
		return respond(w, http.StatusServiceUnavailable, readiness{false})
	}
	return respond(w, http.StatusOK, readiness{true})
}

var _ caddy.AdminRouter = API{}
