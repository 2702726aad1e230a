package upstreams

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outage"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// hold is a request's wait for a restart.
type hold struct {
	asked     bool      // whether it falls back
	fallsBack bool      // the error routes have another proxy for it
	held      bool      // it has waited, and so leaves it to pings to try hosts that are down
	heldSince time.Time // the first time
	holdUntil time.Time
	unreached []*hosts.Host // that it has failed to connect to

	// These describe the latest pick.
	away    []*memberSet // that it could have used
	holding bool         // it should wait for one of those
	paced   *memberSet   // which is back, and has others to serve first
}

// mayHold reports whether the request, which has nowhere to go, should wait: for a set that is away, or for its turn after that.
func (s *Selection) mayHold(now time.Time) bool {
	p, until := s.pool, time.Time{}
	for _, set := range s.away {
		if end := set.Outage.Meet(set.AwaySince, now).Add(p.Hold); end.After(until) && (p.AlwaysHold || set.Drained || set.Outage.Answered()) {
			until = end
		}
	}
	if limit := s.heldSince.Add(p.Hold); !s.heldSince.IsZero() && (limit.Before(until) || s.sawFull) {
		until = limit
	}
	s.holdUntil = until
	return now.Before(until) && !s.fallsBack && (s.held || !s.sawFull)
}

func (s *Selection) beginHold(now time.Time) {
	if s.Owner != nil && !s.asked { // it may yet turn out to have a fallback
		return
	}
	for _, set := range s.away {
		window := outage.Burst
		if set.Source.Probing.Ping == nil { // a request has to find out
			window = 1
		}
		set.Outage.Pace(window)
		s.pool.shared.recovery.Watch(&set.Set, s.holdUntil)
	}
	maps.DeleteFunc(s.tried, func(h *hosts.Host, _ bool) bool { return h.Away() })
	s.held, s.heldSince, s.downTried, s.raced = true, cmp.Or(s.heldSince, now), 0, false
}

// awaitsTurn reports whether the set is back, and has older requests to catch up on. New ones do not wait for that, as they would not in stock.
func (s *Selection) awaitsTurn(set *memberSet, now time.Time) bool {
	return s.held && set.Outage.Full() && set.AwaySince.IsZero() && len(s.tried) == 0 && now.Sub(s.heldSince) < 2*s.pool.Hold
}

// Held reports whether the request has waited for a restart.
func (s *Selection) Held() bool { return s.held }

// outageErr is the error that a request would have met, had it not waited in vain. It may be nil.
func (s *Selection) outageErr() *outcome.Error {
	for _, set := range s.away {
		for _, m := range set.Serving {
			if err := m.Host.Down; s.held && err != nil && m.Host.Eligibility() == hosts.Passing {
				return new(*err)
			}
		}
	}
	return nil
}

// forgetReturned lets the request go back to the hosts that have returned since it failed to connect, and reports whether there are any.
func (s *Selection) forgetReturned(now time.Time) (returned bool) {
	s.unreached = slices.DeleteFunc(s.unreached, func(h *hosts.Host) bool {
		_, tried := s.tried[h]
		if tried && h.Down == nil && now.Sub(s.arrival) < s.pool.Hold {
			delete(s.tried, h)
			tried, returned, s.downTried = false, true, 0
		}
		return !tried
	})
	return returned
}

// pardon ends the passive failures of restarts, for a request that has no other upstream. It reports whether there were any.
func (s *Selection) pardon(reached int, now time.Time) (pardoned bool) {
	if p := s.pool; p.Passive.FailDuration > 0 && p.HidesFaults && len(s.tried) == 0 {
		for _, b := range slices.Concat(p.priorities[:reached+1]...) {
			for h := range s.setOf(b).Hosts {
				pardoned = h.Pardon(now) || pardoned
			}
		}
	}
	return pardoned
}

// Restarted reports whether the lease's host has come back since the given time.
func (s *Selection) Restarted(l *Lease, since time.Time) bool {
	s.pool.Hosts.Lock()
	defer s.pool.Hosts.Unlock()
	return l.Host.UpSince.After(since)
}

// Renew lets the request start over, and wait for another restart.
func (s *Selection) Renew() {
	s.StartOver()
	s.heldSince = time.Time{}
}
