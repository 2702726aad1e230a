package resilientproxy

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/healthcheck"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outage"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/proxy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// handlerState is the running form of a handler, and of any that are identical to it.
type handlerState struct {
	config         string   // the handler's JSON
	origins        []string // the addresses and names that its upstreams come from
	key, formerKey string   // its name after a restart, and its predecessor's
	namedAfter     string   // the upstream that an unnamed pool is named after
	pool           upstreams.Config
	proxy          proxy.Proxy
	backends       []*Backend
	clients        []*transport.Client
	probes         map[*hosts.Probing]healthcheck.Probes // the pool's are under nil

	ctx    caddy.Context
	events *caddyevents.App

	shared     *sharedState
	stopRounds context.CancelFunc
}

// sharedState is what a handler hands on to its successor, beside its pool's hosts.
type sharedState struct {
	history     *history.History
	probing     context.Context // ends when the last handler to share it closes
	stopProbing context.CancelFunc
}

func (s *handlerState) provision(ctx caddy.Context, h *Handler) (err error) {
	stock := (*reverseproxy.Handler)(&h.Stock)
	lb := cmp.Or(h.LoadBalancing, new(LoadBalancing))
	health := cmp.Or(h.HealthChecks, new(healthcheck.Config))
	s.ctx, s.backends, s.probes = ctx, h.allBackends(), make(map[*hosts.Probing]healthcheck.Probes)
	s.proxy = proxy.Proxy{Stock: stock, ErrorStatus: h.ErrorStatus, Logger: ctx.Logger()}
	if err := s.provisionPool(ctx, h, lb, health); err != nil {
		return err
	}
	if err := s.provisionRetries(ctx, h, lb, health); err != nil {
		return err
	}
	return s.proxy.Provision(ctx)
}

func (s *handlerState) provisionPool(ctx caddy.Context, h *Handler, lb *LoadBalancing, health *healthcheck.Config) (err error) {
	s.pool = upstreams.Config{
		Name:             h.Name,
		Named:            h.Name != "",
		Backends:         groups(s.backends),
		Failover:         *cmp.Or(h.Failover, new(upstreams.Failover)),
		FailOpen:         h.FailOpen,
		Logger:           s.proxy.Logger,
		Overload:         h.AdaptiveLimit,
		MaxRequests:      h.MaxRequests,
		SlowStart:        time.Duration(h.SlowStart),
		EjectUnreachable: h.OutlierEjection == nil || *h.OutlierEjection,
		HidesFaults:      lb.hidesFaults(),
		LearnsLimit:      h.AdaptiveLimit != nil,
		StreamCloseDelay: time.Duration(h.StreamCloseDelay),
		Passive:          *cmp.Or(health.Passive, new(reverseproxy.PassiveHealthChecks)),
		Notify:           s.announce,
	}
	if lb.hidesFaults() && lb.TryDuration == 0 {
		s.pool.Hold, s.pool.AlwaysHold = time.Duration(*cmp.Or(h.Hold, new(caddy.Duration(outage.DefaultHold)))), h.Hold != nil
	}
	s.proxy.Client, err = s.newClient(ctx, s.proxy.Stock)
	if err != nil {
		return err
	}
	s.pool.Settings = s.proxy.Client.Settings
	if err := s.provisionProbes(ctx, health, s.proxy.Client, nil); err != nil {
		return err
	}
	for _, b := range s.backends {
		if err := s.provisionBackend(ctx, b, health); err != nil {
			return fmt.Errorf("backend %q: %w", b.Name, err)
		}
		s.origins = append(s.origins, b.Origins()...)
	}
	if err := h.AdaptiveLimit.Provision(ctx); err != nil {
		return fmt.Errorf("critical: %w", err)
	}
	s.pool.Policy, err = balance.Load(ctx, lb.SelectionPolicyRaw)
	if err != nil {
		return fmt.Errorf("lb_policy: %w", err)
	}
	s.pool.EjectFaulty = s.pool.EjectUnreachable && !s.pool.Policy.Pinning()
	if h.CBRaw != nil {
		breaker, err := ctx.LoadModule(s.proxy.Stock, "CBRaw")
		if err != nil {
			return fmt.Errorf("circuit_breaker: %w", err)
		}
		s.pool.Breaker = breaker.(reverseproxy.CircuitBreaker)
	}
	return nil
}

func (s *handlerState) provisionRetries(ctx caddy.Context, h *Handler, lb *LoadBalancing, health *healthcheck.Config) error {
	policy := &retries.Policy{
		Config:         *cmp.Or(h.Retry, new(retries.Config)),
		MaxRetries:     lb.Retries,
		TryDuration:    time.Duration(lb.TryDuration),
		TryInterval:    time.Duration(lb.TryInterval),
		RequestBuffers: h.RequestBuffers,
		Pinning:        s.pool.Policy.Pinning(),
		IgnoreHeader:   make(map[string]bool),
		CanRace:        !slices.ContainsFunc(s.clients, func(c *transport.Client) bool { return !c.CanRace() }),
		CanHedge:       !slices.ContainsFunc(s.clients, (*transport.Client).IsFastCGI),
	}
	for _, b := range s.backends {
		obeys := health.ObeysHeader() || b.HealthChecks != nil && b.HealthChecks.ObeysHeader()
		policy.ReadyHeader, policy.IgnoreHeader[b.Name] = policy.ReadyHeader || obeys, !obeys
	}
	if len(lb.RetryMatchRaw) > 0 {
		sets, err := ctx.LoadModule(&lb.LoadBalancing, "RetryMatchRaw")
		if err == nil {
			err = policy.Match.FromInterface(sets)
		}
		if err != nil {
			return fmt.Errorf("lb_retry_match: %w", err)
		}
	}
	s.proxy.Retries = policy
	return policy.Provision()
}

// bind gives the handler its state: its predecessor's, if it has one.
func (s *handlerState) bind(predecessor *handlerState, snapshot hosts.Snapshot) {
	var pool *upstreams.Pool
	if predecessor != nil {
		pool, s.shared = predecessor.proxy.Pool, predecessor.shared
	} else {
		s.shared = &sharedState{history: history.New()}
		s.shared.probing, s.shared.stopProbing = context.WithCancel(context.Background())
	}
	s.proxy.Pool, s.proxy.History = upstreams.NewPool(s.pool, pool, snapshot), s.shared.history
}

func (s *handlerState) activate() {
	s.proxy.Pool.Activate()
	var scheduling context.Context
	scheduling, s.stopRounds = context.WithCancel(context.Background())
	for probing, probes := range s.probes {
		probes.Start(scheduling, s.shared.probing, s.proxy.Pool.Probed(probing))
	}
}

func (s *handlerState) deactivate() {
	if s.stopRounds != nil {
		s.stopRounds()
	}
}

// close works on a handler in any state, even half provisioned.
func (s *handlerState) close(closing *sync.WaitGroup) {
	s.deactivate()
	s.closePool(closing)
	for _, probes := range s.probes {
		probes.Release()
	}
	for _, client := range s.clients {
		client.Release()
	}
}

func (s *handlerState) closePool(closing *sync.WaitGroup) {
	if s.proxy.Pool != nil && !s.proxy.Pool.Close(closing) {
		s.shared.stopProbing()
	}
}

// announce logs a change of state and emits it as an event.
func (s *handlerState) announce(change hosts.Change) {
	level, subject := zap.WarnLevel, "pool"
	switch change.State {
	case hosts.Healthy, hosts.Draining, hosts.Drained, hosts.NotReady, hosts.FailOpenEnded, hosts.OverloadEnded, hosts.Switching, hosts.Switched:
		level = zap.InfoLevel
	}
	fields := []zap.Field{zap.String("pool", s.pool.Name), zap.String("state", string(change.State)), zap.String("reason", change.Reason)}
	data := map[string]any{"pool": s.pool.Name, "reason": change.Reason}
	if change.Address != "" {
		subject = "upstream"
		fields = append(fields, zap.String("upstream", change.Address), zap.String("previous", string(change.Previous)))
		data["host"], data["previous"] = change.Address, string(change.Previous)
	}
	s.proxy.Logger.Log(level, subject+" state changed", fields...)
	defer upstreams.LogPanic(s.proxy.Logger, "an event handler")
	s.events.Emit(s.ctx, string(change.State), data)
}
