package hosts

import (
	"slices"
	"strconv"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// passiveFailures are those that count under stock's fail_duration.
type passiveFailures struct {
	marks     []mark
	reason    string // of the last
	restarted bool   // a connect has failed while there were marks
	wanted    bool   // a request has since had no other upstream
}

type mark struct {
	until time.Time
	lost  bool // there was no connection, or it closed
}

func (p *passiveFailures) expire(now time.Time) {
	p.marks = slices.DeleteFunc(p.marks, func(m mark) bool { return !now.Before(m.until) })
	if len(p.marks) == 0 {
		p.restarted, p.wanted = false, false
	}
}

// PassiveFailures is how many count now.
func (h *Host) PassiveFailures() int { return len(h.passive.marks) }

// passiveFailure says why the attempt counts under fail_duration, or "".
func (a *Attempt) passiveFailure(r Report, now time.Time) string {
	rule := &a.Host.registry.rules.Passive
	switch took, limit := now.Sub(a.Start), time.Duration(rule.UnhealthyLatency); {
	case rule.FailDuration <= 0 || r.SkipPassive:
	case r.Err != nil:
		if r.Err.UpstreamFault() && !r.Err.Refused { // stock retries a refused stream without counting it
			return r.Err.Error()
		}
	case slices.ContainsFunc(rule.UnhealthyStatus, func(bad int) bool { return caddyhttp.StatusCodeMatches(r.Status, bad) }):
		return "status " + strconv.Itoa(r.Status)
	case limit > 0 && took >= limit:
		return "took " + took.Round(time.Millisecond).String()
	}
	return ""
}

func (h *Host) failPassively(why string, err *outcome.Error, now time.Time) {
	const kept = 100 // beyond max_fails, they only show in a placeholder
	rules, p := &h.registry.rules, &h.passive
	unreachable, hungUp := err != nil && err.Unreachable(), err != nil && err.HungUp()
	oldest := max(0, len(p.marks)+1-max(kept, rules.Passive.MaxFails))
	p.marks = append(p.marks[oldest:], mark{now.Add(time.Duration(rules.Passive.FailDuration)), unreachable || hungUp})
	p.reason, p.restarted = "passive: "+why, p.restarted || unreachable
	// No request will now connect, so only a ping can tell whether this is a restart.
	if hungUp && rules.HidesFaults && h.Probing.Ping != nil && h.Down == nil && h.Eligibility() == Failing {
		h.setDown(err, now)
		h.ping()
	}
	h.review(now)
}

// Pardon ends the passive failures that a restart caused, if the host accepts connections again, and reports whether it did.
// Otherwise they end when it does, or the first of a pool to return would get all of its requests.
func (h *Host) Pardon(now time.Time) bool {
	p := &h.passive
	p.wanted = h.Down != nil
	if !p.restarted || p.wanted {
		return false
	}
	p.marks, p.restarted = slices.DeleteFunc(p.marks, func(m mark) bool { return m.lost }), false
	h.review(now)
	return true
}
