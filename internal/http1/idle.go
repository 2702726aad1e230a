package http1

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
)

const (
	// An idle connection takes one of the upstream's connection slots, which may be few. So
	// those past stock's number are surplus: they only bridge the gaps in a heavy load.
	maxSurplus      = 1024
	surplusLifetime = 250 * time.Millisecond
	// A heavy load swings widely. While it lasts, twice what it has just needed stay this long.
	loadedLifetime = 3 * time.Second

	sweepInterval = 2 * time.Second
)

// Measuring from here takes one reading of the clock, where time.Now takes two.
var epoch = time.Now()

// Pool is the idle connections to one address, and what they have shown of how long they last.
type Pool struct {
	Address string

	Timeouts

	mu       sync.Mutex
	conns    []*Conn       // the most recently used last, but for any that have had no request
	released chan struct{} // wakes Await
	permits  Permits
	disabled bool
	sweeping bool
	trimming bool
	// Since the last trim: the most that were idle, and the most that the load then took.
	most, drawn int
	slots
}

func (p *Pool) usable(c *Conn) bool {
	now := time.Since(epoch)
	c.idleFor = now - c.idleSince
	switch {
	case c.idleFor >= c.options.IdleConnTimeout || p.expired(c.idleFor, now):
		return false
	case !c.quiet():
		p.noteClosed(c.idleFor)
		return false
	case c.secure && c.wrote:
		p.NoteOpen(c.idleFor)
	}
	return true
}

// NoteLost is Timeouts', for a connection that Take gave.
func (c *Conn) NoteLost() { c.pool.NoteLost(c.idleFor, time.Since(epoch)-c.idleSince-c.idleFor) }

// Take returns a connection to send on, or nil. If careful, it must also be Safe.
func (p *Pool) Take(options *Options, careful bool) *Conn {
	for {
		p.mu.Lock()
		last := len(p.conns) - 1
		if last < 0 {
			p.mu.Unlock()
			return nil
		}
		c := p.conns[last]
		p.conns[last] = nil
		p.conns, p.drawn = p.conns[:last], max(p.drawn, p.most-last)
		p.mu.Unlock()
		c.options.IdleLimit.remove(c)
		switch {
		case c.options.Key != options.Key || !p.usable(c):
			c.close()
		case !careful || p.Safe(c.idleFor):
			c.options = options // or it would keep an old config's
			return c
		default:
			p.passOver(c)
			return nil
		}
	}
}

// Await is Take, but waits its turn for a connection to be released, until ctx ends.
// The connection comes with one of permits, which is left to others meanwhile.
func (p *Pool) Await(ctx context.Context, options *Options, careful bool, permits Permits) *Conn {
	p.mu.Lock()
	if p.released == nil {
		p.released = make(chan struct{}, 1)
	}
	p.mu.Unlock()
	for permits.Take(ctx) {
		if c := p.Take(options, careful); c != nil {
			return c
		}
		permits.Free()
		select {
		case <-p.released:
		case <-ctx.Done():
			return nil
		}
	}
	return nil
}

// passOver makes room for the connection that will replace c. The only TLS connection stays, to show how long one lasts.
func (p *Pool) passOver(c *Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.secure && c.wrote && len(p.conns) == 0 && p.sweeping && !p.disabled && c.options.IdleLimit == nil && c.options.MaxConnsPerHost == 0 {
		p.conns = append(p.conns, c)
	} else {
		c.close()
	}
}

// Release gives a connection to its pool.
func (c *Conn) Release() {
	if evicted := c.pool.put(c); evicted != nil {
		evicted.pool.closeIf(evicted, func() bool { return true })
	}
}

// discard closes a connection whose request is over.
func (c *Conn) discard() {
	c.close()
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	c.pool.noteFreed()
}

// closeIf closes c if it is still idle and unwanted, which is only then asked.
func (p *Pool) closeIf(c *Conn, unwanted func() bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	at := slices.Index(p.conns, c)
	if at < 0 || !unwanted() {
		return false
	}
	p.conns = slices.Delete(p.conns, at, at+1)
	c.closeIdle()
	return true
}

func (c *Conn) closeIdle() {
	c.options.IdleLimit.remove(c)
	c.close()
}

// put returns the connection, of any pool, that the IdleLimit has no more room for.
func (p *Pool) put(c *Conn) (evicted *Conn) {
	limit := c.options.MaxIdleConnsPerHost
	if c.options.KeepSurplus {
		limit += maxSurplus
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Since(epoch)
	if c.reused {
		p.noteReuse(now - c.idleSince - c.idleFor)
	}
	c.reused, c.idleSince = true, now
	if p.disabled || c.options.DisableKeepAlives || len(p.conns) >= limit {
		c.close()
		p.noteFreed()
		return nil
	}
	p.insert(c)
	evicted = c.options.IdleLimit.add(c)
	p.most = max(p.most, len(p.conns))
	if !p.sweeping {
		p.sweeping = true
		occupied.Store(p, true)
		time.AfterFunc(min(sweepInterval, c.options.IdleConnTimeout), p.sweep)
	}
	p.giveUpSlots()
	wake.Up(p.released)
	if p.hasSurplus() && !p.trimming {
		p.trimming, p.most, p.drawn = true, len(p.conns), 0
		time.AfterFunc(surplusLifetime, p.trim)
	}
	return evicted
}

func (p *Pool) hasSurplus() bool {
	return len(p.conns) > 0 && len(p.conns) > p.conns[0].options.MaxIdleConnsPerHost
}

func (p *Pool) longestIdle() time.Duration { return time.Since(epoch) - p.conns[0].idleSince }

func (p *Pool) closeOldest() {
	p.noteFreed()
	p.conns[0].closeIdle()
	retired.Put(p.conns[0])
	p.conns[0], p.conns = nil, p.conns[1:]
}

func (p *Pool) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.hasSurplus() {
		if idle := p.longestIdle(); idle < surplusLifetime || idle < loadedLifetime && len(p.conns) <= 2*p.drawn {
			break
		}
		p.closeOldest()
	}
	p.trimming, p.most, p.drawn = p.hasSurplus(), len(p.conns), 0
	if p.trimming {
		time.AfterFunc(surplusLifetime, p.trim)
	}
}

// sweep closes expired and half-closed connections, which no goroutine is reading.
func (p *Pool) sweep() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conns = slices.DeleteFunc(p.conns, func(c *Conn) bool {
		if p.usable(c) {
			return false
		}
		c.closeIdle()
		return true
	})
	p.giveUpSlots()
	p.sweeping = len(p.conns) > 0
	if p.sweeping {
		time.AfterFunc(sweepInterval, p.sweep)
	} else {
		occupied.Delete(p)
	}
}

// SetEnabled says whether to keep idle connections. Turning it off closes them.
func (p *Pool) SetEnabled(on bool) {
	p.mu.Lock()
	p.disabled = !on
	p.mu.Unlock()
	if !on {
		p.CloseIdle()
	}
}

// CloseOne closes the connection that has been idle longest, if there is one.
func (p *Pool) CloseOne() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.conns) > 0 {
		p.closeOldest()
	}
}

// CloseIdle closes the connections that are idle now.
func (p *Pool) CloseIdle() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.conns) > 0 {
		p.closeOldest()
	}
}

// occupied is the set of *Pool that may have idle connections.
var occupied sync.Map

// CloseAllIdle closes every idle connection in the process.
func CloseAllIdle() {
	for p := range occupied.Range {
		p.(*Pool).CloseIdle()
	}
}
