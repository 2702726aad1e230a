// Package healthcheck probes upstreams for liveness and readiness, in rounds,
// and hands the results to their pool.
package healthcheck

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
)

// The types of liveness check.
const (
	Connect = "connect"
	TLS     = "tls"
	HTTP    = "http"
	GRPC    = "grpc"
)

// Types and Schemes are the values of Active.Type and Active.Scheme.
var (
	Types   = []string{Connect, TLS, HTTP, GRPC}
	Schemes = []string{"http", "https"}
)

// Config is a handler's health checks.
type Config struct {
	// Liveness probes, sent on a timer.
	Active *Active `json:"active,omitempty"`

	// Checks on proxied requests, as in reverse_proxy.
	Passive *reverseproxy.PassiveHealthChecks `json:"passive,omitempty"`

	// How an upstream that is alive says that it wants no new requests.
	Readiness *Readiness `json:"readiness,omitempty"`
}

// Active is reverse_proxy's active health checks, with more types of probe.
type Active struct {
	reverseproxy.ActiveHealthChecks

	// "connect", "tls", "http" or "grpc". The first two default to a 2s
	// interval and a 1s timeout. Default: "http" if uri or port is set
	Type string `json:"type,omitempty"`

	// The service that a grpc probe asks about. Default: the whole server
	GRPCService string `json:"grpc_service,omitempty"`

	// "http" or "https". Default: the same as the traffic
	Scheme string `json:"scheme,omitempty"`
}

// Readiness is checked apart from liveness.
type Readiness struct {
	// Asked with the liveness probe's port, headers and timeout.
	// 2xx is ready, 503 is not ready, and anything else is a failed check.
	URI string `json:"uri,omitempty"`

	// How often to ask. Default: 1s
	Interval caddy.Duration `json:"interval,omitempty"`

	// Obey the Upstream-State response header.
	Header bool `json:"header,omitempty"`
}

func (c *Config) active() *Active       { return cmp.Or(c.Active, new(Active)) }
func (c *Config) readiness() *Readiness { return cmp.Or(c.Readiness, new(Readiness)) }

// ObeysHeader reports whether ready_header is on.
func (c *Config) ObeysHeader() bool { return c.readiness().Header }

func (a *Active) kind() string {
	if a.Type == "" && a.IsEnabled() {
		return HTTP
	}
	return a.Type
}

func (a *Active) asksHTTP() bool {
	return a.URI != "" || a.Path != "" || a.Method != "" || a.Body != "" || a.ExpectStatus != 0 || a.ExpectBody != "" || a.FollowRedirects
}

// Idle reports whether there are health_* options but no probe for them to apply to.
// Stock accepts that, so it cannot be an error.
func (c *Config) Idle() bool {
	return c.Active != nil && c.Active.kind() == "" && c.readiness().URI == ""
}

// Validate checks the options, each alone and all together. A nil *Config is valid.
func (c *Config) Validate() error {
	if c == nil {
		return nil
	}
	a, r := c.active(), c.readiness()
	switch {
	case a.Type != "" && !slices.Contains(Types, a.Type):
		return fmt.Errorf("health_check: expected one of %s, got %q", strings.Join(Types, ", "), a.Type)
	case a.Scheme != "" && !slices.Contains(Schemes, a.Scheme):
		return fmt.Errorf("health_scheme: expected http or https, got %q", a.Scheme)
	case a.Scheme != "" && c.Idle():
		return errors.New("health_scheme has no probe to apply to: expected health_check, health_uri or ready_uri beside it")
	case a.Type == TLS && a.Scheme == "http":
		return errors.New("health_check tls needs a handshake: expected health_scheme https, or none")
	case a.GRPCService != "" && a.Type != GRPC:
		return errors.New("grpc_service: expected health_check grpc beside it")
	case a.asksHTTP() && a.Type != "" && a.Type != HTTP:
		return fmt.Errorf("health_check %s has no use for health_uri, health_method, health_request_body, health_status, "+
			"health_body or health_follow_redirects: expected health_check http, or none of them", a.Type)
	case a.Interval < 0:
		return errors.New("health_interval: expected a positive duration")
	case a.Timeout < 0:
		return errors.New("health_timeout: expected a positive duration")
	case r.Interval < 0:
		return errors.New("ready_interval: expected a positive duration")
	case a.Port < 0 || a.Port > 65535:
		return fmt.Errorf("health_port: expected a port from 1 to 65535, got %d", a.Port)
	case r.Interval != 0 && r.URI == "":
		return errors.New("ready_interval has no probe to apply to: expected ready_uri beside it")
	}
	if _, err := regexp.Compile(a.ExpectBody); err != nil {
		return fmt.Errorf("health_body: expected a regular expression: %w", err)
	}
	for option, uri := range map[string]string{"health_uri": a.URI, "ready_uri": r.URI} {
		if _, err := url.Parse(uri); err != nil {
			return fmt.Errorf("%s: expected a path and a query: %w", option, err)
		}
	}
	return nil
}

// Probes is a handler's provisioned checks, by hosts.Check. Those that are off are nil.
type Probes [2]*Probe

// Provision prepares the probes of a valid Config, and sends none. They must be released.
func (c *Config) Provision(ctx caddy.Context, traffic *transport.Client) (probes Probes, err error) {
	if c.Active == nil && c.Readiness == nil {
		return probes, nil
	}
	a, r := c.active(), c.readiness()
	base := Probe{
		kind: a.kind(), port: a.Port, headers: a.Headers, method: http.MethodGet, scheme: a.Scheme, traffic: traffic,
		interval: 30 * time.Second, timeout: 5 * time.Second, fails: 1, passes: 1,
	}
	if base.kind == Connect || base.kind == TLS {
		base.interval, base.timeout = 2*time.Second, time.Second
	}
	if base.kind == TLS {
		base.scheme = "https"
	}
	base.timeout = cmp.Or(time.Duration(a.Timeout), base.timeout)
	if a.Upstream != "" {
		base.target, err = transport.NewEndpoint(caddy.NewReplacer().ReplaceAll(a.Upstream, ""))
		if err != nil {
			return probes, fmt.Errorf("health_upstream: %w", err)
		}
		base.port = 0
	}
	if base.kind != "" {
		probes[hosts.Liveness] = a.liveness(base)
	}
	if r.URI != "" {
		ready := base
		ready.check, ready.kind, ready.interval = hosts.Readiness, "ready_uri", cmp.Or(time.Duration(r.Interval), time.Second)
		ready.uri, _ = url.Parse(r.URI)
		ready.fingerprint = fingerprint(Active{Scheme: base.scheme, URI: r.URI, Upstream: a.Upstream, Port: a.Port, Headers: a.Headers})
		probes[hosts.Readiness] = &ready
	}
	for _, p := range probes {
		if p != nil && err == nil {
			p.client, err = traffic.ForProbes(ctx, p.scheme, p.kind == GRPC, p.timeout)
		}
	}
	return probes, err
}

func (a *Active) liveness(p Probe) *Probe {
	p.interval = cmp.Or(time.Duration(a.Interval), p.interval)
	p.fails, p.passes = max(a.Fails, 1), max(a.Passes, 1)
	p.method, p.body, p.service = cmp.Or(a.Method, p.method), a.Body, a.GRPCService
	p.status, p.followRedirects, p.maxBody = a.ExpectStatus, a.FollowRedirects, a.MaxSize
	p.uri, p.fingerprint = &url.URL{Path: a.Path}, fingerprint(*a)
	if a.URI != "" {
		p.uri, _ = url.Parse(a.URI)
	}
	if a.ExpectBody != "" {
		p.pattern = regexp.MustCompile(a.ExpectBody)
	}
	return &p
}

// fingerprint leaves out the settings that only say how often and how patiently to ask.
func fingerprint(a Active) string {
	a.Type, a.Interval, a.Timeout, a.Fails, a.Passes = a.kind(), 0, 0, 0, 0
	encoded, _ := json.Marshal(a) // plain data
	return string(encoded)
}

// Release lets go of the probes' transports.
func (ps Probes) Release() {
	for _, p := range ps {
		if p != nil && p.client != nil {
			p.client.Release()
		}
	}
}
