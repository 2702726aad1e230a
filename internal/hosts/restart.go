package hosts

import (
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// maxPings bounds those that hang at one host. A new one finds its return sooner than TCP would send a SYN again.
const maxPings = 128

// Unreachable hosts are pinged for this long after the pool's last request.
const pingsLast = 5 * time.Minute

const soonerPings = 250 * time.Millisecond

// reach is whether a host can be connected to. Unlike ejection, it cannot be turned off.
type reach struct {
	// Down is why the latest connect failed, or why a ping must show that one works. It is nil otherwise.
	Down *outcome.Error
	// AwaySince is when it became Away, or zero.
	AwaySince time.Time
	// UpSince is when it last came back.
	UpSince time.Time
	// LostRepeats counts the repeats that it has hung up on since it last answered or came back.
	LostRepeats int

	restarting bool // it has been down, and has not passed its checks since
	pings      int  // under way
	pingedAt   time.Time
}

// Away reports whether the host cannot serve for a reason that a restart explains.
func (h *Host) Away() bool {
	return h.Down != nil || h.Eligibility() == Declines || h.restarting && h.failedProbe() != ""
}

func (h *Host) restateReach(now time.Time) {
	if !h.Away() {
		h.AwaySince, h.restarting = time.Time{}, false
	} else if h.AwaySince.IsZero() {
		h.AwaySince = now
	}
}

// noteReach takes an attempt's result.
func (a *Attempt) noteReach(err *outcome.Error, now time.Time) {
	a.Unreached = err != nil && err.Unreachable() && !err.Refused
	switch h := a.Host; {
	case a.Unreached && !a.Start.Before(h.UpSince):
		h.restarting = true
		h.setDown(err, now)
	case err == nil && h.Down != nil && (a.Start.After(h.AwaySince) || h.Down.BacklogFull()):
		h.setUp(now)
		h.review(now)
	}
}

func (h *Host) setDown(err *outcome.Error, now time.Time) {
	if h.Down == nil {
		h.Down, h.AwaySince = new(*err), now
		h.review(now)
	}
}

func (h *Host) setUp(now time.Time) { h.Down, h.UpSince, h.LostRepeats = nil, now, 0 }

// Hurry looks for the return of a host that is Down. If it cannot be pinged, the next request must.
func (h *Host) Hurry(now time.Time) {
	if h.Probing.Ping == nil {
		h.setUp(now)
		h.review(now)
	} else if h.pings < maxPings {
		h.ping()
	}
}

// pingEjected finds out whether an ejected host is back, so that no client's request has to. It reports whether it can.
func (h *Host) pingEjected(now time.Time) bool {
	r := h.registry
	can := h.Ejection.Cause == outlier.Unreachable && h.Probing.Ping != nil && !h.PerRequest && h.listings > 0 && now.Sub(r.pickedAt) < pingsLast
	if can && h.pings == 0 {
		h.ping()
	}
	return can
}

// PingSooner is for an ejected host whose peers have a queue, which its return would end.
func (h *Host) PingSooner(now time.Time) {
	if now.Sub(h.pingedAt) >= soonerPings {
		h.pingEjected(now)
	}
}

func (h *Host) ping() {
	h.pings, h.pingedAt = h.pings+1, time.Now()
	go func(ping func(*Host) bool) {
		connected := ping(h)
		h.registry.Lock()
		defer h.registry.Unlock()
		h.pings--
		now, ejected := time.Now(), h.Ejection.Cause == outlier.Unreachable
		if !connected {
			h.passive.restarted = h.passive.restarted || h.Down != nil
		} else if ejected || h.Down != nil {
			if ejected {
				h.restore(now)
			}
			h.setUp(now)
			if h.passive.wanted {
				h.Pardon(now)
			}
			h.review(now)
		}
	}(h.Probing.Ping)
}
