package outlier

import "time"

const (
	firstEjection   = time.Second
	longestEjection = 10 * time.Second
)

// Cause is why an upstream is ejected.
type Cause uint8

// It is not ejected, it fails where its peers succeed, it could not be connected to, or it has stopped answering.
const (
	None Cause = iota
	Faulty
	Unreachable
	Silent
)

// Down reports whether the upstream is taken to serve nothing at all.
func (c Cause) Down() bool { return c >= Unreachable }

// Ejection sets an upstream aside for a while.
type Ejection struct {
	Cause  Cause
	Reason string
	Since  time.Time
	Until  time.Time
	Due    bool // Until has passed, so the upstream is owed a trial

	length time.Duration // of the last one; kept after it ends, for an upstream that relapses
}

// Begin ejects the upstream, or renews the reason if it is ejected already.
func (e *Ejection) Begin(cause Cause, reason string, now time.Time) {
	if e.Cause == None {
		e.Extend(now)
	}
	e.Cause, e.Reason, e.Since = cause, reason, now
}

// Extend sets the upstream aside again, for twice as long unless it has behaved for a while.
func (e *Ejection) Extend(now time.Time) {
	if e.Cause == None && now.Sub(e.Until) > longestEjection {
		e.length = 0
	}
	e.length = min(max(2*e.length, firstEjection), longestEjection)
	e.Until, e.Due = now.Add(e.length), false
}

// End restores the upstream.
func (e *Ejection) End(now time.Time) {
	if e.Cause != None {
		*e = Ejection{length: e.length, Until: now}
	}
}
