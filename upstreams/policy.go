package upstreams

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

func init() {
	caddy.RegisterModule(AdaptiveSelection{})
}

// AdaptiveSelection is resilient_proxy's default policy. Upstreams with few
// requests in flight and low recent latency win, and failures count as slow.
type AdaptiveSelection struct {
	reverseproxy.LeastConnSelection
} // the nearest thing, if reverse_proxy is given it

// CaddyModule returns the Caddy module information.
func (AdaptiveSelection) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{
		ID:  "http.reverse_proxy.selection_policies.adaptive",
		New: func() caddy.Module { return new(AdaptiveSelection) },
	}
}

type policyKind uint8

const (
	adaptive policyKind = iota
	random
	roundRobin
	leastLoaded
	first
	hashed
	cookie
	plugin
)

// Policy is an lb_policy. Stock's modules only supply its settings: their own
// Select reads counters that are private to stock, and cannot skip tried upstreams.
type Policy struct {
	kind     policyKind
	sample   int                                // leastLoaded: how many to compare; 0 for all
	weights  []int                              // roundRobin: by position, or nil
	key      func(*http.Request) (string, bool) // hashed
	cookie   *reverseproxy.CookieHashSelection
	plugin   reverseproxy.Selector
	fallback *Policy // for a request without the key or the cookie
}

// Pinning reports whether the policy's users care which upstream serves.
func (p *Policy) Pinning() bool { return p.kind == first || p.kind == hashed || p.kind == cookie }

// LoadPolicy loads a selection policy's JSON, or the default for nil.
func LoadPolicy(ctx caddy.Context, raw json.RawMessage) (*Policy, error) {
	if raw == nil {
		return &Policy{kind: adaptive}, nil
	}
	module, err := ctx.LoadModule(&reverseproxy.LoadBalancing{SelectionPolicyRaw: raw}, "SelectionPolicyRaw")
	if err != nil {
		return nil, err
	}
	selector, ok := module.(reverseproxy.Selector)
	if !ok {
		return nil, fmt.Errorf("module %T is not a selection policy", module)
	}
	p := policyFor(selector)
	if p.kind == plugin {
		p.plugin = guardedSelector{selector, ctx.Logger()}
	}
	if p.kind != hashed && p.kind != cookie {
		return p, nil
	}
	config := struct{ Fallback json.RawMessage }{json.RawMessage(`{"policy":"random"}`)}
	if err := json.Unmarshal(raw, &config); err != nil {
		return nil, err
	}
	if p.fallback, err = LoadPolicy(ctx, config.Fallback); err != nil || p.kind != cookie {
		return p, err
	}
	// This copy only writes cookies, so its own fallback must accept any upstream.
	p.cookie = &reverseproxy.CookieHashSelection{Name: p.cookie.Name, Secret: p.cookie.Secret, MaxAge: p.cookie.MaxAge}
	return p, p.cookie.Provision(ctx)
}

func policyFor(selector reverseproxy.Selector) *Policy {
	switch s := selector.(type) {
	case *AdaptiveSelection:
		return &Policy{kind: adaptive}
	case *reverseproxy.RandomSelection:
		return &Policy{kind: random}
	case *reverseproxy.RoundRobinSelection:
		return &Policy{kind: roundRobin}
	case *reverseproxy.WeightedRoundRobinSelection:
		return &Policy{kind: roundRobin, weights: s.Weights}
	case *reverseproxy.LeastConnSelection:
		return &Policy{kind: leastLoaded}
	case *reverseproxy.RandomChoiceSelection:
		return &Policy{kind: leastLoaded, sample: s.Choose}
	case *reverseproxy.FirstSelection:
		return &Policy{kind: first}
	case *reverseproxy.CookieHashSelection:
		return &Policy{kind: cookie, cookie: s}
	}
	if key := hashKeyFor(selector); key != nil {
		return &Policy{kind: hashed, key: key}
	}
	return &Policy{kind: plugin}
}

func hashKeyFor(selector reverseproxy.Selector) func(*http.Request) (string, bool) {
	switch s := selector.(type) {
	case *reverseproxy.IPHashSelection:
		return func(r *http.Request) (string, bool) { return withoutPort(r.RemoteAddr), true }
	case *reverseproxy.ClientIPHashSelection:
		return func(r *http.Request) (string, bool) {
			client, _ := caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey).(string)
			return withoutPort(client), true
		}
	case *reverseproxy.URIHashSelection:
		return func(r *http.Request) (string, bool) { return r.RequestURI, true }
	case *reverseproxy.QueryHashSelection:
		return func(r *http.Request) (string, bool) {
			key := strings.Join(r.URL.Query()[s.Key], ",")
			return key, key != ""
		}
	case *reverseproxy.HeaderHashSelection:
		return func(r *http.Request) (string, bool) {
			key := r.Header.Get(s.Field)
			if s.Field == "Host" {
				key = cmp.Or(r.Host, key)
			}
			return key, key != ""
		}
	}
	return nil
}

func withoutPort(address string) string {
	if host, _, err := net.SplitHostPort(address); err == nil {
		return host
	}
	return address
}

// find returns the first policy, from p down its fallbacks, that matches.
func (p *Policy) find(matches func(*Policy) bool) *Policy {
	for p != nil && !matches(p) {
		p = p.fallback
	}
	return p
}

func isCookie(p *Policy) bool   { return p.kind == cookie }
func isWeighted(p *Policy) bool { return p.weights != nil }

var (
	_ reverseproxy.Selector = (*AdaptiveSelection)(nil)
	_ caddyfile.Unmarshaler = (*AdaptiveSelection)(nil)
)
