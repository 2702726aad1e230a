package members

import (
	"context"
	"net"
	"net/netip"
	"slices"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
)

// NeedsNames reports whether DNS could show the set's backend to be invalid.
func (set *Set) NeedsNames(client *transport.Client) bool {
	if set.Source.TopLevel || set.Source.Spec.Dynamic() || len(set.Source.Spec.Static) == 0 {
		return false
	}
	return !slices.ContainsFunc(set.Members, func(m *Member) bool {
		e := m.Host.Endpoint
		_, notIP := netip.ParseAddr(e.Host)
		return m.Host.Name == discovery.NameExisted || notIP == nil || e.Host == "" || caddy.IsUnixNetwork(e.Network) || client.UsesProxy(e)
	})
}

// VerifyNames looks up the members' host names until one of them exists. It takes the lock itself.
func (from *Source) VerifyNames(ctx context.Context, resolver *net.Resolver, members []*Member) {
	var names []string
	for _, m := range members {
		names = append(names, m.Host.Endpoint.Host)
	}
	for {
		found := discovery.LookUpNames(ctx, resolver, names)
		from.Registry.Lock()
		for i, m := range members {
			m.Host.Name = max(m.Host.Name, found[i])
		}
		from.Verified = true
		from.Registry.Changed()
		from.Registry.Unlock()
		if slices.Contains(found, discovery.NameExisted) {
			return
		}
		if !wake.After(ctx, discovery.MinInterval) {
			return
		}
	}
}
