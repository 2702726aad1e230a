package hosts

import (
	"maps"
	"slices"
	"time"
)

// Recent counts are kept for recentSteps steps of recentStep each.
const (
	recentStep  = 5 * time.Second
	recentSteps = 60
)

// LatencyBounds are the upper bounds of the latency histogram, in seconds.
var LatencyBounds = [...]float64{0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10}

var statusClasses = [...]string{1: "1xx", "2xx", "3xx", "4xx", "5xx", "6xx", "7xx", "8xx", "9xx"}

// Stats counts an upstream's attempts.
type Stats struct {
	Attempts uint64            `json:"attempts"`
	Failures uint64            `json:"failures"`
	Outcomes map[string]uint64 `json:"outcomes,omitempty"` // by class of status or of error

	LastError   string    `json:"last_error,omitempty"`
	LastErrorAt time.Time `json:"last_error_at,omitzero"`

	Latency    [len(LatencyBounds) + 1]uint64 `json:"-"` // responses by bucket
	LatencySum time.Duration                  `json:"-"`

	steps *[recentSteps]step
}

type step struct {
	number                    int64
	attempts, failures, timed uint32
	latency                   time.Duration
}

func stepNumber(t time.Time) int64 { return t.Unix() / int64(recentStep/time.Second) }

func (s *Stats) noteAttempt(r Report, failure string, now time.Time) {
	if s.steps == nil {
		s.steps, s.Outcomes = new([recentSteps]step), make(map[string]uint64)
	}
	number := stepNumber(now)
	recent := &s.steps[number%recentSteps]
	if recent.number != number {
		*recent = step{number: number}
	}
	s.Attempts++
	recent.attempts++
	if failure != "" {
		s.Failures++
		recent.failures++
		s.noteError(failure, now)
	}
	if r.Err != nil {
		s.Outcomes[string(r.Err.Class)]++
		return
	}
	s.Outcomes[statusClasses[r.Status/100]]++
	if r.Waited >= 0 {
		bucket, _ := slices.BinarySearch(LatencyBounds[:], r.Waited.Seconds())
		s.Latency[bucket]++
		s.LatencySum += r.Waited
		recent.timed++
		recent.latency += r.Waited
	}
}

func (s *Stats) noteError(what string, now time.Time) { s.LastError, s.LastErrorAt = what, now }

func (s *Stats) snapshot() Stats {
	c := *s
	c.Outcomes, c.steps = maps.Clone(s.Outcomes), nil
	return c
}

// Recent is an upstream's counts in each recent step, oldest first.
// It leaves out the steps before the first that had an attempt.
type Recent struct {
	Attempts []uint32 `json:"attempts"`
	Failures []uint32 `json:"failures"`
	// The mean time to the response header, in microseconds.
	LatencyMicros []uint32 `json:"latency_us"`
}

func (s *Stats) recent(now time.Time) Recent {
	r := Recent{[]uint32{}, []uint32{}, []uint32{}}
	last := stepNumber(now)
	for number := last - recentSteps + 1; number <= last && s.steps != nil; number++ {
		at := s.steps[number%recentSteps]
		if at.number != number {
			if len(r.Attempts) == 0 {
				continue
			}
			at = step{}
		}
		r.Attempts = append(r.Attempts, at.attempts)
		r.Failures = append(r.Failures, at.failures)
		r.LatencyMicros = append(r.LatencyMicros, uint32(at.latency.Microseconds()/int64(max(at.timed, 1))))
	}
	return r
}
