package transport

import (
	"runtime"
	"sync"
)

const maxBatch = 32 << 10

// batch gathers an HTTP/2 connection's writes while the client is busy. Go makes a system
// call for each request's header, body and window update, which is a fifth of the CPU.
type batch struct {
	mu      sync.Mutex
	pending []byte
	err     error
}

// writeBatched may return before p has been written. If that then fails, the socket is closed.
func (s *tracedSocket) writeBatched(p []byte, busy bool) (int, error) {
	b := &s.batch
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.err != nil || !busy || len(b.pending)+len(p) > maxBatch {
		if s.flush(); b.err != nil {
			return 0, b.err
		}
		return s.writeNow(p)
	}
	if len(b.pending) == 0 {
		go func() {
			runtime.Gosched() // so that the requests that are ready get their turn
			b.mu.Lock()
			defer b.mu.Unlock()
			s.flush()
		}()
	}
	b.pending = append(b.pending, p...)
	return len(p), nil
}

func (s *tracedSocket) flush() {
	b := &s.batch
	if len(b.pending) == 0 {
		return
	}
	if _, b.err = s.writeNow(b.pending); b.err != nil {
		s.readErr.CompareAndSwap(nil, new(b.err)) // the reader will only find it closed
		_ = s.Close()
	}
	b.pending = b.pending[:0]
}
