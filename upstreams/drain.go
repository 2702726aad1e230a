package upstreams

import (
	"strings"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2"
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

func (h *Host) work() Work { return Work{h.inFlight, len(h.streams)} }

// CanonicalAddress is equal for two spellings of one address, as a Caddyfile or a person gives it.
func CanonicalAddress(address string) string {
	port := uint(80)
	if scheme, rest, ok := strings.Cut(address, "://"); ok {
		if address = strings.TrimSuffix(rest, "/"); scheme == "https" {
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

// at calls visit, with the lock held, on each host at the address.
func (p *Pool) at(address string, visit func(*Host)) {
	address = CanonicalAddress(address)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, h := range p.hosts {
		if h.canonical == address {
			visit(h)
		}
	}
}

// Hosts returns the pool's upstreams at an address, which it may spell in several ways.
func (p *Pool) Hosts(address string) (hosts []*Host) {
	p.at(address, func(h *Host) { hosts = append(hosts, h) })
	return hosts
}

// Work reports what the upstream at an address is doing, and whether it is closed to new requests.
func (p *Pool) Work(address string) (work Work, drained bool) {
	drained = true
	p.at(address, func(h *Host) {
		work.Add(h.work())
		drained = drained && h.drained
	})
	return work, drained
}

// DrainedSince reports whether a drain that stands was asked for after the given time.
func (p *Pool) DrainedSince(address string, since time.Time) (drained bool) {
	p.at(address, func(h *Host) { drained = drained || h.drained && h.drainedAt.After(since) })
	return drained
}

// Drain stops new requests to an upstream, and closes its streams after stream_close_delay.
// everywhere says that pools which a reload adds must drain it too.
func (p *Pool) Drain(address string, everywhere bool) {
	p.at(address, func(h *Host) {
		h.drained, h.drainedEverywhere, h.drainedAt = true, h.drainedEverywhere || everywhere, time.Now()
		h.Endpoint.SetPooling(false)
		for s := range h.streams {
			s.closeAfter(p.StreamCloseDelay, new(sync.WaitGroup))
		}
		p.review(h, h.drainedAt)
	})
}

// Resume undoes a drain. The operator has vouched for the upstream, so what it did or said
// before is forgotten. Its checks are asked again, unless it has just passed them.
func (p *Pool) Resume(address string, passed bool) {
	p.at(address, func(h *Host) {
		now := time.Now()
		h.drained, h.drainedEverywhere = false, false
		h.backOff, h.ejection, h.record.score, h.passiveFails = backOff{}, ejection{}, 0, nil
		h.Endpoint.SetPooling(h.listings > 0)
		if !h.removed {
			for s := range h.streams {
				s.reprieve()
			}
		}
		if passed {
			h.verdicts = [2]verdict{{asked: now}, {asked: now}}
		} else {
			h.resumedAt = now
		}
		p.review(h, now)
		p.wakeChecks()
	})
}
