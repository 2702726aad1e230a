// Package outlier judges which upstreams are failing, slow or silent beside their peers.
// It knows nothing of selection, and has no lock.
package outlier

import "time"

const (
	latencyFloor  = 5 * time.Millisecond
	maxScore      = 5
	scoreDecay    = 0.8
	ejectionScore = 2.5
)

// Record is how an upstream has done lately.
type Record struct {
	latency     time.Duration // smoothed
	sampledAt   time.Time
	score       float64 // rises by one with each failure
	lastWasGood bool
	awaited     int       // attempts that have no response header yet
	silentSince time.Time // the start of the first attempt since the last response
	pickedAt    time.Time
	pickedAs    uint64 // the pool's count of picks at that time
}

// Begin notes an attempt.
func (r *Record) Begin(pick uint64, now time.Time) {
	r.pickedAt, r.pickedAs = now, pick
	r.awaited++
	if r.silentSince.IsZero() {
		r.silentSince = now
	}
}

// End notes that an attempt is no longer awaited.
func (r *Record) End(answered bool) {
	r.awaited--
	if answered || r.awaited == 0 {
		r.silentSince = time.Time{}
	}
}

// NoteLatency takes a sample.
func (r *Record) NoteLatency(sample time.Duration, failed bool, started, now time.Time) {
	gain := 0.1
	if sample < r.latency {
		if failed {
			return
		}
		gain = 0.3
	}
	if !r.sampledAt.IsZero() {
		gain = max(gain, min(1, started.Sub(r.sampledAt).Seconds()))
	}
	r.latency += time.Duration(gain * float64(sample-r.latency))
	r.sampledAt = now
}

// NoteResult takes a success or a failure.
func (r *Record) NoteResult(failed bool) {
	r.lastWasGood = !failed
	if failed {
		r.score = min(r.score+1, maxScore)
	} else {
		r.score *= scoreDecay
	}
}

// Forgive forgets the failures.
func (r *Record) Forgive() { r.score = 0 }

// Failing reports whether it fails about three requests in four.
func (r *Record) Failing() bool { return r.score >= ejectionScore }

// Outdoes reports whether it does clearly better than another.
func (r *Record) Outdoes(other *Record) bool { return r.lastWasGood && r.score < other.score/2 }

// Cost estimates how bad a choice the upstream is.
func (r *Record) Cost(explores bool, now time.Time) float64 {
	latency := r.latency
	if !r.silentSince.IsZero() {
		latency = max(latency, now.Sub(r.silentSince))
	}
	penalty := 1 + 20*r.score
	if explores {
		penalty = 1 + 4*max(0, r.score-1)
	}
	return float64(latency+latencyFloor) * penalty
}

// Neglected reports whether it has been avoided for so long that it may have recovered.
func (r *Record) Neglected(picks uint64, peers int, now time.Time) bool {
	if picks-r.pickedAs < 10*uint64(peers) {
		return false
	}
	pause := 10 * r.latency
	if !r.silentSince.IsZero() {
		pause = now.Sub(r.silentSince) * 3 / 4
	}
	return now.Sub(r.pickedAt) >= min(max(pause, firstEjection), longestEjection)
}
