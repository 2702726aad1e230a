package balance

import "time"

// A rival whose share of errors is higher by the first of these wins nothing
// for having less load, and by the second wins nothing at all.
const (
	errorsNoise       = 0.01
	clearlyMoreErrors = 0.05
)

// pickAdaptively draws an upstream by weight, as stock would, then gives a cheaper rival the
// chance to take the request. Equals keep their shares, and the work is the same for any pool size.
func pickAdaptively[M Member](r *Request, g *Rotation, members []M, now time.Time) int {
	first := drawByWeight(&r.Random, g, members)
	if len(members) == 1 {
		return first
	}
	second := (first + 1 + r.Random.IntN(len(members)-1)) % len(members)
	drawn, rival := members[first].AsCandidate(), members[second].AsCandidate()
	errsMore := rival.Record.Errors() > 1.25*drawn.Record.Errors()+clearlyMoreErrors
	tests := r.Rescuable && drawn.Record.Suspect(now) ||
		r.Explores && drawn.Record.Neglected(r.Picks, len(members), now) && !drawn.Record.AwaitsHarmlessTrial(now)
	if errsMore || tests || rival.Record.Queueing(now) {
		return first
	}
	ratio := rival.Record.Cost(drawn.Record, r.Explores, now) / drawn.Record.Cost(rival.Record, r.Explores, now)
	load := func(c *Candidate) float64 { return 1 + float64(c.Record.Load(now))/c.Weight }
	// An error is often quick, so it makes an upstream look idle.
	if loads := load(rival) / load(drawn); loads > 1 || rival.Record.Errors() <= drawn.Record.Errors()+errorsNoise {
		ratio *= loads
	}
	if ratio < 1 && r.Random.Float64() >= ratio*ratio {
		return second
	}
	return first
}
