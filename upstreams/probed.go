package upstreams

import (
	"cmp"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
)

// Probed is the upstreams of a pool that have the same checks.
type Probed struct {
	*Pool
	Probing *hosts.Probing
	wake    [2]chan struct{} // for each Check
}

// Probed returns those with a backend's Probing, or with the pool's own for nil.
func (p *Pool) Probed(probing *hosts.Probing) *Probed {
	probing = cmp.Or(probing, &p.Probing)
	return p.probed[slices.IndexFunc(p.probed, func(g *Probed) bool { return g.Probing == probing })]
}

func (p *Pool) addProbed(probing *hosts.Probing) {
	g := &Probed{Pool: p, Probing: probing}
	for check, config := range probing.Checks {
		if config.Fingerprint != "" {
			g.wake[check] = make(chan struct{}, 1)
		}
	}
	p.probed = append(p.probed, g)
}

// Subjects lists the upstreams to probe.
func (g *Probed) Subjects(check hosts.Check) (subjects []hosts.Subject) {
	g.Hosts.Lock()
	defer g.Hosts.Unlock()
	g.expirePluginAnswers(time.Now())
	for h := range g.listed {
		if !h.PerRequest && h.Probing == g.Probing {
			subjects = append(subjects, h.Subject(check))
		}
	}
	return subjects
}

// Wake signals when a check has new upstreams to probe, or requests have begun to wait.
func (g *Probed) Wake(check hosts.Check) <-chan struct{} { return g.wake[check] }

func (p *Pool) wakeChecks() {
	for _, g := range p.probed {
		for _, check := range g.wake {
			wake.Up(check)
		}
	}
}

// mayShareAddress reports whether another backend may list one of b's addresses.
func (p *Pool) mayShareAddress(b *Backend) bool {
	origins := slices.Sorted(slices.Values(b.Origins()))
	isListed := func(origin string) bool {
		_, found := slices.BinarySearch(origins, origin)
		return found
	}
	varies := func(b *Backend) bool { return b.spec.Dynamic() || b.spec.PerRequest() }
	return slices.ContainsFunc(p.Backends, func(other *Backend) bool {
		return other != b && (varies(b) || varies(other) || slices.ContainsFunc(other.Origins(), isListed))
	})
}
