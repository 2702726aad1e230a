package history

import (
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/stats"
)

// KeptFailures is how many a pool keeps.
const KeptFailures = 100

// Failure is a request that failed. It has no query and no header, since those may hold secrets.
type Failure struct {
	At     time.Time `json:"at"`
	Pool   string    `json:"pool"`
	Method string    `json:"method"`
	Path   string    `json:"path"`
	Status int       `json:"status"`
	// Error is the type of the proxy's own, or what else the status does not show.
	Error      string `json:"error,omitempty"`
	WaitMillis int64  `json:"wait_ms"`
	Trail      string `json:"trail"`
	Hint       string `json:"hint,omitempty"`
}

// NoteResult is stats.Results' Note.
func (h *History) NoteResult(r stats.Result, means string, wait time.Duration, now time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.counts.Results.Note(r, means, wait, now)
}

// NoteFailure keeps it among the latest.
func (h *History) NoteFailure(f Failure) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failures = append(h.failures[max(0, len(h.failures)+1-KeptFailures):], f)
}

// Failures returns the latest, oldest first.
func (h *History) Failures() []Failure {
	h.mu.Lock()
	defer h.mu.Unlock()
	return append([]Failure{}, h.failures...)
}
