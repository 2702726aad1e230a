package stats

import (
	"maps"
	"time"
)

// Result is what a request's client got.
type Result uint8

// The results.
const (
	Served  Result = iota
	Rescued        // it would otherwise have failed
	Failed
	Left // the client did, through no fault of an upstream's
	results
)

// Results counts a pool's requests, each once.
type Results struct {
	ByResult[uint64]
	RescuedBy map[string]uint64 `json:"rescued_by"`
	// Recent is set in a Snapshot.
	Recent RecentResults `json:"recent"`
	Wait   Histogram     `json:"-"`

	steps *steps[resultStep]
}

// ByResult has a count, or a list of them, for each Result.
type ByResult[T uint64 | []uint32] struct {
	Served  T `json:"served"`
	Rescued T `json:"rescued"`
	Failed  T `json:"failed"`
	Left    T `json:"left"`
}

func (b *ByResult[T]) of(r Result) *T { return [...]*T{&b.Served, &b.Rescued, &b.Failed, &b.Left}[r] }

// RecentResults is like Recent.
type RecentResults struct {
	ByResult[[]uint32]
	WaitMicros []uint32 `json:"wait_us"`
}

type resultStep struct {
	counts [results]uint32
	wait   time.Duration
}

// Note takes a request's result, the means if it was rescued, and how long its client waited for a response.
func (s *Results) Note(r Result, means string, wait time.Duration, now time.Time) {
	if s.steps == nil {
		s.steps, s.RescuedBy = new(steps[resultStep]), make(map[string]uint64)
	}
	*s.of(r)++
	if r == Rescued {
		s.RescuedBy[means]++
	}
	s.Wait.add(wait)
	recent := s.steps.at(now)
	recent.counts[r]++
	recent.wait += wait
}

// Snapshot is a copy that later requests leave alone.
func (s *Results) Snapshot(now time.Time) Results {
	c := Results{ByResult: s.ByResult, RescuedBy: make(map[string]uint64), Wait: s.Wait}
	maps.Copy(c.RescuedBy, s.RescuedBy)
	none := []uint32{}
	c.Recent = RecentResults{ByResult[[]uint32]{none, none, none, none}, none}
	for _, at := range s.steps.upTo(now) {
		var all uint32
		for r, n := range at.counts {
			list := c.Recent.of(Result(r))
			*list, all = append(*list, n), all+n
		}
		c.Recent.WaitMicros = append(c.Recent.WaitMicros, meanMicros(at.wait, all))
	}
	return c
}
