package resilientproxy

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/healthcheck"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/proxy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// Backend is a named group of upstreams. What it does not set comes from its handler.
type Backend struct {
	upstreams.Backend

	// The transport to use in place of the handler's.
	TransportRaw json.RawMessage `json:"transport,omitempty" caddy:"namespace=http.reverse_proxy.transport inline_key=protocol"`

	// Changes to the request's header, made after the handler's.
	RequestHeaders *headers.HeaderOps `json:"request_headers,omitempty"`

	// Options of the active and readiness checks, each in place of the handler's.
	HealthChecks *healthcheck.Config `json:"health_checks,omitempty"`
}

func groups(backends []*Backend) []*upstreams.Backend {
	all := make([]*upstreams.Backend, len(backends))
	for i, b := range backends {
		if b != nil {
			all[i] = &b.Backend
		}
	}
	return all
}

func (b *Backend) validate(pool *healthcheck.Config) error {
	if b.HealthChecks == nil {
		return nil
	}
	if b.HealthChecks.Passive != nil {
		return fmt.Errorf("backend %q: expected passive checks to be set for the whole pool", b.Name)
	}
	if err := pool.With(b.HealthChecks).Validate(); err != nil {
		return fmt.Errorf("backend %q: %w", b.Name, err)
	}
	return nil
}

// provisionBackend sets up what b has of its own, and then its upstreams.
func (s *handlerState) provisionBackend(ctx caddy.Context, b *Backend, pool *healthcheck.Config) (err error) {
	client := s.proxy.Client
	if b.TransportRaw != nil {
		client, err = s.newClient(ctx, &reverseproxy.Handler{TransportRaw: b.TransportRaw})
		if err != nil {
			return err
		}
	}
	if b.TransportRaw != nil || b.RequestHeaders != nil {
		if s.proxy.Backends == nil {
			s.proxy.Backends = make(map[string]*proxy.Forwarding)
		}
		s.proxy.Backends[b.Name] = &proxy.Forwarding{Client: client, RequestOps: []*headers.HeaderOps{b.RequestHeaders}}
		ops, _ := json.Marshal(b.RequestHeaders) // plain data
		s.pool.Settings += fmt.Sprintf(" %q %s %s", b.Name, client.Settings, ops)
	}
	if b.TransportRaw != nil || b.RequestHeaders != nil || b.HealthChecks != nil {
		b.Probing = new(hosts.Probing)
		if err := s.provisionProbes(ctx, pool.With(b.HealthChecks), client, b.Probing); err != nil {
			return err
		}
	}
	return b.Provision(ctx, client)
}

func (s *handlerState) newClient(ctx caddy.Context, from *reverseproxy.Handler) (*transport.Client, error) {
	client, err := transport.NewClient(ctx, from)
	if err != nil {
		return nil, fmt.Errorf("transport: %w", err)
	}
	client.HidesFaults, s.clients = s.pool.HidesFaults, append(s.clients, client)
	return client, nil
}

// provisionProbes fills in a backend's Probing, or the pool's for nil.
func (s *handlerState) provisionProbes(ctx caddy.Context, health *healthcheck.Config, client *transport.Client, own *hosts.Probing) (err error) {
	s.probes[own], err = health.Provision(ctx, client)
	*cmp.Or(own, &s.pool.Probing) = s.probes[own].Probing(client)
	if health.Idle() && (own != nil || slices.ContainsFunc(s.backends, func(b *Backend) bool { return b.HealthChecks == nil })) {
		s.proxy.Logger.Warn("the health_* options have no effect without health_check, health_uri or health_port")
	}
	return err
}
