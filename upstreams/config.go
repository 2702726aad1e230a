package upstreams

import (
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/failopen"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/overload"
)

// DefaultBackend is the name of the backend that the top-level upstreams form.
const DefaultBackend = "default"

// The largest weight is the Gateway API's, and the largest priority is an SRV record's.
const (
	MaxWeight   = 1_000_000
	MaxPriority = 65_535
)

// Backend is a named group of upstreams.
type Backend struct {
	// The name, unique in its pool.
	Name string `json:"name"`

	// The static upstreams. Beside dynamic_upstreams, they
	// are the fallback for when the source has none.
	Upstreams reverseproxy.UpstreamPool `json:"upstreams,omitempty"`

	// A module that discovers upstreams.
	DynamicUpstreamsRaw json.RawMessage `json:"dynamic_upstreams,omitempty" caddy:"namespace=http.reverse_proxy.upstreams inline_key=source"`

	// This backend's share of its priority's requests, from 0 (none) to 1,000,000. Default: 1
	Weight *int `json:"weight,omitempty"`

	// Requests use the lowest priority that is not down. From 0 to 65,535. Default: 0
	Priority int `json:"priority,omitempty"`

	// The most requests that each upstream may have at once. Default: no limit
	MaxRequests int `json:"max_requests,omitempty"`

	// Implicit is true for the backend made of the top-level upstreams.
	Implicit bool `json:"-"`

	// Probing is nil unless it has settings of its own.
	Probing *hosts.Probing `json:"-"`

	client *transport.Client
	spec   discovery.Spec
}

func (b *Backend) weight() int {
	if b.Weight == nil {
		return 1
	}
	return *b.Weight
}

// ValidateBackends checks a pool's backends, each alone and all together.
func ValidateBackends(backends []*Backend) error {
	names := make(map[string]bool)
	weighted := false
	for _, b := range backends {
		switch {
		case b == nil || b.Name == "":
			return errors.New("backend: expected a name")
		case names[b.Name]:
			return fmt.Errorf("backend name %q is repeated: expected each backend to have its own", b.Name)
		case b.weight() < 0 || b.weight() > MaxWeight:
			return fmt.Errorf("backend %q: expected a weight from 0 to %d, got %d", b.Name, MaxWeight, b.weight())
		case b.Priority < 0 || b.Priority > MaxPriority:
			return fmt.Errorf("backend %q: expected a priority from 0 to %d, got %d", b.Name, MaxPriority, b.Priority)
		case b.MaxRequests < 0:
			return fmt.Errorf("backend %q: expected max_requests of 0 or more, got %d", b.Name, b.MaxRequests)
		}
		names[b.Name] = true
		weighted = weighted || b.weight() > 0
	}
	if !weighted {
		return errors.New("every backend has weight 0: expected at least one with a weight above zero")
	}
	return nil
}

// Provision loads the backend's source and parses its addresses.
func (b *Backend) Provision(ctx caddy.Context, client *transport.Client) (err error) {
	b.client = client
	b.spec, err = discovery.Load(ctx, b.Upstreams, b.DynamicUpstreamsRaw, client.Resolver)
	return err
}

// Origins lists the addresses and names that the backend's upstreams come from.
func (b *Backend) Origins() []string { return b.spec.Origins() }

// Failover says when a request may leave the backend that it drew.
type Failover struct {
	// Leave a backend that has no upstream for the request.
	Unavailable bool `json:"unavailable,omitempty"`
	// Leave a backend that lists no upstreams, or whose host names do not exist.
	Invalid bool `json:"invalid,omitempty"`
}

// Config is everything that a pool is made from. Its modules are provisioned.
type Config struct {
	Name     string
	Named    bool // the operator chose the name
	Backends []*Backend
	Failover Failover
	Policy   *balance.Policy
	FailOpen *failopen.Policy
	// Settings is equal for pools whose backends send requests in the same ways.
	Settings string
	Breaker  reverseproxy.CircuitBreaker
	Logger   *zap.Logger

	Overload    *overload.Policy // nil without adaptive_limit
	MaxRequests int

	SlowStart time.Duration
	// Hold is how long into an outage requests wait. AlwaysHold is true if the operator has set it.
	Hold       time.Duration
	AlwaysHold bool
	hosts.Rules
	hosts.Probing
}
