package http1

import (
	"context"
	"sync"
	"time"
)

// Most responses come sooner than this, so most requests never pay for watching a context.
const cancelDelay = 100 * time.Millisecond

// canceler closes a connection when the context of the request on it ends.
type canceler struct {
	close func()

	mu    sync.Mutex
	timer *time.Timer
	ctx   context.Context // nil between requests
	stop  func() bool     // nil until ctx is being watched
}

// attach starts watching ctx: at once if prompt, else after cancelDelay.
func (h *canceler) attach(ctx context.Context, prompt bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ctx = ctx
	switch {
	case prompt:
		h.stop = context.AfterFunc(ctx, h.close)
	case h.timer == nil:
		h.timer = time.AfterFunc(cancelDelay, h.watch)
	default:
		h.timer.Reset(cancelDelay)
	}
}

func (h *canceler) watch() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ctx != nil && h.stop == nil {
		h.stop = context.AfterFunc(h.ctx, h.close)
	}
}

// detach reports whether the connection is still open.
func (h *canceler) detach() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	open := h.stop == nil || h.stop()
	if h.timer != nil {
		h.timer.Stop()
	}
	h.ctx, h.stop = nil, nil
	return open
}
