package http1

import (
	"context"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

// Most responses come sooner than this, so most requests never pay for watching a context. Nor do they each
// set a timer: one that is running already is left to run, and a request is watched once it has seen all of one.
const cancelDelay = 100 * time.Millisecond

// canceler closes a connection when the context of the request on it ends, or its packets vanish.
type canceler struct {
	close   func()
	watcher *sockets.Watcher

	mu       sync.Mutex
	timer    *time.Timer
	timing   bool            // it is running
	newer    bool            // the request began while it was
	ctx      context.Context // nil between requests
	stop     func() bool     // nil until ctx is being watched
	stream   bool            // the response may be idle for hours, and is not worth the watcher's keepalives
	watching bool
}

// attach starts watching ctx: at once if prompt, else within twice cancelDelay.
func (h *canceler) attach(ctx context.Context, prompt bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.ctx, h.stream = ctx, false
	if prompt {
		h.stop = context.AfterFunc(ctx, h.close)
	}
	if h.timer == nil {
		h.timer = time.AfterFunc(cancelDelay, h.watch)
	} else if !h.timing {
		h.timer.Reset(cancelDelay)
	}
	h.timing, h.newer = true, h.timing
}

func (h *canceler) watch() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.timing, h.newer = h.newer && h.ctx != nil, false
	if h.timing {
		h.timer.Reset(cancelDelay)
		return
	}
	if h.ctx != nil && h.stop == nil {
		h.stop = context.AfterFunc(h.ctx, h.close)
	}
	if h.ctx != nil && !h.stream && !h.watching {
		h.watching = true
		h.watcher.Begin()
	}
}

func (h *canceler) noteStream() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stream = true
	h.endWatcher()
}

func (h *canceler) endWatcher() {
	if h.watching {
		h.watching = false
		h.watcher.End()
	}
}

// detach reports whether the connection is still open.
func (h *canceler) detach() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	open := h.stop == nil || h.stop()
	h.ctx, h.stop = nil, nil
	h.endWatcher()
	return open
}
