package hosts

import (
	"sync"
	"time"
)

// Stream is an upgraded connection. It counts against max_requests, but is not load.
type Stream struct {
	host  *Host
	close func()
	timer *time.Timer // set once the stream is to be closed
}

// Upgrade turns the attempt into a stream. goAway, which may take a moment, is
// called when the upstream is drained or removed. The stream must be released.
func (a *Attempt) Upgrade(goAway func()) *Stream {
	h := a.Host
	h.registry.Lock()
	defer h.registry.Unlock()
	s := &Stream{host: h, close: goAway}
	if h.streams == nil {
		h.streams = make(map[*Stream]struct{})
	}
	h.streams[s] = struct{}{}
	a.released = true
	if h.drained || h.retired || h.listings == 0 && (h.removed || h.registry.hosts[h.Key] != h) {
		s.closeAfter(h.registry.rules.StreamCloseDelay, new(sync.WaitGroup))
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

func (s *Stream) cancelClose() {
	if s.timer != nil {
		s.timer.Stop()
		s.timer = nil
	}
}

// Release says that the stream has ended.
func (s *Stream) Release() {
	s.host.registry.Lock()
	defer s.host.registry.Unlock()
	s.cancelClose()
	delete(s.host.streams, s)
	s.host.vacate()
}
