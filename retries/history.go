package retries

import (
	"maps"
	"sync"
	"time"
)

const budgetWindow = 10 // seconds

// History is what a pool's requests have done lately. It outlives reloads.
type History struct {
	mu      sync.Mutex
	seconds [budgetWindow]second
	counts  Counts

	crashes crashes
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
	Hedges    uint64            `json:"hedges"`
	HedgesWon uint64            `json:"hedges_won"`
}

// NewHistory returns an empty history.
func NewHistory() *History {
	return &History{counts: Counts{Retries: map[string]uint64{}, Denied: map[string]uint64{}}}
}

// Counts returns the totals so far.
func (h *History) Counts() Counts {
	h.mu.Lock()
	defer h.mu.Unlock()
	c := h.counts
	c.Retries, c.Denied = maps.Clone(c.Retries), maps.Clone(c.Denied)
	return c
}

func (h *History) count(change func(*Counts)) {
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

func (h *History) noteRequest(now time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.at(now).requests++
	h.counts.Requests++
}

// spend takes one repeat from the budget. It returns the way to give that back, or nil if there is none left.
func (h *History) spend(p *Policy) (refund func()) {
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
	if float64(repeats+1) > float64(requests)*p.percent/100+p.perSecond*budgetWindow {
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
