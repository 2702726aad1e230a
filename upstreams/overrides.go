package upstreams

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/rollout"
)

// Overrides are what an operator's commands say of a pool, over its config.
type Overrides struct {
	Upstreams, Backends map[string]bool // that are drained, the first by canonical address

	Switched bool           // a switch applies, though it may have gone back
	Serving  string         // the backend that has all of its priority's traffic, or ""
	Trial    *rollout.Trial // or nil

	// Rebuilt is signalled when the upstreams change, since a drain ends with its address.
	Rebuilt chan<- struct{}
}

func (o Overrides) equal(other Overrides) bool {
	return maps.Equal(o.Upstreams, other.Upstreams) && maps.Equal(o.Backends, other.Backends) &&
		o.Switched == other.Switched && o.Serving == other.Serving && o.Trial == other.Trial
}

// Override replaces the pool's overrides. It can come before Activate.
func (p *Pool) Override(o Overrides) {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	now, changed := time.Now(), !o.equal(p.overrides)
	if !changed && p.shared.overriddenBy == p {
		return
	}
	p.overrides, p.trial, p.shared.overriddenBy = o, nil, p
	serving := p.backend(o.Serving)
	for _, b := range p.backends {
		switch b.share = b.weight(); {
		case b == serving:
			b.share = 1
		case serving != nil && b.Priority == serving.Priority:
			b.share = 0
		}
		if o.Backends[b.Name] {
			b.source.DrainedAt = cmp.Or(b.source.DrainedAt, now)
		} else {
			b.source.DrainedAt = time.Time{}
		}
	}
	if o.Trial != nil {
		p.trial = p.backend(o.Trial.Backend)
	}
	p.priorities = byPriority(p.backends)
	if p.overrideHosts(now) || changed {
		p.Hosts.Changed()
	}
}

func (p *Pool) backend(name string) *backend {
	if at := slices.IndexFunc(p.backends, func(b *backend) bool { return b.Name == name }); at >= 0 {
		return p.backends[at]
	}
	return nil
}

// overrideHosts reports whether it changed any. A host that two backends list is drained or retired with them only if both are.
func (p *Pool) overrideHosts(now time.Time) (changed bool) {
	if p.closed || p.activated && p != p.shared.current {
		return false
	}
	open, used := make(map[*hosts.Host]bool), make(map[*hosts.Host]bool)
	for _, b := range p.backends {
		for h := range b.hosts {
			open[h] = open[h] || !p.overrides.Backends[b.Name]
			used[h] = used[h] || !p.retires(b)
		}
	}
	for h := range p.listed {
		stays := h.Drained() && !p.activated // its config may yet be rejected
		changed = h.Override(stays || !open[h] || p.overrides.Upstreams[h.Canonical], !used[h], now) || changed
	}
	return changed
}

func (p *Pool) retires(b *backend) bool { return p.overrides.Switched && b.share == 0 && b != p.trial }

// passesOver reports whether b's share of the request goes to the other backends of its priority, whatever failover says.
func (s *Selection) passesOver(b *backend) bool {
	return s.setOf(b).Drained || s.leftTrial && b == s.pool.trial
}

// pickTrial gives a first attempt to the backend that a gradual switch is trying, if the request is in its share.
func (s *Selection) pickTrial(level int, among resort, now time.Time) *Lease {
	p := s.pool
	if p.trial == nil || p.trial.Priority != p.priorities[level][0].Priority || among != (resort{}) || len(s.tried) > 0 || s.leftTrial {
		return nil
	}
	set := s.setOf(p.trial)
	draw := s.balance.StableRandom(p.overrides.Trial.ID)
	if token := s.balance.Token; token != "" {
		if slices.ContainsFunc(p.priorities[level], func(b *backend) bool { return b != p.trial && s.setOf(b).Tokens[token] }) {
			draw = balance.ClientRandom(s.request.Request, p.overrides.Trial.ID) // or each of its requests would be another chance to move
		} else if set.Tokens[token] {
			draw = 0
		}
	}
	if draw >= p.overrides.Trial.Share(now) {
		return nil
	}
	if m := s.pickFrom(set, among, now); m != nil {
		return s.take(m, set, level, now)
	}
	s.leftTrial, s.sawFull = !s.sawFull && s.plugins.offered == nil, false
	return nil
}

// LeaveTrial keeps the request from the backend that a switch is trying, which has failed it.
func (s *Selection) LeaveTrial() { s.leftTrial = true }

// LeftTrial reports whether that backend failed the request, or had no upstream for it.
func (s *Selection) LeftTrial() bool { return s.leftTrial }

// Route is the request's outlier.RouteKey.
func (s *Selection) Route() uint64 { return s.route }
