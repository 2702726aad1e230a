package balance

import "time"

// pickAdaptively draws an upstream by weight, then gives a cheaper rival the chance to
// take the request. Equals keep their shares, and the work is the same for any pool size.
func pickAdaptively[M Member](r *Request, g *Rotation, members []M, now time.Time) int {
	drawn := drawByWeight(&r.Random, g, members)
	if len(members) == 1 || r.Explores && members[drawn].AsCandidate().Record.Neglected(r.Picks, len(members), now) {
		return drawn
	}
	rival := (drawn + 1 + r.Random.IntN(len(members)-1)) % len(members)
	cost := func(i int) float64 {
		c := members[i].AsCandidate()
		return c.Record.Cost(r.Explores, now) * (1 + float64(*c.Load)/c.Weight)
	}
	if ratio := cost(rival) / cost(drawn); ratio < 1 && r.Random.Float64() >= ratio*ratio {
		return rival
	}
	return drawn
}
