package stats

import (
	"math"
	"slices"
	"time"
)

// Recent counts are kept for recentSteps steps of recentStep each.
const (
	recentStep  = 5 * time.Second
	recentSteps = 60
)

// steps keeps a T for each recent step.
type steps[T step | resultStep] [recentSteps]struct {
	number int64
	counts T
}

func stepNumber(t time.Time) int64 { return t.Unix() / int64(recentStep/time.Second) }

func (s *steps[T]) at(now time.Time) *T {
	number := stepNumber(now)
	at := &s[number%recentSteps]
	if at.number != number {
		at.number, at.counts = number, *new(T)
	}
	return &at.counts
}

// upTo lists them, oldest first, from the first that was used. s may be nil.
func (s *steps[T]) upTo(now time.Time) (list []T) {
	last := stepNumber(now)
	for number := last - recentSteps + 1; number <= last && s != nil; number++ {
		if at := s[number%recentSteps]; at.number == number {
			list = append(list, at.counts)
		} else if list != nil {
			list = append(list, *new(T))
		}
	}
	return list
}

// Histogram counts times by the first of Bounds that they do not exceed.
type Histogram struct {
	Counts [len(Bounds) + 1]uint64
	Sum    time.Duration
}

// Bounds are in seconds.
var Bounds = [...]float64{0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60}

func (h *Histogram) add(d time.Duration) {
	bucket, _ := slices.BinarySearch(Bounds[:], d.Seconds())
	h.Counts[bucket]++
	h.Sum += d
}

func meanMicros(sum time.Duration, n uint32) uint32 {
	return uint32(min(sum.Microseconds()/int64(max(n, 1)), math.MaxUint32))
}
