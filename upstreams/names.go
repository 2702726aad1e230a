package upstreams

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const nameTimeout = 3 * time.Second

// nameStatus is what DNS has said about a host's name.
type nameStatus uint8

const (
	nameUnasked nameStatus = iota
	nameUnknown            // DNS did not answer
	nameMissing
	nameExisted // and so it can never make a backend invalid
)

// needsNames reports whether DNS could show the backend to be invalid. Its view must exist.
func (p *Pool) needsNames(b *backend) bool {
	if b.Implicit || b.perRequest || len(b.sources) > 0 || len(b.static) == 0 {
		return false
	}
	return !slices.ContainsFunc(b.fixed.members, func(m *member) bool {
		e := m.Endpoint
		_, notIP := netip.ParseAddr(e.Host)
		return m.name == nameExisted || notIP == nil || e.Host == "" || caddy.IsUnixNetwork(e.Network) || p.Client.UsesProxy(e)
	})
}

// verifyNames looks up a backend's host names until one of them exists.
func (p *Pool) verifyNames(ctx context.Context, b *backend, members []*member) {
	for {
		found := make([]nameStatus, len(members))
		var lookups sync.WaitGroup
		for i, m := range members {
			lookups.Go(func() { found[i] = p.lookUpName(ctx, m.Endpoint.Host) })
		}
		lookups.Wait()

		p.mu.Lock()
		for i, m := range members {
			if m.name == nameUnasked || m.name != nameExisted && found[i] != nameUnknown {
				m.name = found[i]
			}
		}
		b.verified = true
		p.changed()
		p.mu.Unlock()

		if slices.Contains(found, nameExisted) {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(minLookupInterval):
		}
	}
}

func (p *Pool) lookUpName(ctx context.Context, name string) nameStatus {
	ctx, cancel := context.WithTimeout(ctx, nameTimeout)
	defer cancel()
	switch _, err := lookUpIPs(ctx, p.Client.Resolver, "ip", name); {
	case err == nil:
		return nameExisted
	case outcome.IsNoSuchName(err):
		return nameMissing
	}
	return nameUnknown
}

func (v *view) whyInvalid() string {
	b := v.backend
	switch {
	case b.Implicit || b.sourceJSON != "":
		return ""
	case len(b.static) == 0:
		return "it lists no upstreams"
	case len(v.members) > 0 && !slices.ContainsFunc(v.members, func(m *member) bool { return m.name != nameMissing }):
		return "none of its host names exist"
	}
	return ""
}
