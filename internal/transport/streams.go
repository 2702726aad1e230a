package transport

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
)

const (
	// net/http dials without end if an HTTP/2 upstream answers each new connection with GOAWAY.
	maxDials = 2
	// A trip makes this many tries for a stream in a row, and then pauses.
	maxStreamTries = 3
	// An upstream may serve others and never take this request.
	maxStreamPauses = 30
	// A pause is random, up to a limit that doubles, to spread out a burst.
	firstStreamPause = 50 * time.Millisecond
	maxDoublings     = 5
)

// streams is when an endpoint's multiplexed round trips got theirs. One that is refused is forgotten.
type streams struct {
	mu       sync.Mutex
	open     map[*tracedRoundTrip]time.Time
	answered time.Time // the latest of those that have had a response
	newConn  time.Time // when the latest connection was first used
}

func (s *streams) begin(rt *tracedRoundTrip) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.open == nil {
		s.open = make(map[*tracedRoundTrip]time.Time)
	}
	s.open[rt] = time.Now()
}

func (s *streams) end(rt *tracedRoundTrip, answered bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if at := s.open[rt]; answered && at.After(s.answered) {
		s.answered = at
	}
	delete(s.open, rt)
}

// takenSince reports whether one that began since then has been answered, or has been open for at least age.
func (s *streams) takenSince(since time.Time, age time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	until := time.Now().Add(-age)
	for _, at := range s.open {
		if !at.Before(since) && !at.After(until) {
			return true
		}
	}
	return !s.answered.Before(since)
}

func (s *streams) noteNewConn() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.newConn = time.Now()
}

func (s *streams) hasNewConnSince(since time.Time) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return !s.newConn.Before(since)
}

// streamTries is a trip's tries that found no stream. That need not be the upstream's fault: Go gives
// a new connection to any request, and to too many until the upstream's SETTINGS bring its limit.
type streamTries struct {
	pauses int
	since  time.Time // the last pause, which resets the rest too
	count  int
	dials  int32
}

// again reports whether to try once more. It may pause first.
func (s *streamTries) again(ctx context.Context, e *Endpoint, refused bool) bool {
	since := s.since
	if refused {
		// Only a new connection's limit can be unknown. On any other, the upstream is shedding load.
		if since = since.Add(-e.acceptOverdueAfter()); !e.streams.hasNewConnSince(since) {
			return false
		}
	}
	contended := e.streams.takenSince(since, 0)
	if contended {
		s.dials = 0
	}
	if s.count++; s.count < maxStreamTries && s.dials < maxDials && (contended || !refused) {
		return true
	}
	// Others' streams may be about to be refused too, so they count only once they have outlasted a try.
	age := max(e.overdueAfter(), time.Since(s.since)/2)
	if s.pauses == maxStreamPauses || !wake.After(ctx, rand.N(firstStreamPause<<min(s.pauses, maxDoublings))) {
		return false
	}
	if !e.streams.takenSince(s.since, age) && (!wake.After(ctx, age) || !e.streams.takenSince(s.since, age)) {
		return false
	}
	*s = streamTries{pauses: s.pauses + 1, since: time.Now()}
	return true
}
