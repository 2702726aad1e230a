package upstreams

import (
	"sync"
	"time"
)

// Stream is an upgraded connection. It counts against max_requests, but is not load.
type Stream struct {
	ledger *ledger
	host   *Host
	close  func()
	timer  *time.Timer // set once the stream is to be closed
}

// Upgrade turns the lease into a stream. goAway, which may take a moment, is
// called when the upstream is drained or removed. The stream must be released.
func (l *Lease) Upgrade(goAway func()) *Stream {
	p, h := l.pool, l.Host
	p.mu.Lock()
	defer p.mu.Unlock()
	s := &Stream{ledger: p.ledger, host: h, close: goAway}
	if h.streams == nil {
		h.streams = make(map[*Stream]struct{})
	}
	h.streams[s] = struct{}{}
	l.released = true
	h.inFlight--
	if h.drained || h.removed {
		s.closeAfter(p.StreamCloseDelay, new(sync.WaitGroup))
	}
	return s
}

// closeAfter schedules the stream's end. closing tracks it if that is now.
func (s *Stream) closeAfter(delay time.Duration, closing *sync.WaitGroup) {
	switch {
	case s.timer != nil:
	case delay <= 0:
		closing.Go(s.close)
	default:
		s.timer = time.AfterFunc(delay, s.close)
	}
}

func (s *Stream) reprieve() {
	if s.timer != nil {
		s.timer.Stop()
		s.timer = nil
	}
}

// Release says that the stream has ended.
func (s *Stream) Release() {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	s.reprieve()
	delete(s.host.streams, s)
	s.ledger.vacated(s.host)
}
