package discovery

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"golang.org/x/sync/errgroup"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/dial"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const (
	targetLookups = 32 // at once

	// RFC 2782 gives a record of weight 0 a very small chance.
	weightOfZero = 0.001
)

// source is one place that upstreams are discovered in. Stock's DNS modules
// only supply its settings: they drop SRV priorities and weights, and block requests.
type source struct {
	name    string // to look up; it may have request placeholders
	refresh time.Duration
	grace   time.Duration // the pause after a failed lookup, if not the default
	lookUp  func(ctx context.Context, name string) ([]Upstream, error)

	plugin reverseproxy.UpstreamSource // instead of all the above but name
}

func isTemplate(s string) bool { return strings.Contains(s, "{") }

// loadSources loads a dynamic_upstreams module, flattening multi.
// targets is the transport's resolver, if it has one.
func loadSources(ctx caddy.Context, raw json.RawMessage, targets *net.Resolver) ([]source, error) {
	var config struct {
		Source  string            `json:"source"`
		Sources []json.RawMessage `json:"sources"`
	}
	if err := caddy.StrictUnmarshalJSON(raw, &config); err == nil && config.Source == "multi" {
		var all []source
		for _, raw := range config.Sources {
			sources, err := loadSources(ctx, raw, targets)
			if err != nil {
				return nil, err
			}
			all = append(all, sources...)
		}
		return all, nil
	}
	module, err := ctx.LoadModule(&reverseproxy.Handler{DynamicUpstreamsRaw: raw}, "DynamicUpstreamsRaw")
	if err != nil {
		return nil, err
	}
	var s source
	switch m := module.(type) {
	case *reverseproxy.SRVUpstreams:
		s, err = srvSource(m, targets)
	case *reverseproxy.AUpstreams:
		s, err = addressSource(m)
	case reverseproxy.UpstreamSource:
		s = source{name: caddy.GetModuleName(m), plugin: m}
	default:
		err = fmt.Errorf("module %T is not a source of upstreams", module)
	}
	s.name = globals.ReplaceKnown(s.name, "")
	return []source{s}, err
}

func addressSource(a *reverseproxy.AUpstreams) (source, error) {
	resolver, err := dial.NewResolver(a.Resolver, a.DialTimeout, a.FallbackDelay)
	network := "ip"
	if v := a.Versions; v != nil {
		if v4, v6 := v.IPv4 != nil && *v.IPv4, v.IPv6 != nil && *v.IPv6; v4 && !v6 {
			network = "ip4"
		} else if v6 && !v4 {
			network = "ip6"
		}
	}
	lookUp := func(ctx context.Context, name string) ([]Upstream, error) {
		host, port, err := net.SplitHostPort(name)
		if err != nil {
			return nil, err
		}
		ips, err := lookUpIPs(ctx, resolver, network, host)
		found := make([]Upstream, len(ips))
		for i, ip := range ips {
			address := net.JoinHostPort(ip, port)
			found[i] = Upstream{Dial: address, Address: address, Weight: 1}
		}
		// Servers rotate their answers, which must not move anyone under lb_policy first.
		slices.SortFunc(found, func(a, b Upstream) int { return cmp.Compare(a.Address, b.Address) })
		return slices.CompactFunc(found, sameAddress), err
	}
	return source{name: a.String(), refresh: time.Duration(a.Refresh), lookUp: lookUp}, err
}

func sameAddress(a, b Upstream) bool { return a.Address == b.Address }

// lookUpIPs uses the system's resolver if resolver is nil.
func lookUpIPs(ctx context.Context, resolver *net.Resolver, network, host string) ([]string, error) {
	found, err := resolver.LookupIP(ctx, network, host)
	// Go reports one error for all its queries, so "no such host" may hide a failure of the A or the AAAA query.
	for _, family := range []string{"ip4", "ip6"} {
		if outcome.IsNoSuchName(err) && (network == "ip" || network == family) {
			found, err = strict(resolver).LookupIP(ctx, family, host)
		}
	}
	ips := make([]string, len(found))
	for i, ip := range found {
		ips[i] = ip.String()
	}
	return ips, err
}

// strict returns a resolver that reports a failure under any search domain, instead of trying the next.
// That makes it fit only to confirm "no such name".
func strict(r *net.Resolver) *net.Resolver {
	r = cmp.Or(r, net.DefaultResolver)
	return &net.Resolver{PreferGo: r.PreferGo, Dial: r.Dial, StrictErrors: true}
}

func srvSource(srv *reverseproxy.SRVUpstreams, targets *net.Resolver) (source, error) {
	resolver, err := dial.NewResolver(srv.Resolver, srv.DialTimeout, srv.FallbackDelay)
	lookUp := func(ctx context.Context, name string) ([]Upstream, error) {
		_, answers, err := resolver.LookupSRV(ctx, "", "", name)
		if outcome.IsNoSuchName(err) {
			_, answers, err = strict(resolver).LookupSRV(ctx, "", "", name)
		}
		if len(answers) == 0 {
			return nil, err
		}
		answers = slices.DeleteFunc(answers, func(a *net.SRV) bool { return a.Target == "." }) // "no such service"
		slices.SortFunc(answers, func(a, b *net.SRV) int {
			return cmp.Or(cmp.Compare(a.Priority, b.Priority), cmp.Compare(b.Weight, a.Weight), cmp.Compare(a.Target, b.Target), cmp.Compare(a.Port, b.Port))
		})
		found := srvUpstreams(answers, srv.DialNetwork)
		// Resolving targets now keeps them reachable while DNS is down.
		var lookups errgroup.Group
		lookups.SetLimit(targetLookups)
		for i, answer := range answers {
			lookups.Go(func() error {
				ips, err := lookUpIPs(ctx, cmp.Or(targets, resolver), "ip"+strings.TrimLeft(srv.DialNetwork, "tcpud"), answer.Target)
				if err == nil || outcome.IsNoSuchName(err) {
					found[i].IPs = ips
				}
				return nil
			})
		}
		return found, lookups.Wait()
	}
	return source{name: srv.String(), refresh: time.Duration(srv.Refresh), grace: time.Duration(srv.GracePeriod), lookUp: lookUp}, err
}

// srvUpstreams takes sorted answers. Each rank's weights are scaled to
// an average of 1, so that they can stand beside another source's.
func srvUpstreams(answers []*net.SRV, network string) []Upstream {
	var found []Upstream
	for rank := 0; len(answers) > 0; rank++ {
		size, total := 0, 0.0
		for ; size < len(answers) && answers[size].Priority == answers[0].Priority; size++ {
			total += max(float64(answers[size].Weight), weightOfZero)
		}
		for _, a := range answers[:size] {
			address := net.JoinHostPort(a.Target, strconv.Itoa(int(a.Port)))
			if network != "" {
				address = network + "/" + address
			}
			weight := max(float64(a.Weight), weightOfZero) * float64(size) / total
			found = append(found, Upstream{Dial: address, Address: address, Rank: rank, Weight: weight})
		}
		answers = answers[size:]
	}
	return found
}
