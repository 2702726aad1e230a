// Package stats counts an upstream's attempts, for the operator. It has no lock.
package stats

import (
	"maps"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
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

// NoteAttempt takes a status or else an error, the upstream's time unless that is negative, and why it was a failure, if it was.
func (s *Stats) NoteAttempt(status int, err *outcome.Error, waited time.Duration, failure string, now time.Time) {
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
		s.NoteError(failure, now)
	}
	if err != nil {
		s.Outcomes[string(err.Class)]++
		return
	}
	s.Outcomes[statusClasses[status/100]]++
	if waited >= 0 {
		bucket, _ := slices.BinarySearch(LatencyBounds[:], waited.Seconds())
		s.Latency[bucket]++
		s.LatencySum += waited
		recent.timed++
		recent.latency += waited
	}
}

// NoteError keeps the latest error.
func (s *Stats) NoteError(what string, now time.Time) { s.LastError, s.LastErrorAt = what, now }

// Snapshot is a copy that later attempts leave alone.
func (s *Stats) Snapshot() Stats {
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

// Recent returns the counts of the last five minutes.
func (s *Stats) Recent(now time.Time) Recent {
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
