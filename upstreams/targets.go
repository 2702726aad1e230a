package upstreams

import (
	"crypto/sha256"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
)

// Target is a backend, or else the upstreams at a canonical address.
type Target struct {
	Backend  string `json:"backend,omitempty"`
	Upstream string `json:"upstream,omitempty"`
}

func (t Target) String() string {
	if t.Backend != "" {
		return "backend " + t.Backend
	}
	return t.Upstream
}

// find needs the lock held.
func (p *Pool) find(t Target) (found []*hosts.Host) {
	if b := p.backend(t.Backend); b != nil {
		return slices.Collect(b.hosts)
	}
	for _, h := range p.Hosts.At(t.Upstream) {
		// Until the last config is cleaned up, the hosts that only it lists still have its probing.
		if h.Listed() && (!p.activated || slices.ContainsFunc(p.probed, func(g *Probed) bool { return g.Probing == h.Probing })) {
			found = append(found, h)
		}
	}
	return found
}

// Has reports whether the pool has the target, and if not, whether a first lookup may yet show that it does.
func (p *Pool) Has(t Target) (has, may bool) {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	return p.backend(t.Backend) != nil || p.find(t) != nil,
		t.Upstream != "" && p.discovers && slices.ContainsFunc(p.backends, func(b *backend) bool { return b.fixed != nil && b.fixed.Unresolved() })
}

// MayHave reports whether the pool has the target, or its upstreams can change.
func (p *Pool) MayHave(t Target) bool {
	has, _ := p.Has(t)
	return has || p.discovers || p.perRequest
}

// Work reports what the target is doing, and whether it is closed to new requests. An upstream that a reload has removed still counts.
// A backend's leaves out an upstream that goes on serving for another.
func (p *Pool) Work(t Target) (work hosts.Work, drained bool) {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	if b := p.backend(t.Backend); b != nil {
		drained = !b.source.DrainedAt.IsZero()
		return workOf(b.hosts, func(h *hosts.Host) bool { return !drained || h.Drained() }), drained
	}
	drained = true
	for _, h := range p.Hosts.At(t.Upstream) {
		work.Add(h.Work())
		drained = drained && (h.Drained() || !h.Listed())
	}
	return work, drained
}

// RetiredWork is what the upstreams that a switch has left are still doing.
func (p *Pool) RetiredWork() hosts.Work {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	return workOf(p.listed, (*hosts.Host).Retired)
}

func workOf(all iter.Seq[*hosts.Host], counts func(*hosts.Host) bool) (work hosts.Work) {
	seen := make(map[*hosts.Host]bool)
	for h := range all {
		if !seen[h] && counts(h) {
			work.Add(h.Work())
		}
		seen[h] = true
	}
	return work
}

// Verification is a host to check, and how.
type Verification struct {
	Host *hosts.Host
	*hosts.Probing
}

// Verifications lists those that the target needs. A backend's leave out the upstreams that have been drained singly.
func (p *Pool) Verifications(t Target) (needed []Verification) {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	for _, h := range p.find(t) {
		if t.Backend == "" || !p.overrides.Upstreams[h.Canonical] {
			needed = append(needed, Verification{h, h.Probing})
		}
	}
	return needed
}

// Forgive is hosts.Host's, for each of the target's.
func (p *Pool) Forgive(t Target, passed bool) {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	for _, h := range p.find(t) {
		h.Forgive(passed, time.Now())
	}
	p.Hosts.Changed()
}

// Destinations names the backends that new requests go to, as far as drains and a switch decide.
func (p *Pool) Destinations() (names []string) {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	for _, backends := range p.priorities {
		for _, b := range backends {
			if set := p.knownSet(b); b.source.DrainedAt.IsZero() && (set == nil || !set.Drained) {
				names = append(names, b.Name)
			}
		}
		if names != nil {
			break
		}
	}
	return names
}

// Peers names the backends of a backend's priority that now have a share of it, that one included.
func (p *Pool) Peers(backend string) (names []string) {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	for _, b := range p.backends {
		if b.share > 0 && b.Priority == p.backend(backend).Priority {
			names = append(names, b.Name)
		}
	}
	return names
}

// Layout is equal for pools with the same backends, upstreams, weights and priorities.
func (p *Pool) Layout() string { return p.layout() }

func (p *Pool) hashLayout() string {
	var lines []string
	for _, b := range p.backends {
		lines = append(lines, fmt.Sprintf("%q %d %d %q", b.Name, b.weight(), b.Priority, slices.Sorted(slices.Values(b.Origins()))))
	}
	slices.Sort(lines)
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(lines, "\n"))))
}

// Announce passes on news of the pool.
func (p *Pool) Announce(state hosts.State, reason string) {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	p.Hosts.Announce(hosts.Change{At: time.Now(), State: state, Reason: reason})
}
