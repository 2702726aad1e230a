// Package overload has the options of adaptive_limit: how long a request waits for a full upstream, and whom it counts for.
package overload

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
)

const defaultMaxWait = 10 * time.Second

var (
	placeholder = regexp.MustCompile(`\{[^{}]+\}`)
	// Keys are hashed to bound their size, and with a secret so that nobody can choose to be counted as another.
	seed = maphash.MakeSeed()
)

// Policy turns the learned limit on. A nil *Policy is valid, and is off.
type Policy struct {
	// How long a request waits for a place before it is refused. Default: 10s
	MaxWait caddy.Duration `json:"max_wait,omitempty"`

	// Placeholders whose value tells one client from another. An IPv6 address
	// stands for its /64. Default, and where the value is empty: the client's IP address
	FairBy string `json:"fair_by,omitempty"`

	// The requests that are served first and refused last.
	CriticalRaw caddyhttp.RawMatcherSets `json:"critical,omitempty" caddy:"namespace=http.matchers"`

	critical caddyhttp.MatcherSets
}

// Validate checks the options.
func (p *Policy) Validate() error {
	switch {
	case p == nil:
	case p.MaxWait < 0:
		return errors.New("adaptive_limit: expected a positive duration")
	case p.FairBy != "" && !placeholder.MatchString(p.FairBy):
		return fmt.Errorf("fair_by: expected a placeholder such as {header.X-Api-Key}, got %q", p.FairBy)
	case slices.ContainsFunc(p.CriticalRaw, func(set caddy.ModuleMap) bool { return len(set) == 0 }):
		return errors.New("critical: expected a matcher, such as critical path /checkout*")
	}
	return nil
}

// Provision loads the matchers.
func (p *Policy) Provision(ctx caddy.Context) error {
	if p == nil || len(p.CriticalRaw) == 0 {
		return nil
	}
	sets, err := ctx.LoadModule(p, "CriticalRaw")
	if err != nil {
		return err
	}
	return p.critical.FromInterface(sets)
}

// Wait is how long a request waits for a place.
func (p *Policy) Wait() time.Duration {
	if p == nil {
		return 0
	}
	return cmp.Or(time.Duration(p.MaxWait), defaultMaxWait)
}

// ClientOf says whom the request counts for.
func (p *Policy) ClientOf(r *http.Request) (client admission.Client) {
	var key string
	if p != nil && p.FairBy != "" {
		key = r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer).ReplaceAll(p.FairBy, "")
	}
	if key == "" {
		key, _ = caddyhttp.GetVar(r.Context(), caddyhttp.ClientIPVarKey).(string)
	}
	client.Key = maphash.String(seed, key)
	if addr, err := netip.ParseAddr(key); err == nil {
		const network = 64 // one subscriber has all of these
		addr = addr.Unmap()
		client.Key = maphash.Comparable(seed, netip.PrefixFrom(addr, min(addr.BitLen(), network)).Masked())
	}
	client.Critical = p != nil && conditions.Matches(p.critical, r)
	return client
}
