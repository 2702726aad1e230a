package hosts

import (
	"math/bits"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

const (
	// A host fails most requests with this many failures, if they are most of its last 64 results. So many in a row decide either way.
	leastFailures, decidingRun = 5, 10
	run                        = 1<<decidingRun - 1
	// A host that is not answering counts as a last resort for this long after it was used as one.
	lastResortLasts = 10 * time.Second
)

// latestResults is for the state that the operator sees. Selection goes by the host's Record, which compares it with its peers.
type latestResults struct {
	failed       uint64 // a bit for each, the latest lowest
	count        int
	failure      string // the latest, while it fails most
	lastResortAt time.Time
}

// noteResult takes an attempt's failure, or "".
func (h *Host) noteResult(failure string, now time.Time) {
	l := &h.latest
	l.failed, l.count = l.failed<<1, min(l.count+1, 64)
	switch {
	case failure != "":
		h.noteFailure(failure, now)
	case l.failure != "" && l.failed&run == 0:
		l.failed, l.count, l.failure = 0, 64, ""
		h.restate(now)
	}
}

// noteFailure turns the latest success into a failure.
func (h *Host) noteFailure(failure string, now time.Time) {
	l := &h.latest
	l.failed |= l.failed + 1
	if n := bits.OnesCount64(l.failed); l.failure != failure && (l.failure != "" || l.failed&run == run || n >= leastFailures && 2*n > l.count) {
		l.failure = failure
		h.restate(now)
	}
}

// noteLastResort takes a request that is about to be sent, and is no trial.
func (h *Host) noteLastResort(now time.Time) {
	if h.Ejection.Cause == outlier.Silent {
		h.latest.lastResortAt = now
		if h.shown.State == Ejected {
			h.restate(now)
		}
	}
}

func (h *Host) isSilentLastResort() bool {
	return h.Ejection.Cause == outlier.Silent && (len(h.registry.hosts) == 1 || time.Since(h.latest.lastResortAt) < lastResortLasts)
}
