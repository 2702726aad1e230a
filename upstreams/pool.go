package upstreams

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/members"
)

// Pool is one handler's backends, in one config.
type Pool struct {
	Config
	// Hosts is shared with the pool's predecessors and successors. Its lock guards all that can change here.
	Hosts *hosts.Registry

	shared         *sharedState
	backends       []*backend
	priorities     [][]*backend          // lowest first, without those of weight 0
	selector       reverseproxy.Selector // another module's, or nil
	perRequest     bool                  // some backend's upstreams depend on the request
	hasPlugins     bool
	discovers      bool
	hasMaxRequests bool // as far as the config shows
	probed         []*Probed
	layout         func() string
	overrides      Overrides
	trial          *backend // that a gradual switch is moving traffic to

	stop              context.CancelFunc // ends the background lookups; nil unless active
	activated, closed bool
}

// sharedState is what successive pools share, beside their hosts.
type sharedState struct {
	current      *Pool
	overriddenBy *Pool // the last to have applied its overrides to the hosts
	pools        int   // that are not closed
	queue        admission.Queue
	recovery     members.Recovery
	lastSafe     time.Time // when a request last came that could be retried
	failingOpen  bool      // as last announced
}

type backend struct {
	*Backend
	index  int
	share  int // its weight, unless a switch says otherwise
	source members.Source

	fixed *memberSet            // unless its upstreams depend on the request
	sets  map[string]*memberSet // all of them
}

// NewPool makes a pool that shares what its predecessor, if any, has learned.
// Upstreams that are new to it start from the snapshot. It can serve at once, but
// changes nothing and sends nothing of its own until Activate.
func NewPool(config Config, predecessor *Pool, snapshot hosts.Snapshot) *Pool {
	p := &Pool{Config: config, selector: config.Policy.Plugin()}
	p.layout = sync.OnceValue(p.hashLayout)
	p.addProbed(&p.Probing)
	if predecessor != nil {
		p.shared, p.Hosts = predecessor.shared, predecessor.Hosts
	} else {
		p.shared = &sharedState{current: p}
		p.Hosts = hosts.NewRegistry(p.Rules, p.shared)
		p.shared.queue.Lock = p.Hosts
	}
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	p.shared.pools++
	p.hasPlugins = p.selector != nil
	rank := 0
	for i, config := range config.Backends {
		b := &backend{Backend: config, index: i, share: config.weight(), sets: make(map[string]*memberSet)}
		b.source = members.Source{
			Spec: &b.spec, Registry: p.Hosts, Probing: cmp.Or(b.Probing, &p.Probing), Policy: p.Policy, FailOpen: p.FailOpen,
			Queue: &p.shared.queue, Hold: p.Hold,
			TopLevel: b.Implicit, Limit: cmp.Or(b.MaxRequests, p.MaxRequests, p.Passive.UnhealthyRequestCount), FirstRank: rank,
		}
		if b.Probing != nil {
			p.addProbed(b.Probing)
			if p.mayShareAddress(config) {
				b.source.Backend = b.Name
			}
		}
		p.hasMaxRequests = p.hasMaxRequests || b.source.Limit > 0 || slices.ContainsFunc(b.Upstreams, func(u *reverseproxy.Upstream) bool { return u.MaxRequests > 0 })
		rank += len(b.spec.Static)
		p.backends = append(p.backends, b)
		p.hasPlugins, p.perRequest, p.discovers = p.hasPlugins || b.spec.HasPlugin, p.perRequest || b.spec.PerRequest(), p.discovers || b.spec.Dynamic()
		p.inheritMembers(b, predecessor, snapshot)
		b.source.Verified = b.fixed == nil || !b.fixed.NeedsNames(b.client) ||
			!slices.ContainsFunc(b.fixed.Members, func(m *members.Member) bool { return m.Host.Name == discovery.NameUnasked })
	}
	p.priorities = byPriority(p.backends)
	return p
}

func byPriority(backends []*backend) (priorities [][]*backend) {
	backends = slices.DeleteFunc(slices.Clone(backends), func(b *backend) bool { return b.share == 0 })
	slices.SortStableFunc(backends, func(a, b *backend) int { return cmp.Compare(a.Priority, b.Priority) })
	for i, b := range backends {
		if i == 0 || b.Priority != backends[i-1].Priority {
			priorities = append(priorities, nil)
		}
		last := len(priorities) - 1
		priorities[last] = append(priorities[last], b)
	}
	return priorities
}

// Activate makes p the pool that speaks for its hosts, once its config has started.
func (p *Pool) Activate() {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	p.shared.current.stopLookups()
	now := time.Now()
	p.shared.current.setActive(false, now)
	p.shared.current, p.shared.overriddenBy, p.activated = p, nil, true
	p.setActive(true, now)
	p.Hosts.SetRules(p.Rules, now)
	p.startLookups(now)
	p.Hosts.Changed()
}

func (p *Pool) setActive(active bool, now time.Time) {
	for _, b := range p.backends {
		b.source.Active = active
		for h := range b.hosts {
			if active {
				h.SetProbing(b.source.Probing, now)
			}
		}
	}
}

// Close lets go of the pool's upstreams, and reports whether another pool goes on with
// its hosts. Requests that it has accepted go on too. Streams to the upstreams that no
// pool has any more are closed; closing tracks those that close at once.
func (p *Pool) Close(closing *sync.WaitGroup) (succeeded bool) {
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	p.stopLookups()
	p.closed = true
	p.shared.pools--
	mine := slices.Collect(p.listed)
	for _, b := range p.backends {
		b.source.DrainedAt = time.Time{} // no resume will reach it. Its hosts stay drained until one does
		for _, set := range b.sets {
			set.Drop()
		}
	}
	if p.shared.pools == 0 {
		mine = append(mine, p.Hosts.All()...)
	}
	for _, h := range mine {
		h.Remove(p.StreamCloseDelay, closing)
	}
	p.Hosts.Changed()
	return p.shared.pools > 0
}

// HasPlugins reports whether other modules see a request, and so may keep it.
func (p *Pool) HasPlugins() bool { return p.hasPlugins }

// listed calls yield with each upstream of the pool, once. The lock must be held.
func (p *Pool) listed(yield func(*hosts.Host) bool) {
	seen := make(map[*hosts.Host]bool)
	for _, b := range p.backends {
		for h := range b.hosts {
			if !seen[h] && !yield(h) {
				return
			}
			seen[h] = true
		}
	}
}

func (b *backend) hosts(yield func(*hosts.Host) bool) {
	for _, set := range b.sets {
		for _, m := range set.Members {
			if !yield(m.Host) {
				return
			}
		}
	}
}

// HostsChanged implements hosts.Observer.
func (s *sharedState) HostsChanged() {
	s.queue.Review()
	if p := s.current; !p.closed && (p.FailOpen != nil || s.failingOpen) {
		p.announceFailingOpen()
	}
}

// HostFreed implements hosts.Observer. Requests that were held for a restart come first.
func (s *sharedState) HostFreed(h *hosts.Host) {
	load := h.Load
	s.queue.Dispatch(func(reason admission.Reason) bool { return h.Load > load || reason == admission.AskPlugin })
	s.queue.Fill()
	h.Wanted = s.queue.Len() > 0 // by those further back, for all we know
}

// HostResumed implements hosts.Observer.
func (s *sharedState) HostResumed() { s.current.wakeChecks() }
