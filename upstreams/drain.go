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

// with calls change on each host at the address, and reports their work and whether there are any.
func (p *Pool) with(address string, change func(*Host)) (work Work, found bool) {
	address = CanonicalAddress(address)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, h := range p.hosts {
		if h.canonical == address {
			change(h)
			work.Add(h.work())
			found = true
		}
	}
	return work, found
}

// Work reports what the upstream at an address is doing, and whether the pool has it.
func (p *Pool) Work(address string) (Work, bool) { return p.with(address, func(*Host) {}) }

// Drain stops new requests to an upstream, and closes its streams after stream_close_delay.
// everywhere says that pools which a reload adds must drain it too.
func (p *Pool) Drain(address string, everywhere bool) (Work, bool) {
	return p.with(address, func(h *Host) {
		h.drained, h.drainedEverywhere = true, h.drainedEverywhere || everywhere
		h.Endpoint.SetPooling(false)
		for s := range h.streams {
			s.closeAfter(p.StreamCloseDelay, new(sync.WaitGroup))
		}
		p.review(h, time.Now())
	})
}

// Resume undoes a drain. The operator has vouched for the upstream,
// so what it did or said before is forgotten, and its checks are asked again.
func (p *Pool) Resume(address string) (Work, bool) {
	return p.with(address, func(h *Host) {
		h.drained, h.drainedEverywhere = false, false
		h.backOff, h.ejection, h.record.score = backOff{}, ejection{}, 0
		h.Endpoint.SetPooling(h.listings > 0)
		if !h.removed {
			for s := range h.streams {
				s.reprieve()
			}
		}
		h.resumedAt = time.Now()
		p.review(h, h.resumedAt)
		p.wakeChecks()
	})
}
