package upstreams

import (
	"time"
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
	// Question is equal for checks that ask the same thing, and "" for none.
	// A verdict survives a reload only if it is unchanged.
	Question string
	// The results in a row that it takes to change the verdict.
	Fails, Passes int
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
	// Urgent is true if it is new, or has been resumed since its last result.
	Urgent bool
}

// Result is what one probe found.
type Result struct {
	Host     *Host
	Started  time.Time
	Failure  string // "" unless it failed
	NotReady bool
	// Inconclusive is true for a failure that was this machine's own, such as a lack of descriptors.
	Inconclusive bool
}

// Subjects lists the upstreams to probe.
func (p *Pool) Subjects(check Check) []Subject {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.expireViews(time.Now())
	var subjects []Subject
	for h := range p.listed {
		if v := h.verdicts[check]; !h.perRequest {
			subjects = append(subjects, Subject{
				Host: h, Passing: v.failure == "", Suspect: v.failure == "" && v.streak > 0, Urgent: !v.asked.After(h.resumedAt),
			})
		}
	}
	return subjects
}

// Wake signals when a check has new upstreams to probe, or requests have begun to wait.
func (p *Pool) Wake(check Check) <-chan struct{} { return p.wake[check] }

func (p *Pool) wakeChecks() {
	for _, wake := range p.wake {
		select {
		case wake <- struct{}{}:
		default:
		}
	}
}

// Apply takes probe results, all in one step.
func (p *Pool) Apply(check Check, results ...Result) {
	p.mu.Lock()
	defer p.mu.Unlock()
	config := p.current.Checks[check]
	if config.Question != p.Checks[check].Question {
		return // a reload has overtaken these probes
	}
	now, changed := time.Now(), false
	for _, r := range results {
		h := r.Host
		v, before := &h.verdicts[check], h.verdicts[check]
		if r.Inconclusive || r.Started.Before(v.asked) {
			continue
		}
		v.take(r, config)
		if r.Failure != "" {
			h.stats.noteError(r.Failure, now)
		}
		passed := r.Failure == "" && !r.NotReady
		returns := check == Readiness && passed && h.backOff.endsAtPass(r.Started)
		if returns {
			h.backOff = backOff{}
		}
		if returns || v.awaited != before.awaited || v.notReady != before.notReady || v.failure != before.failure {
			if passed && h.ejection.kind == unreachable {
				h.ejection = ejection{}
			}
			p.restate(h, now)
			changed = true
		}
	}
	if changed {
		p.settled = p.settled || !p.awaitsAny()
		p.changed()
	}
}

func (v *verdict) take(r Result, config CheckConfig) {
	v.asked, v.awaited, v.notReady = r.Started, false, r.NotReady
	needed := config.Passes
	if r.Failure != "" {
		needed = config.Fails
	}
	agrees := (r.Failure == "") == (v.failure == "")
	if v.streak++; agrees || v.streak >= needed {
		v.failure, v.streak = r.Failure, 0
	}
}

func (l *ledger) awaitsAny() bool {
	for _, h := range l.hosts {
		if h.verdicts[Readiness].awaited {
			return true
		}
	}
	return false
}

// backOff is an upstream's own request, in a response, to get no more for now.
type backOff struct {
	active bool
	reason string
	since  time.Time
	until  time.Time // zero if a readiness pass ends it
}

func (b backOff) endsAtPass(probeStarted time.Time) bool {
	return b.active && b.until.IsZero() && probeStarted.After(b.since)
}

const (
	defaultBackOff = 5 * time.Second
	maxBackOff     = 30 * time.Second
)

// BackOff stops new requests to the lease's upstream because it asked for that.
// retryAfter is negative if it did not say for how long.
func (l *Lease) BackOff(reason string, retryAfter time.Duration) {
	p, now := l.pool, time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	b := backOff{active: true, reason: reason, since: now}
	if retryAfter >= 0 {
		b.until = now.Add(min(retryAfter, maxBackOff))
	} else if p.current.Checks[Readiness].Question == "" || l.Host.perRequest {
		b.until = now.Add(defaultBackOff)
	}
	l.Host.backOff = b
	p.review(l.Host, now)
}
