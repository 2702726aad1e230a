package hosts

import (
	"cmp"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/stats"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
)

// Host is everything that a pool knows about one upstream address.
// The registry's lock guards all but its first four fields.
type Host struct {
	Key
	Canonical  string // its address
	Endpoint   *transport.Endpoint
	PerRequest bool // a request's placeholders named it

	Probing *Probing
	// Load counts its requests and streams, which is what max_requests limits.
	Load int
	// Wanted is true if a waiting request has found it full.
	Wanted bool
	// Stalls counts the connects that were slow enough to be raced, since one last succeeded.
	Stalls   int
	Name     discovery.NameStatus
	Record   outlier.Record
	Ejection outlier.Ejection
	Limit    admission.Limit

	registry *Registry
	listings int  // by open pools
	removed  bool // by a reload
	limited  bool // as the registry counts it
	streams  map[*Stream]struct{}

	drain
	reach
	silence
	verdicts     [2]verdict
	pause        pause
	passive      passiveFailures
	warmingSince time.Time

	stats  *stats.Stats
	latest latestResults
	shown  stateHistory
	timer  *time.Timer
}

// Eligibility is the one answer to whether an upstream may serve.
type Eligibility uint8

// Ejection is apart from these: it is a preference among those that may serve.
const (
	Passing  Eligibility = iota
	Failing              // it fails a check, so only fail_open lets it serve
	Awaited              // it has no first readiness result yet
	Declines             // a deliberate no, which nothing overrides
)

// Eligibility says whether the host may serve.
func (h *Host) Eligibility() Eligibility {
	switch ready := h.verdicts[Readiness]; {
	case ready.awaited && h.listings > 0 && !h.drained:
		return Awaited
	case h.drained || h.pause.active || ready.notReady || ready.awaited:
		return Declines
	case h.failedCheck() != "":
		return Failing
	}
	return Passing
}

func (h *Host) failedProbe() string {
	return cmp.Or(h.verdicts[Liveness].failure, h.verdicts[Readiness].failure)
}

// failedCheck says which check the host fails, or "".
func (h *Host) failedCheck() string {
	if failure := h.failedProbe(); failure != "" {
		return failure
	}
	if rule := &h.registry.rules.Passive; rule.FailDuration > 0 && h.PassiveFailures() >= max(rule.MaxFails, 1) {
		return h.passive.reason
	}
	return ""
}

// Unwell reports whether the host is ejected or overloaded, or is failing the route with that key.
func (h *Host) Unwell(route uint64, now time.Time) bool {
	return h.Ejection.Cause != outlier.None || h.Record.Unwell(h.registry.routes.Peek(route), now)
}

// Warmth is the part of its full share that slow start allows the host.
func (h *Host) Warmth(slowStart time.Duration, now time.Time) float64 {
	const least = 0.1
	if h.warmingSince.IsZero() {
		return 1
	}
	return min(1, least+(1-least)*float64(now.Sub(h.warmingSince))/float64(slowStart))
}
