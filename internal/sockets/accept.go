package sockets

import (
	"net"
	"sync"
	"time"
)

const (
	// A port forwarder accepts, and then closes if the app is away. It takes no longer than this over it, unless it has been seen to.
	minAcceptWait = 60 * time.Millisecond
	maxAcceptWait = 250 * time.Millisecond
	// An upstream that hangs up on some requests and is not away is believed, after so many waits in vain.
	maxFalseAlarms  = 3
	falseAlarmsLast = 10 * time.Second
)

// AcceptCheck follows a hang-up. Until a new connection has stayed open for a moment, nothing is sent on one that has not.
type AcceptCheck struct {
	mu          sync.Mutex
	wait        time.Duration // 0 if there is no need to
	hungUpAt    time.Time
	confirmed   bool // one has closed
	falseAlarms int
	alarmedAt   time.Time
}

// NoteHangUp takes the time since a new connection was begun, or 0 for one that had been used.
func (a *AcceptCheck) NoteHangUp(after time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now()
	if now.Sub(a.alarmedAt) > falseAlarmsLast {
		a.falseAlarms = 0
	}
	if a.falseAlarms >= maxFalseAlarms {
		return
	}
	a.hungUpAt, a.wait = now, max(a.wait, minAcceptWait)
	if wait := minAcceptWait + 2*after; wait <= maxAcceptWait {
		a.wait = max(a.wait, wait)
	}
}

// Pending is how long a new connection must stay open, or 0.
func (a *AcceptCheck) Pending() time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.wait
}

// Passes reports whether a new connection may be used.
func (a *AcceptCheck) Passes(conn net.Conn) bool {
	wait := a.Pending()
	if wait == 0 {
		return true
	}
	start := time.Now()
	closed := closesWithin(conn, wait)
	a.mu.Lock()
	defer a.mu.Unlock()
	if closed {
		a.confirmed, a.falseAlarms, a.hungUpAt, a.wait = true, 0, time.Now(), max(a.wait, wait)
		return false
	}
	if !a.confirmed && a.wait > 0 {
		a.falseAlarms, a.alarmedAt = a.falseAlarms+1, start
	}
	if start.After(a.hungUpAt) || a.falseAlarms >= maxFalseAlarms {
		a.wait, a.confirmed = 0, false
	}
	return true
}
