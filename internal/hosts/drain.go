package hosts

import (
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// Work is what an upstream is still doing.
type Work struct {
	InFlight int `json:"in_flight"`
	Streams  int `json:"streams"`
}

// Add adds other's counts.
func (w *Work) Add(other Work) {
	w.InFlight += other.InFlight
	w.Streams += other.Streams
}

// Idle reports whether there is none.
func (w Work) Idle() bool { return w == Work{} }

// Work is what the host is doing.
func (h *Host) Work() Work { return Work{h.Load - len(h.streams), len(h.streams)} }

// drain is what the operator has said about a host.
type drain struct {
	drained, drainedEverywhere bool
	drainedAt, resumedAt       time.Time
}

// canonicalAddress is equal for two spellings of one address, as a Caddyfile or a person gives it.
func canonicalAddress(address string) string {
	port := uint(80)
	if scheme, rest, ok := strings.Cut(address, "://"); ok {
		address = strings.TrimSuffix(rest, "/")
		if scheme == "https" {
			port = 443
		}
	}
	addr, err := caddy.ParseNetworkAddressWithDefaults(strings.Replace(address, "unix+h2c/", "unix/", 1), "tcp", port)
	if err != nil {
		return address
	}
	if !addr.IsUnixNetwork() {
		addr.Network, addr.Host = "tcp", strings.ToLower(strings.TrimSuffix(addr.Host, "."))
	}
	return addr.String()
}

// at takes the lock, and calls visit on each host at the address. So the methods that use it need no lock held.
func (r *Registry) at(address string, visit func(*Host)) {
	address = canonicalAddress(address)
	r.Lock()
	defer r.Unlock()
	for _, h := range r.hosts {
		if h.canonical == address {
			visit(h)
		}
	}
}

// At returns the pool's upstreams at an address, which it may spell in several ways.
func (r *Registry) At(address string) (hosts []*Host) {
	r.at(address, func(h *Host) { hosts = append(hosts, h) })
	return hosts
}

// Work reports what the upstream at an address is doing, and whether it is closed to new requests.
func (r *Registry) Work(address string) (work Work, drained bool) {
	drained = true
	r.at(address, func(h *Host) {
		work.Add(h.Work())
		drained = drained && h.drained
	})
	return work, drained
}

// DrainedSince reports whether a drain that stands was asked for after the given time.
func (r *Registry) DrainedSince(address string, since time.Time) (drained bool) {
	r.at(address, func(h *Host) { drained = drained || h.drained && h.drainedAt.After(since) })
	return drained
}

// Drain stops new requests to an upstream, and closes its streams after stream_close_delay.
// everywhere says that pools which a reload adds must drain it too.
func (r *Registry) Drain(address string, everywhere bool) {
	r.at(address, func(h *Host) {
		h.drained, h.drainedEverywhere, h.drainedAt = true, h.drainedEverywhere || everywhere, time.Now()
		h.Endpoint.Pool.SetEnabled(false)
		for s := range h.streams {
			s.closeAfter(r.rules.StreamCloseDelay, new(sync.WaitGroup))
		}
		h.review(h.drainedAt)
	})
}

// Resume undoes a drain. The operator has vouched for the upstream, so what it did or said
// before is forgotten. Its checks are asked again, unless it has just passed them.
func (r *Registry) Resume(address string, passed bool) {
	r.at(address, func(h *Host) {
		now := time.Now()
		h.drained, h.drainedEverywhere = false, false
		h.pause, h.Ejection, h.passive = pause{}, outlier.Ejection{}, passiveFailures{}
		h.Record.Forgive()
		h.setUp(now)
		h.givenUp = 0
		h.Endpoint.Pool.SetEnabled(h.listings > 0)
		if !h.removed {
			for s := range h.streams {
				s.cancelClose()
			}
		}
		if passed {
			h.verdicts = [2]verdict{{asked: now}, {asked: now}}
		} else {
			h.resumedAt = now
		}
		h.review(now)
		r.observer.HostResumed()
	})
}
