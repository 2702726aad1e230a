package hosts

import (
	"fmt"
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

// Describe gives the counts in words.
func (w Work) Describe() string {
	return fmt.Sprintf("%d in flight and %d streaming", w.InFlight, w.Streams)
}

// Idle reports whether there is none.
func (w Work) Idle() bool { return w == Work{} }

// Work is what the host is doing.
func (h *Host) Work() Work { return Work{h.Load - len(h.streams), len(h.streams)} }

// drain is what the operator has said about a host.
type drain struct {
	drained, retired bool
	resumedAt        time.Time
}

// CanonicalAddress is equal for two spellings of one address, as a Caddyfile or a person gives it.
func CanonicalAddress(address string) string {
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

// Drained reports whether the operator has closed the host to new requests.
func (h *Host) Drained() bool { return h.drained }

// Retired reports whether a switch has taken its traffic.
func (h *Host) Retired() bool { return h.retired }

// Override says whether the host is drained, and whether a switch has taken its traffic. Either closes its streams
// after stream_close_delay. It reports whether that is a change.
func (h *Host) Override(drained, retired bool, now time.Time) bool {
	if drained == h.drained && retired == h.retired {
		return false
	}
	resumed := h.drained && !drained
	h.drained, h.retired = drained, retired
	h.Endpoint.Pool.SetEnabled(!drained && h.listings > 0)
	for s := range h.streams {
		if drained || retired {
			s.closeAfter(h.registry.rules.StreamCloseDelay, new(sync.WaitGroup))
		} else if !h.removed {
			s.cancelClose()
		}
	}
	if resumed {
		h.Forgive(false, now)
	}
	h.restate(now)
	return true
}

// Forgive forgets what the host did or said before, since the operator has vouched for it.
// Its checks are asked again, unless it has just passed them. Registry.Changed must follow.
func (h *Host) Forgive(passed bool, now time.Time) {
	h.pause, h.Ejection, h.passive = pause{}, outlier.Ejection{}, passiveFailures{}
	h.Record.Forgive()
	h.setUp(now)
	h.givenUp, h.latest = 0, latestResults{}
	if passed {
		h.verdicts = [2]verdict{{asked: now}, {asked: now}}
	} else {
		h.resumedAt = now
		h.registry.observer.HostResumed()
	}
	h.restate(now)
}
