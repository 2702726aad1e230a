// Package balance has the lb_policy choices, as functions of candidates and a source of randomness.
// It knows nothing of health: whatever it is offered may serve.
package balance

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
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

// Load loads a selection policy's JSON, or the default for nil.
func Load(ctx caddy.Context, raw json.RawMessage) (*Policy, error) {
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
	if p.kind != hashed && p.kind != cookie {
		return p, nil
	}
	config := struct{ Fallback json.RawMessage }{json.RawMessage(`{"policy":"random"}`)}
	if err := json.Unmarshal(raw, &config); err != nil {
		return nil, err
	}
	p.fallback, err = Load(ctx, config.Fallback)
	if err != nil || p.kind != cookie {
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
	return &Policy{kind: plugin, plugin: selector}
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

// find returns the first policy of a kind, from p down its fallbacks, or nil.
func (p *Policy) find(kind policyKind) *Policy {
	for p != nil && p.kind != kind {
		p = p.fallback
	}
	return p
}

// Plugin returns another module's selector, if the policy has one.
func (p *Policy) Plugin() reverseproxy.Selector { return cmp.Or(p.find(plugin), new(Policy)).plugin }

// NewCandidate applies the policy's settings to the upstream at a position among the pool's.
// Past the end of weighted_round_robin's list, a top-level upstream has weight 0, as in stock.
func (p *Policy) NewCandidate(dial string, weight float64, position int, topLevel bool) Candidate {
	c := Candidate{Dial: dial, Weight: weight}
	if weighted := p.find(roundRobin); weighted != nil && weighted.weights != nil {
		if position < len(weighted.weights) {
			c.Weight = float64(weighted.weights[position])
		} else if topLevel {
			c.Weight = 0
		}
	}
	if sticky := p.find(cookie); sticky != nil {
		mac := hmac.New(sha256.New, []byte(sticky.cookie.Secret))
		mac.Write([]byte(dial))
		c.Token = hex.EncodeToString(mac.Sum(nil))
	}
	return c
}

var (
	_ reverseproxy.Selector = (*AdaptiveSelection)(nil)
	_ caddyfile.Unmarshaler = (*AdaptiveSelection)(nil)
)
