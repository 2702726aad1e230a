package upstreams

import (
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const (
	// maxViews bounds the state that request placeholders can create in one backend.
	maxViews = 1024

	// A plugin does not say when an answer is out of date, so unused ones expire.
	pluginAnswerLifetime = 30 * time.Second
)

// expansion is a backend's addresses and names for one request.
// Requests with the same key share a view, and others never do.
type expansion struct {
	key     string
	static  []record
	lookups []*lookup
}

// expand runs with no lock held, since it calls plugins. s is nil unless b.perRequest.
func (b *backend) expand(s *Selection) expansion {
	var key strings.Builder
	fill := func(template string) string {
		if s != nil {
			template = s.fill(template)
			key.WriteString(template)
			key.WriteByte(0)
		}
		return template
	}
	e := expansion{static: slices.Clone(b.static)}
	for i := range e.static {
		e.static[i].address = fill(e.static[i].address)
	}
	for _, source := range b.sources {
		l := &lookup{name: fill(source.name)}
		if source.plugin != nil {
			l.askPlugin(source.plugin, s.request, len(s.tried) > 0)
			for i := range l.records {
				l.records[i].address = fill(l.records[i].dial)
			}
		}
		key.WriteByte(1)
		e.lookups = append(e.lookups, l)
	}
	e.key = key.String()
	return e
}

// fill expands placeholders. An earlier proxy's, such as {rp.upstream.host} behind
// forward_auth, are read only once, since our own attempts change them.
func (s *Selection) fill(template string) string {
	if text, ok := s.filled[template]; ok {
		return text
	}
	text := s.request.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer).ReplaceAll(template, "")
	if strings.Contains(template, "_proxy.") {
		if s.filled == nil {
			s.filled = make(map[string]string)
		}
		s.filled[template] = text
	}
	return text
}

func (l *lookup) askPlugin(plugin reverseproxy.UpstreamSource, r *http.Request, isRetry bool) {
	l.askedAt = time.Now()
	if caching, ok := plugin.(reverseproxy.CachingUpstreamSource); ok && isRetry {
		_ = caching.ResetCache(r) // at worst the answer is the cached one
	}
	found, err := plugin.GetUpstreams(r)
	if err != nil {
		l.problem = outcome.Brief(err)
		return
	}
	for _, upstream := range found {
		l.records = append(l.records, record{dial: upstream.Dial, weight: 1, maxRequests: upstream.MaxRequests})
	}
}

func (s *Selection) expand() []expansion {
	if !s.pool.perRequest {
		return nil
	}
	expansions := make([]expansion, len(s.pool.backends))
	for i, b := range s.pool.backends {
		if b.perRequest && b.weight() > 0 {
			expansions[i] = b.expand(s)
		}
	}
	return expansions
}

// resolve finds or makes the request's views. The lock must be held.
func (s *Selection) resolve(expansions []expansion, now time.Time) {
	p := s.pool
	if s.views == nil && expansions != nil {
		s.views = make([]*view, len(expansions))
	}
	for i, e := range expansions {
		b := p.backends[i]
		if !b.perRequest || b.weight() == 0 {
			continue
		}
		v := b.views[e.key]
		if v == nil {
			if len(b.views) >= maxViews {
				p.evict(slices.MinFunc(slices.Collect(maps.Values(b.views)), byUse))
			}
			v = p.newView(b, e, nil)
		}
		s.views[i], v.usedAt = v, now
		p.refresh(v, now)
	}
}

func byUse(a, b *view) int { return a.usedAt.Compare(b.usedAt) }

func (p *Pool) evict(v *view) {
	p.dropView(v)
	delete(v.backend.views, v.key)
}

// expireViews forgets plugins' answers that newer ones have replaced.
func (p *Pool) expireViews(now time.Time) {
	for _, b := range p.backends {
		if !b.perRequest || b.templated || len(b.views) < 2 {
			continue
		}
		views := slices.SortedFunc(maps.Values(b.views), byUse)
		for _, v := range views[:len(views)-1] {
			if now.Sub(v.usedAt) > pluginAnswerLifetime {
				p.evict(v)
			}
		}
	}
}
