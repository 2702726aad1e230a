package hosts

import (
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// judge ejects or restores the host after an attempt.
func (a *Attempt) judge(failure string, err *outcome.Error, now time.Time) {
	h, e, rules := a.Host, &a.Host.Ejection, &a.Host.registry.rules
	before := e.Cause
	switch {
	case !rules.EjectUnreachable:
	case err != nil && err.Unreachable() && a.Start.Before(h.UpSince): // it began before the host's return
	case err != nil && err.Unreachable():
		e.Begin(outlier.Unreachable, failure, now)
	case err != nil && (e.Cause == outlier.Silent || !err.Sent && e.Cause == outlier.Unreachable):
		// It was given up, which is no sign that the host is back.
	case e.Cause != outlier.None && a.Start.Before(e.Since):
		// The attempt is older than the ejection, so it says nothing new.
	case failure == "":
		h.restore(now)
	case rules.EjectFaulty && h.Record.Failing() && (e.Cause == outlier.Faulty || a.standsOut()):
		e.Begin(outlier.Faulty, failure, now)
	case e.Cause == outlier.Unreachable:
		h.restore(now)
	}
	if e.Cause != before {
		h.review(now)
	}
}

// standsOut reports whether the host does worse than some peer,
// and ejecting it would leave at least half of the backend.
func (a *Attempt) standsOut() bool {
	all, ejected, outdone := 0, 1, false
	for peer := range a.backend.Hosts {
		all++
		switch {
		case peer == a.Host:
		case peer.Ejection.Cause == outlier.Faulty:
			ejected++
		case peer.Ejection.Cause == outlier.None && peer.Eligibility() <= Failing:
			outdone = outdone || peer.Record.Outdoes(&a.Host.Record)
		}
	}
	return outdone && 2*ejected <= all
}

// restore ends an ejection. Upstreams that went away together often
// return together, so the return of one has the others pinged, once a second at most.
func (h *Host) restore(now time.Time) {
	r, returned := h.registry, h.Ejection.Cause.Down()
	if h.Ejection.Cause != outlier.None {
		h.latest = latestResults{}
	}
	h.Ejection.End(now)
	if !returned {
		return
	}
	h.Record.Forgive()
	h.Stalls, h.givenUp = 0, 0
	if now.Sub(r.returnedAt) >= time.Second {
		r.returnedAt = now
		for _, other := range r.hosts {
			other.pingEjected(now)
		}
	}
}
