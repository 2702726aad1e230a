package resilientproxy

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/healthcheck"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/proxy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wire"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// site is the running form of a handler, and of any that are identical to it.
type site struct {
	config   string   // the handler's JSON
	origins  []string // the addresses and names that its upstreams come from
	namesake string   // the upstream that an unnamed pool is named after
	pool     upstreams.Config
	proxy    proxy.Proxy
	probes   healthcheck.Probes

	ctx    caddy.Context
	events *caddyevents.App

	lineage    *lineage
	stopRounds context.CancelFunc
}

// lineage is what a site hands on to its successor, beside its pool's ledger.
type lineage struct {
	history     *retries.History
	probing     context.Context // ends when the last site of the line closes
	stopProbing context.CancelFunc
}

func (s *site) provision(ctx caddy.Context, h *Handler) (err error) {
	stock := (*reverseproxy.Handler)(&h.Stock)
	lb := cmp.Or(h.LoadBalancing, new(LoadBalancing))
	health := cmp.Or(h.HealthChecks, new(healthcheck.Config))
	s.ctx = ctx
	s.proxy = proxy.Proxy{Stock: stock, ErrorStatus: h.ErrorStatus, Logger: ctx.Logger()}
	if s.proxy.Client, err = wire.NewClient(ctx, stock); err != nil {
		return fmt.Errorf("transport: %w", err)
	}
	if s.probes, err = health.Provision(ctx, s.proxy.Client); err != nil {
		return err
	}
	if health.Idle() {
		s.proxy.Logger.Warn("the health_* options have no effect without health_check, health_uri or health_port")
	}
	if err := s.provisionPool(ctx, h, lb, health); err != nil {
		return err
	}
	if err := s.provisionRetries(ctx, h, lb, health); err != nil {
		return err
	}
	return s.proxy.Provision(ctx)
}

func (s *site) provisionPool(ctx caddy.Context, h *Handler, lb *LoadBalancing, health *healthcheck.Config) (err error) {
	s.pool = upstreams.Config{
		Name:             h.Name,
		Named:            h.Name != "",
		Backends:         h.allBackends(),
		Failover:         *cmp.Or(h.Failover, new(upstreams.Failover)),
		FailOpen:         h.FailOpen,
		Client:           s.proxy.Client,
		Ejection:         h.OutlierEjection == nil || *h.OutlierEjection,
		SlowStart:        time.Duration(h.SlowStart),
		StreamCloseDelay: time.Duration(h.StreamCloseDelay),
		Passive:          *cmp.Or(health.Passive, new(reverseproxy.PassiveHealthChecks)),
		Checks:           s.probes.Checks(),
		Notify:           s.announce,
	}
	for _, b := range s.pool.Backends {
		if err := b.Provision(ctx, s.proxy.Client); err != nil {
			return fmt.Errorf("backend %q: %w", b.Name, err)
		}
		s.origins = append(s.origins, b.Origins()...)
	}
	if s.pool.Policy, err = upstreams.LoadPolicy(ctx, lb.SelectionPolicyRaw); err != nil {
		return fmt.Errorf("lb_policy: %w", err)
	}
	if h.CBRaw != nil {
		breaker, err := ctx.LoadModule(s.proxy.Stock, "CBRaw")
		if err != nil {
			return fmt.Errorf("circuit_breaker: %w", err)
		}
		s.pool.Breaker = upstreams.GuardBreaker(breaker.(reverseproxy.CircuitBreaker), s.proxy.Logger)
	}
	return nil
}

func (s *site) provisionRetries(ctx caddy.Context, h *Handler, lb *LoadBalancing, health *healthcheck.Config) error {
	policy := &retries.Policy{
		Config:         *cmp.Or(h.Retry, new(retries.Config)),
		MaxRetries:     lb.Retries,
		TryDuration:    time.Duration(lb.TryDuration),
		TryInterval:    time.Duration(lb.TryInterval),
		RequestBuffers: h.RequestBuffers,
		Pinning:        s.pool.Policy.Pinning(),
		ReadyHeader:    health.ObeysHeader(),
		CanRace:        s.proxy.Client.CanRace(),
		CanHedge:       !s.proxy.Client.IsFastCGI(),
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

// bind gives the site its state: its predecessor's, if it has one.
func (s *site) bind(predecessor *site, memory upstreams.Memory) {
	var pool *upstreams.Pool
	if predecessor != nil {
		pool, s.lineage = predecessor.proxy.Pool, predecessor.lineage
	} else {
		s.lineage = &lineage{history: retries.NewHistory()}
		s.lineage.probing, s.lineage.stopProbing = context.WithCancel(context.Background())
	}
	s.proxy.Pool, s.proxy.History = upstreams.NewPool(s.pool, pool, memory), s.lineage.history
}

func (s *site) activate() {
	s.proxy.Pool.Activate()
	var scheduling context.Context
	scheduling, s.stopRounds = context.WithCancel(context.Background())
	s.probes.Start(scheduling, s.lineage.probing, s.proxy.Pool)
}

func (s *site) deactivate() {
	if s.stopRounds != nil {
		s.stopRounds()
	}
}

// close works on a site in any state, even half provisioned.
func (s *site) close(closing *sync.WaitGroup) {
	s.deactivate()
	s.closePool(closing)
	s.probes.Release()
	if s.proxy.Client != nil {
		s.proxy.Client.Release()
	}
}

func (s *site) closePool(closing *sync.WaitGroup) {
	if s.proxy.Pool != nil && !s.proxy.Pool.Close(closing) {
		s.lineage.stopProbing()
	}
}

// announce logs a change of state and emits it as an event.
func (s *site) announce(change upstreams.Change) {
	level, subject := zap.WarnLevel, "pool"
	switch change.State {
	case upstreams.Healthy, upstreams.Draining, upstreams.Drained, upstreams.NotReady, upstreams.FailOpenEnded:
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
