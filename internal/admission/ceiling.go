package admission

import "time"

const (
	// A cut that leaves latency at this share or more has had no effect. It takes so many in a row to show that.
	unchangedShare, unchangedProbes = 0.87, 2
	// A limit under this is too small to cut.
	leastCeiling = 3
)

// ceiling keeps a limit from growing because its floor has risen. A probe cannot tell a slower app from other instances'
// queue, so each would aim above what the others had made, without end. And a slower app has no more workers than it had.
type ceiling struct {
	floor     time.Duration // that is trusted
	size      float64       // the last that was on target by that floor
	recent    time.Duration // the mean of a few rounds
	unchanged int
}

func (c *ceiling) binds(latency time.Duration) bool { return latency > c.floor+targetWait(c.floor) }

func (c *ceiling) noteRound(latency time.Duration) {
	c.recent += (latency - c.recent) / 3
	if !c.binds(c.recent) {
		c.unchanged = 0
	}
}

// bound takes a round of measurement, and returns as much of the wanted size as the limit may have.
func (c *ceiling) bound(wanted float64, round measurement) float64 {
	if !c.binds(round.latency) {
		c.size = max(round.size, min(wanted, c.size))
		return wanted
	}
	return min(wanted, max(c.size, leastCeiling))
}

// noteCut takes the latency after a cut that all instances made together.
func (c *ceiling) noteCut(after time.Duration) {
	c.unchanged++
	if float64(after) < unchangedShare*float64(c.recent) {
		c.unchanged = 0
	}
}

// noteFloor takes a probe's result, and the size that it would set.
func (c *ceiling) noteFloor(floor time.Duration, size float64) {
	switch {
	case c.floor == 0, c.unchanged >= unchangedProbes:
		c.floor, c.size = floor, size
	case floor < c.floor:
		c.floor = (c.floor + floor) / 2
	}
}
