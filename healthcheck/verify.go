package healthcheck

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// Probing tells a pool how to check upstreams that are reached through traffic.
func (ps Probes) Probing(traffic *transport.Client) hosts.Probing {
	probing := hosts.Probing{Ping: pinger(traffic), Verify: func(ctx context.Context, h *hosts.Host) error { return ps.verify(ctx, traffic, h) }}
	for check, p := range ps {
		if p != nil {
			probing.Checks[check] = hosts.CheckConfig{Fingerprint: p.fingerprint, Fails: p.fails, Passes: p.passes}
		}
	}
	return probing
}

// verify runs each check on an upstream now, as many times in a row as health_passes
// asks, and returns the first failure. With no checks, it connects through traffic.
func (ps Probes) verify(ctx context.Context, traffic *transport.Client, host *hosts.Host) error {
	if ps == (Probes{}) {
		ps[0] = connectProbe(traffic, Connect)
	}
	for _, p := range ps {
		for pass := 0; p != nil && pass < p.passes; pass++ {
			if pass > 0 {
				wake.After(ctx, min(p.interval, upstreams.HurriedInterval))
			}
			if result := p.ask(ctx, host); result.Failure != "" || result.NotReady {
				return errors.New(cmp.Or(result.Failure, "ready_uri: status 503"))
			}
		}
	}
	return nil
}

func connectProbe(traffic *transport.Client, kind string) *Probe {
	return &Probe{kind: kind, client: traffic, traffic: traffic, timeout: 5 * time.Second, passes: 1}
}

// pinger's function is a connect, with the handshake that a request would make.
func pinger(traffic *transport.Client) func(*hosts.Host) bool {
	if !traffic.CanPing() {
		return nil
	}
	return func(h *hosts.Host) bool {
		traffic.Retain()
		defer traffic.Release()
		kind := Connect
		if traffic.UsesTLS(h.Endpoint) {
			kind = TLS
		}
		return connectProbe(traffic, kind).ask(context.Background(), h).Failure == ""
	}
}
