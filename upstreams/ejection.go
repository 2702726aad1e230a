package upstreams

import (
	"time"
)

const (
	firstEjection   = time.Second
	longestEjection = 10 * time.Second

	// Three failures in a row reach this score, and so do three in four.
	ejectionScore = 2.5
)

type ejectionKind uint8

const (
	notEjected  ejectionKind = iota
	faulty                   // it fails where its peers succeed
	unreachable              // it could not be connected to
)

type ejection struct {
	kind   ejectionKind
	reason string
	since  time.Time
	until  time.Time
	due    bool          // until has passed, so the host is owed a trial request
	length time.Duration // of the last one; kept after it ends, for a host that relapses
}

// extend sets the host aside again, for twice as long unless it has behaved for a while.
func (e *ejection) extend(now time.Time) {
	if e.kind == notEjected && now.Sub(e.until) > longestEjection {
		e.length = 0
	}
	e.length = min(max(2*e.length, firstEjection), longestEjection)
	e.until, e.due = now.Add(e.length), false
}

// judge ejects or restores the lease's host after an attempt.
func (l *Lease) judge(failure string, couldNotConnect bool, now time.Time) {
	p, h := l.pool, l.Host
	e := &h.ejection
	before := e.kind
	switch {
	case !p.Ejection:
		return
	case couldNotConnect:
		e.begin(unreachable, failure, now)
	case e.kind != notEjected && l.Start.Before(e.since):
		// The attempt is older than the ejection, so it says nothing new.
	case failure == "":
		e.end(now)
	case !p.Policy.Pinning() && h.record.score >= ejectionScore && (e.kind == faulty || l.view.singlesOut(h)):
		e.begin(faulty, failure, now)
	case e.kind == unreachable:
		e.end(now)
	}
	if e.kind != before {
		p.review(h, now)
	}
}

func (e *ejection) begin(kind ejectionKind, reason string, now time.Time) {
	if e.kind == notEjected {
		e.extend(now)
	}
	e.kind, e.reason, e.since = kind, reason, now
}

func (e *ejection) end(now time.Time) {
	if e.kind != notEjected {
		*e = ejection{length: e.length, until: now}
	}
}

// singlesOut reports whether h does worse than some peer,
// and ejecting it would leave at least half of the backend.
func (v *view) singlesOut(h *Host) bool {
	ejected, outdone := 1, false
	for _, peer := range v.serving {
		switch {
		case peer.Host == h:
		case peer.ejection.kind == faulty:
			ejected++
		case peer.ejection.kind == notEjected && !peer.declines():
			outdone = outdone || peer.record.lastWasGood && peer.record.score < h.record.score/2
		}
	}
	return outdone && 2*ejected <= len(v.serving)
}
