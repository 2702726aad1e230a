// Package history remembers what a pool's requests have done lately: its retry budget, its counters, its failed requests, and which requests were at a crash.
package history

import (
	"maps"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/stats"
)

const budgetWindow = 10 // seconds

// History is what a pool's requests have done lately. It outlives reloads.
type History struct {
	mu       sync.Mutex
	seconds  [budgetWindow]second
	counts   Counts
	failures []Failure // oldest first

	Crashes Crashes
}

type second struct {
	unix              int64
	requests, repeats int
}

// Counts are a pool's totals.
type Counts struct {
	Requests  uint64            `json:"requests"`
	Retries   map[string]uint64 `json:"retries"`        // by cause
	Denied    map[string]uint64 `json:"retries_denied"` // by reason
	Refused   uint64            `json:"refused"`        // with connection_limit_reached
	Hedges    uint64            `json:"hedges"`
	HedgesWon uint64            `json:"hedges_won"`
	Results   stats.Results     `json:"results"`
}

// New returns an empty history.
func New() *History {
	return &History{counts: Counts{Retries: map[string]uint64{}, Denied: map[string]uint64{}}}
}

// Counts returns the totals so far.
func (h *History) Counts() Counts {
	h.mu.Lock()
	defer h.mu.Unlock()
	c := h.counts
	c.Retries, c.Denied = maps.Clone(c.Retries), maps.Clone(c.Denied)
	c.Results = c.Results.Snapshot(time.Now())
	return c
}

// Count changes the totals.
func (h *History) Count(change func(*Counts)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	change(&h.counts)
}

func (h *History) at(now time.Time) *second {
	unix := now.Unix()
	s := &h.seconds[unix%budgetWindow]
	if s.unix != unix {
		*s = second{unix: unix}
	}
	return s
}

// NoteRequest adds to the budget.
func (h *History) NoteRequest(now time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.at(now).requests++
	h.counts.Requests++
}

// Spend takes one repeat from the budget. It returns the way to give that back, or nil if there is none left.
func (h *History) Spend(percent, perSecond float64) (refund func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	current := h.at(now)
	var requests, repeats int
	for _, s := range h.seconds {
		if current.unix-s.unix < budgetWindow {
			requests, repeats = requests+s.requests, repeats+s.repeats
		}
	}
	if float64(repeats+1) > float64(requests)*percent/100+perSecond*budgetWindow {
		return nil
	}
	current.repeats++
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if current.unix == now.Unix() {
			current.repeats--
		}
	}
}
