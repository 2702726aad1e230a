package upstreams

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/members"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outage"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
)

const (
	// maxMemberSets bounds the state that request placeholders can create in one backend.
	maxMemberSets = 1024

	// A plugin does not say when an answer is out of date, so unused ones expire.
	pluginAnswerLifetime = 30 * time.Second
)

// memberSet is a members.Set, in its backend.
type memberSet struct {
	members.Set
	backend *backend
	timer   *time.Timer // for its next lookup
	usedAt  time.Time
	// A retry cannot use every member, so it must not stand in the way of a first attempt.
	lanes [2]admission.Lane
}

func (p *Pool) newMemberSet(b *backend, e discovery.Expansion, snapshot hosts.Snapshot) *memberSet {
	set := &memberSet{Expansion: e, Source: &b.source, Dropped: p.closed, backend: b}
	set.HurryLookups = func(interval time.Duration, now time.Time) {
		if set.Hurry(interval) {
			p.refresh(set, now)
		}
	}
	b.sets[e.Key] = set
	p.rebuild(set, snapshot)
	return set
}

func (p *Pool) rebuild(set *memberSet, snapshot hosts.Snapshot) {
	set.Rebuild(snapshot)
	if !p.overrides.equal(Overrides{}) {
		p.overrideHosts(time.Now())
		p.Hosts.Version++
		wake.Up(p.overrides.Rebuilt)
	}
	p.wakeChecks()
}

// inheritMembers gives a new backend its first sets, with the answers that its predecessor had.
func (p *Pool) inheritMembers(b *backend, predecessor *Pool, snapshot hosts.Snapshot) {
	var old []*backend
	if predecessor != nil {
		old = predecessor.backends
	}
	if at := slices.IndexFunc(old, func(old *backend) bool { return b.spec.CanInherit(&old.spec) }); at >= 0 {
		for _, set := range old[at].sets {
			p.newMemberSet(b, b.spec.Inherit(set.Expansion), snapshot).usedAt = set.usedAt
		}
	} else if !b.spec.PerRequest() {
		p.newMemberSet(b, b.spec.Expand(nil, false), snapshot)
	}
	if !b.spec.PerRequest() {
		b.fixed = b.latestSet()
	}
	for _, old := range old {
		for key, set := range b.sets {
			if was := cmp.Or(old.sets[key], old.fixed); was != nil && old.Name == b.Name {
				set.Outage.Inherit(&was.Outage)
			}
		}
	}
}

// setFor finds or makes the set for a request's expansion.
func (p *Pool) setFor(b *backend, e discovery.Expansion, now time.Time) *memberSet {
	set := b.sets[e.Key]
	if set == nil {
		if len(b.sets) >= maxMemberSets {
			slices.MinFunc(slices.Collect(maps.Values(b.sets)), byUse).evict()
		}
		var previous outage.Outage
		if !b.spec.Templated && len(b.sets) > 0 { // a plugin has changed its answer
			previous = b.latestSet().Outage
		}
		set = p.newMemberSet(b, e, nil)
		set.Outage.Inherit(&previous)
	}
	set.usedAt = now
	p.refresh(set, now)
	return set
}

func byUse(a, b *memberSet) int { return a.usedAt.Compare(b.usedAt) }

func (b *backend) latestSet() *memberSet {
	return slices.MaxFunc(slices.Collect(maps.Values(b.sets)), byUse)
}

func (set *memberSet) evict() {
	set.Drop()
	delete(set.backend.sets, set.Key)
}

// expirePluginAnswers forgets those that newer ones have replaced.
func (p *Pool) expirePluginAnswers(now time.Time) {
	for _, b := range p.backends {
		if b.spec.Templated || len(b.sets) < 2 {
			continue
		}
		latest := b.latestSet()
		for _, set := range b.sets {
			if set != latest && now.Sub(set.usedAt) > pluginAnswerLifetime {
				set.evict()
			}
		}
	}
}

func (p *Pool) startLookups(now time.Time) {
	var ctx context.Context
	ctx, p.stop = context.WithCancel(context.Background())
	for _, b := range p.backends {
		if b.fixed != nil {
			p.refresh(b.fixed, now)
		}
		if b.fixed != nil && b.fixed.NeedsNames(b.client) {
			go b.source.VerifyNames(ctx, b.client.Resolver, b.fixed.Members)
		}
	}
}

func (p *Pool) stopLookups() {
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

// refresh starts the set's lookups that are due. No request waits for any but the first.
func (p *Pool) refresh(set *memberSet, now time.Time) {
	due, next := set.StartDue(now)
	for _, l := range due {
		go p.lookUp(set, l)
	}
	// Other sets are refreshed when they are used.
	if set != set.backend.fixed || p.stop == nil || next.IsZero() {
		return
	}
	if set.timer != nil {
		set.timer.Stop()
	}
	set.timer = time.AfterFunc(next.Sub(now), func() {
		p.Hosts.Lock()
		defer p.Hosts.Unlock()
		if p.stop != nil {
			p.refresh(set, time.Now())
		}
	})
}

func (p *Pool) lookUp(set *memberSet, l *discovery.Lookup) {
	found, err := l.Run()
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	now := time.Now()
	changed, problem := l.Finish(found, err, now)
	if problem != "" && !set.backend.spec.Templated && p.shared.pools > 0 {
		p.Hosts.Announce(hosts.Change{At: now, State: hosts.LookupFailed, Reason: problem})
	}
	if changed {
		p.rebuild(set, nil)
	}
	if p.stop != nil && set == set.backend.fixed {
		p.refresh(set, now)
	}
	p.Hosts.Changed()
}
