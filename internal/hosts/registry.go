// Package hosts keeps what a pool has learned about each upstream address, and hands it on
// through reloads: checks, drains, ejections, requests in flight and counters.
//
// One lock, the Registry's, guards its hosts and every pool that shares them. Methods
// of Registry and Host need it held unless they say otherwise; those of Attempt and Stream take it.
package hosts

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/stats"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
)

// Rules are the options that bear on a host's state.
type Rules struct {
	Passive reverseproxy.PassiveHealthChecks
	// EjectUnreachable and EjectFaulty allow each cause of ejection.
	EjectUnreachable, EjectFaulty bool
	// HidesFaults is false under lb_retries 0.
	HidesFaults bool
	// LearnsLimit is true under adaptive_limit.
	LearnsLimit      bool
	StreamCloseDelay time.Duration
	// Notify is told of each change of state, in order, with no lock held.
	Notify func(Change)
}

// Registry is the hosts of a pool, and of the pools that succeed it.
type Registry struct {
	sync.Mutex
	// Version rises with each change that selection must see.
	Version uint64
	// Picks counts attempts.
	Picks uint64
	// Settled is true once the first round of readiness probes is over.
	Settled bool
	// Limited counts the hosts that have a learned limit. It needs no lock.
	Limited atomic.Int32
	// Overloaded is true from when one of those limits is proven until all have gone.
	Overloaded bool

	rules     Rules
	observer  Observer
	hosts     map[Key]*Host
	byAddress map[string][]*Host // canonical
	routes    outlier.Routes

	pickedAt, returnedAt time.Time // of the last attempt, and of the last unreachable host to return

	perRequestStats *stats.Stats // shared by the hosts that requests name, to bound metric labels

	changes    []Change // not yet announced
	announcing bool
}

// Observer is the pools' side of a registry. It is called with the lock held.
type Observer interface {
	// HostsChanged follows any change that selection must see.
	HostsChanged()
	// HostFreed follows the end of a request or a stream at a host that is Wanted.
	HostFreed(*Host)
	// HostResumed says that a host's checks should be asked again.
	HostResumed()
}

// NewRegistry returns a registry with no hosts.
func NewRegistry(rules Rules, observer Observer) *Registry {
	return &Registry{Version: 1, rules: rules, observer: observer, hosts: make(map[Key]*Host), byAddress: make(map[string][]*Host)}
}

// SetRules applies a new config, and drops what that makes meaningless.
func (r *Registry) SetRules(rules Rules, now time.Time) {
	r.rules = rules
	for _, h := range r.hosts {
		if cause := h.Ejection.Cause; !rules.EjectUnreachable || cause == outlier.Faulty && !rules.EjectFaulty || cause == outlier.Silent && !rules.HidesFaults {
			h.Ejection = outlier.Ejection{}
		}
		if !rules.LearnsLimit {
			h.Limit.Drop()
		}
		h.restate(now)
	}
}

// Key identifies a host. Backend is "" unless that has settings of its own, and another may list the address too.
type Key struct{ Address, Backend string }

// Host returns the host with a key. A new one starts from the snapshot, and is not kept unless it is listed.
func (r *Registry) Host(key Key, perRequest bool, probing *Probing, snapshot Snapshot) (*Host, error) {
	if h := r.hosts[key]; h != nil {
		return h, nil
	}
	endpoint, err := transport.NewEndpoint(key.Address)
	if err != nil {
		return nil, err
	}
	endpoint.Pool.SetEnabled(false)
	h := &Host{Key: key, Endpoint: endpoint, PerRequest: perRequest, Probing: probing, registry: r, Canonical: CanonicalAddress(key.Address), stats: new(stats.Stats)}
	if perRequest {
		r.perRequestStats = cmp.Or(r.perRequestStats, h.stats)
		h.stats = r.perRequestStats
	} else {
		h.verdicts[Readiness].awaited = probing.Checks[Readiness].Fingerprint != ""
	}
	h.shown.Since = time.Now()
	if r.Picks > 0 {
		h.warmingSince = h.shown.Since
	}
	snapshot.restore(h)
	h.shown.State, h.shown.Reason = h.state()
	return h, nil
}

// List counts one more place that an open pool has for the host.
func (h *Host) List() {
	h.listings++
	if h.listings > 1 {
		return
	}
	if h.registry.hosts[h.Key] == h { // it had left, and its drain went with it
		h.drain = drain{}
		h.restate(time.Now())
	} else {
		h.registry.byAddress[h.Canonical] = append(h.registry.byAddress[h.Canonical], h)
	}
	h.registry.hosts[h.Key], h.removed = h, false
	h.Endpoint.Pool.SetEnabled(!h.drained)
}

// Listed reports whether any open pool has the host.
func (h *Host) Listed() bool { return h.listings > 0 }

// Unlist undoes List. A host that is still at work stays, so that its limits apply.
func (h *Host) Unlist() {
	h.listings--
	if h.listings > 0 {
		return
	}
	h.Endpoint.Pool.SetEnabled(false)
	if h.timer != nil {
		h.timer.Stop()
	}
	h.forgetIfIdle()
}

func (h *Host) forgetIfIdle() {
	if hosts := h.registry.hosts; h.listings == 0 && h.Load == 0 && hosts[h.Key] == h {
		delete(hosts, h.Key)
		byAddress := h.registry.byAddress
		if byAddress[h.Canonical] = slices.DeleteFunc(byAddress[h.Canonical], func(other *Host) bool { return other == h }); len(byAddress[h.Canonical]) == 0 {
			delete(byAddress, h.Canonical)
		}
	}
}

// Remove closes the host's streams, unless some pool still lists it. closing tracks those that close at once.
func (h *Host) Remove(delay time.Duration, closing *sync.WaitGroup) {
	if h.listings == 0 {
		h.removed = true
		for s := range h.streams {
			s.closeAfter(delay, closing)
		}
	}
}

// All lists the hosts that are listed or still at work.
func (r *Registry) All() []*Host { return slices.Collect(maps.Values(r.hosts)) }

// At lists those of them with a canonical address. The list is the registry's own.
func (r *Registry) At(address string) []*Host { return r.byAddress[address] }

// Changed makes selection look again, and gives waiting requests their turn.
func (r *Registry) Changed() {
	r.Version++
	r.observer.HostsChanged()
}

// Announce passes a change to Notify, on another goroutine, since event handlers may block.
func (r *Registry) Announce(change Change) {
	r.changes = append(r.changes, change)
	if r.announcing {
		return
	}
	r.announcing = true
	go func() {
		r.Lock()
		defer r.Unlock()
		for len(r.changes) > 0 {
			changes, notify := r.changes, r.rules.Notify
			r.changes = nil
			r.Unlock()
			for _, change := range changes {
				notify(change)
			}
			r.Lock()
		}
		r.announcing = false
	}()
}
