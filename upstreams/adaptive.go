package upstreams

import (
	"math/rand/v2"
	"time"
)

const (
	// Added to each latency, so that noise among fast upstreams moves no traffic.
	latencyFloor = 5 * time.Millisecond

	maxScore   = 5
	scoreDecay = 0.8 // for each success

	// Without a retryable request for this long, the others have to do the exploring.
	explorerDrought = time.Second
)

// trackRecord is how an upstream has done lately.
type trackRecord struct {
	latency   time.Duration // smoothed
	sampledAt time.Time

	score       float64 // rises by one with each failure
	lastWasGood bool

	awaited     int       // attempts that have no response header yet
	silentSince time.Time // the start of the first attempt since the last response

	pickedAt time.Time
	pickedAs uint64 // the ledger's count of picks at that time
}

func (r *trackRecord) noteLatency(sample time.Duration, started, now time.Time) {
	gain := 0.1
	if sample < r.latency {
		gain = 0.3
	}
	// The longer the host went unused, the less its history is worth.
	if !r.sampledAt.IsZero() {
		gain = max(gain, min(1, started.Sub(r.sampledAt).Seconds()))
	}
	r.latency += time.Duration(gain * float64(sample-r.latency))
	r.sampledAt = now
}

func (r *trackRecord) noteResult(failed bool) {
	if r.lastWasGood = !failed; failed {
		r.score = min(r.score+1, maxScore)
	} else if r.score *= scoreDecay; r.score < 0.01 {
		r.score = 0
	}
}

// cost estimates how bad a choice m is. A hung upstream reports nothing, so its
// silence counts as latency. A request that cannot be retried is wary of a single
// failure; one that can be ignores it, and so finds out whether there are more.
func (m *member) cost(explores bool, now time.Time) float64 {
	r := &m.record
	latency := r.latency
	if !r.silentSince.IsZero() {
		latency = max(latency, now.Sub(r.silentSince))
	}
	penalty := 1 + 20*r.score
	if explores {
		penalty = 1 + 4*max(0, r.score-1)
	}
	return float64(latency+latencyFloor) * (1 + float64(m.inFlight)/m.weight) * penalty
}

// adaptive draws an upstream by weight, then gives a cheaper rival the chance to
// take the request. Equals keep their shares, and the work is the same for any pool size.
func (s *Selection) adaptive(g *group, candidates []*member, now time.Time) *member {
	drawn := g.drawByWeight(candidates)
	if len(candidates) == 1 || s.explores && s.neglected(drawn, len(candidates), now) {
		return drawn
	}
	at := rand.IntN(len(candidates) - 1)
	if candidates[at] == drawn {
		at = len(candidates) - 1
	}
	rival := candidates[at]
	if ratio := rival.cost(s.explores, now) / drawn.cost(s.explores, now); ratio < 1 && rand.Float64() >= ratio*ratio {
		return rival
	}
	return drawn
}

// neglected reports whether m has been avoided for so long that it may have recovered.
func (s *Selection) neglected(m *member, peers int, now time.Time) bool {
	r := &m.record
	if s.pool.picks-r.pickedAs < 10*uint64(peers) {
		return false
	}
	pause := 10 * r.latency
	if !r.silentSince.IsZero() {
		pause = now.Sub(r.silentSince) * 3 / 4
	}
	return now.Sub(r.pickedAt) >= min(max(pause, firstEjection), longestEjection)
}
