package http1

import "time"

const (
	// A new connection that has had no answer for this long may be waiting for a slot.
	acceptDelay = 100 * time.Millisecond
	// A wait is unusual at this many times the usual one.
	acceptFactor = 3
	// A backlog that moves with no slot freed is trusted to go on for this many times as long as it has done so.
	trustFactor = 5
	// The longest time fades by one part in so many with each request.
	longestMemory = 64
	// The shortest times grow by at most one part in so many of the time that passes.
	shortestMemory = 16
	// The load can do without a connection that has been idle for this long.
	spareAfter = 20 * time.Millisecond
)

// accepts tells an upstream that lacks slots from one that is only slow over each new connection.
// A connection closed for the second kind is dialled again and joins the same backlog, which then never ends.
type accepts struct {
	longest     time.Duration // that a request has lately taken on a reused connection, or 0
	shortest    time.Duration // that one has lately taken on a new connection, once it had a slot
	shortestGap time.Duration // lately, between the answers on two new connections that overlapped

	acceptedAt   time.Time // when a new connection last had an answer, or finished its handshake
	unaidedUntil time.Time // until when the backlog is trusted to move with no slot freed
}

func (a *accepts) noteReuse(took time.Duration) {
	a.longest = max(took, a.longest-a.longest/longestMemory)
}

// noteAnswer takes the times when a new connection was made and when a slot was last freed, which is zero if none was for it.
func (a *accepts) noteAnswer(made, freed time.Time, backlog bool) {
	now := time.Now()
	switch {
	case !backlog || !a.accepting():
		a.unaidedUntil = now
	case now.Sub(freed) > 2*a.longest: // a slot that it was waiting for would have brought the answer sooner
		// Time counts, not connections: a worker that has just started fills all its slots at once.
		a.unaidedUntil = now.Add(max(a.unaidedUntil.Sub(now), 0) + trustFactor*now.Sub(a.acceptedAt))
	}
	took, gap := min(now.Sub(made), now.Sub(freed)), min(now.Sub(made), now.Sub(a.acceptedAt))
	if !a.unaided() {
		gap = min(gap, took) // the rest was our delay in freeing a slot
	}
	if a.shortest > 0 {
		growth := min(now.Sub(a.acceptedAt), acceptDelay) / shortestMemory
		took, gap = min(took, a.shortest+growth), min(gap, a.shortestGap+growth)
	}
	a.shortest, a.shortestGap, a.acceptedAt = took, gap, now
}

func (a *accepts) unaided() bool { return time.Now().Before(a.unaidedUntil) }

// longestGap is how long the upstream may take between two new connections when it has slots for them.
func (a *accepts) longestGap() time.Duration {
	if a.longest == 0 {
		return acceptDelay // the gaps may be only slow requests
	}
	return max(acceptDelay, acceptFactor*(a.shortestGap-a.longest))
}

// accepting reports whether new connections are getting through, if slowly.
func (a *accepts) accepting() bool { return time.Since(a.acceptedAt) < a.longestGap() }

// overdue reports whether a connection made then should have had its answer.
func (a *accepts) overdue(made time.Time) bool {
	return a.longest > 0 && time.Since(made) > max(2*a.shortest, acceptFactor*a.longest)
}

// spare reports whether a connection that has been idle for so long may be closed for one that waits.
func (a *accepts) spare(idle time.Duration) bool {
	switch {
	case !a.accepting():
		return true
	case a.unaided():
		return idle >= a.longestGap()*3/2 // before Puma's thread leaves it, which would pass for another unaided accept
	default:
		return idle >= spareAfter
	}
}
