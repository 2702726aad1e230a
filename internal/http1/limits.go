package http1

import (
	"container/list"
	"context"
	"sync"
)

// IdleLimit is keepalive_idle_conns, over all of a client's pools. A nil *IdleLimit is none.
type IdleLimit struct {
	Max int

	mu    sync.Mutex
	conns list.List // the longest idle first
}

// add returns the connection that must make way for c, or nil.
func (l *IdleLimit) add(c *Conn) *Conn {
	if l == nil {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	c.counted = l.conns.PushBack(c)
	if l.conns.Len() <= l.Max {
		return nil
	}
	return l.conns.Remove(l.conns.Front()).(*Conn)
}

func (l *IdleLimit) remove(c *Conn) {
	if l != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.conns.Remove(c.counted) // which does nothing if add has
	}
}

// Permits is max_conns_per_host. A trip needs one to have a connection, and closes an idle one before it dials.
// So no more are open than there are permits. A nil Permits is no limit.
type Permits chan struct{}

// Permits returns the pool's. A reload that changes the limit starts a new count, as it does in stock.
func (p *Pool) Permits(limit int) Permits {
	if limit <= 0 {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if cap(p.permits) != limit {
		p.permits = make(Permits, limit)
	}
	return p.permits
}

// Try takes one if it can at once.
func (p Permits) Try() bool {
	select {
	case p <- struct{}{}:
		return true
	default:
		return p == nil
	}
}

// Take waits its turn for one, and reports whether that came before ctx ended.
func (p Permits) Take(ctx context.Context) bool {
	if p.Try() {
		return true
	}
	select {
	case p <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// Free gives one back. The connection must have been closed or released first.
func (p Permits) Free() {
	if p != nil {
		<-p
	}
}

// FreeAtEnd frees a permit once the exchange, which has been done or never will be, has no more use for its connection.
func (x *Exchange) FreeAtEnd(p Permits) {
	if b := &x.body; b.source != nil && !b.finished.Load() { // an upgrade has no source, and does not count in stock either
		b.permits = p
	} else {
		p.Free()
	}
}
