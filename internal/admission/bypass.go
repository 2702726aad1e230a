package admission

import "time"

const (
	// A route's requests can be kept waiting if this share of about so many took this long. Three in a row are enough.
	waitedShare, waitedMemory, waitedTime = 0.15, 16, minTarget / 2
	// A route must then be quick for longer than any probe keeps the queue empty.
	quickAgainAfter = 5 * time.Second
)

// Bypass tells a route that is not waiting in any queue of the upstream's, such as files that a server in front of the
// app answers. Its requests take no place, and its answers, which would overtake the queue and hide it, are no evidence.
type Bypass struct {
	slowShare float64
	waitedAt  time.Time
	quick     bool
}

// Bypasses reports whether the route does.
func (b *Bypass) Bypasses() bool { return b.quick }

// NoteTook takes the time of one of its requests, whether that was answered or given up.
func (b *Bypass) NoteTook(took time.Duration, now time.Time) {
	b.slowShare -= b.slowShare / waitedMemory
	if took < waitedTime {
		b.quick = now.Sub(b.waitedAt) > quickAgainAfter
		return
	}
	b.slowShare += 1.0 / waitedMemory
	if b.slowShare > waitedShare || !b.quick {
		b.quick, b.waitedAt = false, now
	}
}
