// Package stats counts an upstream's attempts and a pool's results, for the operator. It has no lock.
package stats

import (
	"maps"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

var statusClasses = [...]string{1: "1xx", "2xx", "3xx", "4xx", "5xx", "6xx", "7xx", "8xx", "9xx"}

// Stats counts an upstream's attempts.
type Stats struct {
	Attempts uint64            `json:"attempts"`
	Failures uint64            `json:"failures"`
	Outcomes map[string]uint64 `json:"outcomes,omitempty"` // by class of status or of error

	LastError   string    `json:"last_error,omitempty"`
	LastErrorAt time.Time `json:"last_error_at,omitzero"`

	Latency Histogram `json:"-"`

	steps *steps[step]
}

type step struct {
	attempts, failures, timed uint32
	latency                   time.Duration
}

// NoteAttempt takes a status or else an error, the upstream's time unless that is negative, and why it was a failure, if it was.
func (s *Stats) NoteAttempt(status int, err *outcome.Error, waited time.Duration, failure string, now time.Time) {
	if s.steps == nil {
		s.steps, s.Outcomes = new(steps[step]), make(map[string]uint64)
	}
	recent := s.steps.at(now)
	s.Attempts++
	recent.attempts++
	if failure != "" {
		s.NoteFailure(failure, now)
	}
	if err != nil {
		s.Outcomes[string(err.Class)]++
		return
	}
	s.Outcomes[statusClasses[status/100]]++
	if waited >= 0 {
		s.Latency.add(waited)
		recent.timed++
		recent.latency += waited
	}
}

// NoteFailure counts an attempt that has been noted as a failure too.
func (s *Stats) NoteFailure(what string, now time.Time) {
	s.Failures++
	s.steps.at(now).failures++
	s.NoteError(what, now)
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
	// The responses that were timed, and their mean time to the header, in microseconds.
	Responses     []uint32 `json:"responses"`
	LatencyMicros []uint32 `json:"latency_us"`
}

// Recent returns the counts of the last five minutes.
func (s *Stats) Recent(now time.Time) Recent {
	r := Recent{[]uint32{}, []uint32{}, []uint32{}, []uint32{}}
	for _, at := range s.steps.upTo(now) {
		r.Attempts, r.Failures, r.Responses = append(r.Attempts, at.attempts), append(r.Failures, at.failures), append(r.Responses, at.timed)
		r.LatencyMicros = append(r.LatencyMicros, meanMicros(at.latency, at.timed))
	}
	return r
}
