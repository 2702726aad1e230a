package proxy

import (
	"net/http"
	"sync"
	"time"
)

// A header waits this long for the body's first piece, so that both go in one packet.
const headerFlushDelay = time.Millisecond

// flusher keeps what is written from waiting in a buffer for longer than its
// interval. If that is negative, it flushes after each write.
type flusher struct {
	w        http.ResponseWriter
	interval time.Duration

	mu      sync.Mutex
	timer   *time.Timer
	pending bool
}

func newFlusher(w http.ResponseWriter, interval time.Duration) *flusher {
	f := &flusher{w: w, interval: interval, pending: true}
	f.timer = time.AfterFunc(max(interval, headerFlushDelay), func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.flush()
	})
	return f
}

func (f *flusher) Write(p []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	n, err := f.w.Write(p)
	waiting := f.pending
	f.pending = true
	if f.interval < 0 {
		f.flush()
	} else if !waiting {
		f.timer.Reset(f.interval)
	}
	return n, err
}

func (f *flusher) flush() {
	if f.pending {
		f.pending = false
		_ = http.NewResponseController(f.w).Flush() // the next write reports a failure
	}
}

// stop ends the use of the writer. What is pending goes out when the handler returns.
func (f *flusher) stop() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.timer.Stop()
	f.pending = false
}
