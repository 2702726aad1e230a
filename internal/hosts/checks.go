package hosts

import (
	"context"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// Check is one of the two questions that probes ask.
type Check int

// Is the upstream alive, and does it want requests?
const (
	Liveness Check = iota
	Readiness
)

// CheckConfig says how probe results become a verdict.
type CheckConfig struct {
	// Fingerprint is equal for checks that ask the same thing, and "" for none.
	// A verdict survives a reload only if it is unchanged.
	Fingerprint string
	// The results in a row that it takes to change the verdict.
	Fails, Passes int
}

// Probing is how the hosts of a pool, or of one backend, are checked.
type Probing struct {
	Checks [2]CheckConfig
	// Ping reports whether a host can be connected to. It is nil if only a request can tell.
	Ping func(*Host) bool
	// Verify runs the checks now, or else connects, and returns the first failure.
	Verify func(context.Context, *Host) error
}

// SetProbing applies a new config, and drops the verdicts that it makes meaningless.
func (h *Host) SetProbing(p *Probing, now time.Time) {
	if p == h.Probing {
		return
	}
	for check, config := range p.Checks {
		if config.Fingerprint != h.Probing.Checks[check].Fingerprint {
			h.verdicts[check] = verdict{awaited: h.verdicts[check].awaited && config.Fingerprint != ""}
		}
	}
	if h.pause.endsAtPass(now) && p.Checks[Readiness].Fingerprint == "" {
		h.pause.until = now.Add(defaultPause)
	}
	h.Probing = p
	h.restate(now)
}

type verdict struct {
	awaited  bool   // there has to be a first result before the host serves
	notReady bool   // a deliberate no
	failure  string // why the check is failing, or ""
	streak   int    // of results that contradict failure
	asked    time.Time
}

// Subject is an upstream to probe.
type Subject struct {
	Host *Host
	// Passing is true if the check's verdict is not a failure.
	Passing bool
	// Suspect is true if it is passing, but its last result was a failure.
	Suspect bool
	// KeptOut is true if a pass of the check is what it needs in order to serve.
	KeptOut bool
	// Urgent is true if it is new, or has been resumed since its last result.
	Urgent bool
}

// Result is what one probe found.
type Result struct {
	Host     *Host
	Started  time.Time
	Failure  string // "" unless it failed
	NotReady bool
	// Away is true for a failure that a restart explains: no connection, or one that ended early.
	Away bool
	// Inconclusive is true for a failure that was this machine's own, such as a lack of descriptors.
	Inconclusive bool
}

// Subject describes the host to a check.
func (h *Host) Subject(check Check) Subject {
	v := h.verdicts[check]
	keptOut := !h.drained && (v.failure != "" || v.notReady || check == Readiness && h.pause.active && h.pause.until.IsZero())
	return Subject{Host: h, KeptOut: keptOut, Passing: v.failure == "", Suspect: v.failure == "" && v.streak > 0, Urgent: !v.asked.After(h.resumedAt)}
}

// Apply takes the lock, and applies the results of the check with that fingerprint all in one step.
func (r *Registry) Apply(check Check, fingerprint string, results ...Result) {
	r.Lock()
	defer r.Unlock()
	now, changed := time.Now(), false
	for _, result := range results {
		h := result.Host
		v, before := &h.verdicts[check], h.verdicts[check]
		config := h.Probing.Checks[check]
		if result.Inconclusive || result.Started.Before(v.asked) || config.Fingerprint != fingerprint { // a reload may have overtaken it
			continue
		}
		v.take(result, config)
		if result.Failure != "" {
			h.stats.NoteError(result.Failure, now)
		}
		passed := result.Failure == "" && !result.NotReady
		returns := check == Readiness && passed && h.pause.endsAtPass(result.Started)
		if returns {
			h.pause = pause{}
		}
		news := result.Away && v.failure != "" && !h.restarting
		h.restarting = h.restarting || news
		if returns || news || v.awaited != before.awaited || v.notReady != before.notReady || v.failure != before.failure {
			if passed && h.Ejection.Cause == outlier.Unreachable {
				h.Ejection = outlier.Ejection{}
				h.setUp(now)
			}
			h.restate(now)
			changed = true
		}
	}
	if changed {
		r.Settled = r.Settled || !r.awaitsAny()
		r.Changed()
	}
}

func (v *verdict) take(r Result, config CheckConfig) {
	v.asked, v.awaited, v.notReady = r.Started, false, r.NotReady
	needed := config.Passes
	if r.Failure != "" {
		needed = config.Fails
	}
	agrees := (r.Failure == "") == (v.failure == "")
	v.streak++
	if agrees || v.streak >= needed {
		v.failure, v.streak = r.Failure, 0
	}
}

func (r *Registry) awaitsAny() bool {
	for _, h := range r.hosts {
		if h.verdicts[Readiness].awaited {
			return true
		}
	}
	return false
}

// pause is an upstream's own request, in a response, to get no more for now.
type pause struct {
	active bool
	reason string
	since  time.Time
	until  time.Time // zero if a readiness pass ends it
}

func (p pause) endsAtPass(probeStarted time.Time) bool {
	return p.active && p.until.IsZero() && probeStarted.After(p.since)
}

const (
	defaultPause = 5 * time.Second
	maxPause     = 30 * time.Second
)

// Pause stops new requests to the attempt's upstream because it asked for that.
// retryAfter is negative if it did not say for how long.
func (a *Attempt) Pause(reason string, retryAfter time.Duration) {
	h, now := a.Host, time.Now()
	h.registry.Lock()
	defer h.registry.Unlock()
	h.pause = pause{active: true, reason: reason, since: now}
	if retryAfter >= 0 {
		h.pause.until = now.Add(min(retryAfter, maxPause))
	} else if h.Probing.Checks[Readiness].Fingerprint == "" || h.PerRequest {
		h.pause.until = now.Add(defaultPause)
	}
	h.review(now)
}
