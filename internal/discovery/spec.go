// Package discovery turns a backend's addresses, DNS names and plugin sources into a list of upstreams.
// It knows nothing of pools, and has no lock: whoever owns an Expansion guards it.
package discovery

import (
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/dial"
)

// Upstream is an address as the config or a source gives it.
type Upstream struct {
	Dial        string // as written, which is what stock hashes
	Address     string // with placeholders expanded
	Rank        int    // 0 for a source's best SRV priority, 1 for its next, and so on
	Weight      float64
	MaxRequests int
	IPs         []string // of an SRV target
}

// Spec is where one backend's upstreams come from.
type Spec struct {
	Static []Upstream
	// Templated is true if an address or a name has request placeholders.
	Templated bool
	// HasPlugin is true if another module is asked for each request.
	HasPlugin bool

	sources    []source
	sourceJSON string
}

// globals expands the placeholders that do not depend on a request, such as {env.NAME}.
// A file can change, so {file.*} is left for each request to read, as in stock.
var globals = caddy.NewReplacer().WithoutFile()

// Load parses a backend's addresses and loads its source, if it has one.
// targets is the transport's resolver, or nil.
func Load(ctx caddy.Context, static reverseproxy.UpstreamPool, dynamic json.RawMessage, targets *net.Resolver) (spec Spec, err error) {
	for _, upstream := range static {
		if upstream == nil {
			return spec, errors.New("upstreams: expected an object, got null")
		}
		u := Upstream{Dial: upstream.Dial, Address: globals.ReplaceKnown(upstream.Dial, ""), Weight: 1, MaxRequests: upstream.MaxRequests}
		if _, err := dial.ParseAddress(u.Address); err != nil && !isTemplate(u.Address) {
			return spec, err
		}
		spec.Static = append(spec.Static, u)
	}
	if dynamic != nil {
		spec.sourceJSON = string(dynamic)
		spec.sources, err = loadSources(ctx, dynamic, targets)
	}
	spec.Templated = slices.ContainsFunc(spec.Origins(), isTemplate)
	spec.HasPlugin = slices.ContainsFunc(spec.sources, func(s source) bool { return s.plugin != nil })
	return spec, err
}

// Origins lists the addresses and names that the upstreams come from.
func (s *Spec) Origins() []string {
	origins := make([]string, 0, len(s.sources)+len(s.Static))
	for _, source := range s.sources {
		origins = append(origins, source.name)
	}
	for _, u := range s.Static {
		origins = append(origins, u.Address)
	}
	return origins
}

// Dynamic reports whether there is a source.
func (s *Spec) Dynamic() bool { return s.sourceJSON != "" }

// PerRequest reports whether the upstreams depend on the request.
func (s *Spec) PerRequest() bool { return s.Templated || s.HasPlugin }

// Lists reports whether the config spells out an address.
func (s *Spec) Lists(address string) bool {
	return slices.ContainsFunc(s.Static, func(u Upstream) bool { return u.Address == address })
}

// CanInherit reports whether another spec's expansions have answers that are right for this one.
func (s *Spec) CanInherit(old *Spec) bool {
	return old.sourceJSON == s.sourceJSON && old.PerRequest() == s.PerRequest() && (!s.PerRequest() || slices.Equal(old.Origins(), s.Origins()))
}

// Inherit returns this spec's form of an expansion of one that it CanInherit.
func (s *Spec) Inherit(old Expansion) Expansion {
	e := Expansion{Key: old.Key, Static: slices.Clone(s.Static)}
	for i := range e.Static {
		if s.PerRequest() {
			e.Static[i].Address = old.Static[i].Address
		}
	}
	for i, l := range old.lookups {
		copied := *l
		copied.source, copied.busy = s.sources[i], false
		e.lookups = append(e.lookups, &copied)
	}
	return e
}

// Request is what a spec needs of one request, over all of its attempts.
type Request struct {
	*http.Request
	filled map[string]string
}

// fill expands placeholders. An earlier proxy's, such as {rp.upstream.host} behind
// forward_auth, are read only once, since our own attempts change them.
func (r *Request) fill(template string) string {
	if text, ok := r.filled[template]; ok {
		return text
	}
	text := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer).ReplaceAll(template, "")
	if strings.Contains(template, "_proxy.") {
		if r.filled == nil {
			r.filled = make(map[string]string)
		}
		r.filled[template] = text
	}
	return text
}

// Expand calls plugins, so the caller must hold no lock. r is nil unless the spec is PerRequest.
func (s *Spec) Expand(r *Request, isRetry bool) Expansion {
	var key strings.Builder
	fill := func(template string) string {
		if r != nil {
			template = r.fill(template)
			key.WriteString(template)
			key.WriteByte(0)
		}
		return template
	}
	e := Expansion{Static: slices.Clone(s.Static)}
	for i := range e.Static {
		e.Static[i].Address = fill(e.Static[i].Address)
	}
	for _, source := range s.sources {
		l := &Lookup{source: source, name: fill(source.name)}
		if source.plugin != nil {
			l.askPlugin(r.Request, isRetry)
			for i := range l.found {
				l.found[i].Address = fill(l.found[i].Dial)
			}
		}
		key.WriteByte(1)
		e.lookups = append(e.lookups, l)
	}
	e.Key = key.String()
	return e
}
