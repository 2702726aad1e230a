package upstreams

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"
)

// Pool is one handler's backends, in one config.
type Pool struct {
	Config
	*ledger

	backends   []*backend
	priorities [][]*backend // lowest first, without those of weight 0
	perRequest bool         // some backend's upstreams depend on the request
	hasPlugins bool
	discovers  bool
	wake       [2]chan struct{} // for each Check

	// Guarded by the ledger's lock.
	stop              context.CancelFunc // ends the background lookups; nil unless active
	activated, closed bool
}

type backend struct {
	*Backend
	index      int
	seed       uint64
	firstRank  int  // the position of its first upstream, for weighted_round_robin
	templated  bool // an address or a name has request placeholders
	perRequest bool // templated, or it has a plugin's source

	// Guarded by the ledger's lock.
	fixed    *view            // unless perRequest
	views    map[string]*view // all of them
	verified bool             // its host names have been looked up, or need not be
}

// NewPool makes a pool that shares what its predecessor, if any, has learned.
// Upstreams that are new to it start from memory. It can serve at once, but
// changes nothing and sends nothing of its own until Activate.
func NewPool(config Config, predecessor *Pool, memory Memory) *Pool {
	p := &Pool{Config: config}
	for check := range p.wake {
		if p.Checks[check].Question != "" {
			p.wake[check] = make(chan struct{}, 1)
		}
	}
	if predecessor != nil {
		p.ledger = predecessor.ledger
	} else {
		p.ledger = &ledger{current: p, hosts: make(map[string]*Host), version: 1}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pools++
	p.hasPlugins = p.Policy.find(func(p *Policy) bool { return p.kind == plugin }) != nil
	rank := 0
	for i, config := range config.Backends {
		b := &backend{Backend: config, index: i, seed: xxhash.Sum64String(config.Name), firstRank: rank, views: make(map[string]*view)}
		rank += len(b.static)
		b.templated = slices.ContainsFunc(b.Origins(), isTemplate)
		hasPlugin := slices.ContainsFunc(b.sources, func(s source) bool { return s.plugin != nil })
		b.perRequest, p.hasPlugins = b.templated || hasPlugin, p.hasPlugins || hasPlugin
		p.backends = append(p.backends, b)
		p.perRequest = p.perRequest || b.perRequest
		p.discovers = p.discovers || len(b.sources) > 0
		p.adoptViews(b, predecessor, memory)
		b.verified = !p.needsNames(b) || !slices.ContainsFunc(b.fixed.members, func(m *member) bool { return m.name == nameUnasked })
	}
	p.priorities = byPriority(p.backends)
	return p
}

func byPriority(backends []*backend) (priorities [][]*backend) {
	backends = slices.DeleteFunc(slices.Clone(backends), func(b *backend) bool { return b.weight() == 0 })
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
	p.mu.Lock()
	defer p.mu.Unlock()
	previous := p.current
	previous.pause()
	p.current, p.activated = p, true
	var ctx context.Context
	ctx, p.stop = context.WithCancel(context.Background())
	now := time.Now()
	for _, h := range p.hosts {
		for check := range p.Checks {
			if question := p.Checks[check].Question; question != previous.Checks[check].Question {
				h.verdicts[check] = verdict{awaited: h.verdicts[check].awaited && question != ""}
			}
		}
		if h.backOff.endsAtPass(now) && p.Checks[Readiness].Question == "" {
			h.backOff.until = now.Add(defaultBackOff)
		}
		if !p.Ejection || h.ejection.kind == faulty && p.Policy.Pinning() {
			h.ejection = ejection{}
		}
		p.restate(h, now)
	}
	for _, b := range p.backends {
		if b.fixed != nil {
			p.refresh(b.fixed, now)
		}
		if p.needsNames(b) {
			go p.verifyNames(ctx, b, b.fixed.members)
		}
	}
	p.changed()
}

func (p *Pool) pause() {
	if p.stop != nil {
		p.stop()
		p.stop = nil
	}
	for _, b := range p.backends {
		if b.fixed != nil && b.fixed.timer != nil {
			b.fixed.timer.Stop()
		}
	}
}

// Close lets go of the pool's upstreams, and reports whether another pool goes
// on with its ledger. Requests that it has accepted go on too. Streams to the
// upstreams that no pool has any more are closed; closing tracks those that close at once.
func (p *Pool) Close(closing *sync.WaitGroup) (succeeded bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pause()
	p.closed = true
	p.pools--
	var mine []*Host
	for _, b := range p.backends {
		for _, v := range b.views {
			for _, m := range v.members {
				mine = append(mine, m.Host)
			}
			p.dropView(v)
		}
	}
	if p.pools == 0 {
		mine = slices.AppendSeq(mine, maps.Values(p.hosts))
	}
	for _, h := range mine {
		if h.listings == 0 {
			h.removed = true
			for s := range h.streams {
				s.closeAfter(p.StreamCloseDelay, closing)
			}
		}
	}
	p.changed()
	return p.pools > 0
}

// HasPlugins reports whether other modules see a request, and so may keep it.
func (p *Pool) HasPlugins() bool { return p.hasPlugins }

// listed calls yield with each upstream of the pool, once. The lock must be held.
func (p *Pool) listed(yield func(*Host) bool) {
	seen := make(map[*Host]bool)
	for _, b := range p.backends {
		for _, v := range b.views {
			for _, m := range v.members {
				if !seen[m.Host] && !yield(m.Host) {
					return
				}
				seen[m.Host] = true
			}
		}
	}
}
