package http1

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// An idle connection takes one of the upstream's connection slots, which may be few. So
	// those past stock's number are surplus: they only bridge the gaps in a heavy load.
	maxSurplus      = 1024
	surplusLifetime = 250 * time.Millisecond
	// A heavy load swings widely. While it lasts, twice what it has just needed stay this long.
	loadedLifetime = 3 * time.Second

	// A new connection that has had no answer for this long may be waiting for a slot.
	acceptDelay = 100 * time.Millisecond

	sweepInterval = 2 * time.Second
)

// Measuring from here takes one reading of the clock, where time.Now takes two.
var epoch = time.Now()

// Pool is the idle connections to one address, and what they have shown of how long they last.
type Pool struct {
	Address string

	idleLimit atomic.Int64 // from the upstream's Keep-Alive header, in nanoseconds
	lostUntil atomic.Int64 // connections idle since then or earlier are presumed dead; in nanoseconds from epoch

	mu       sync.Mutex
	conns    []*Conn // the most recently used last
	disabled bool
	sweeping bool
	trimming bool
	// Since the last trim: the most that were idle, and the most that the load then took.
	most, drawn int
	waiting     []*bool // new connections that are owed a surplus one's slot, oldest first
}

// NoteKeepAlive learns from "Keep-Alive: timeout=n" when to retire idle
// connections: a second early, or at half time if that is later.
func (p *Pool) NoteKeepAlive(header http.Header) {
	for _, value := range header["Keep-Alive"] {
		for param := range strings.SplitSeq(value, ",") {
			name, number, _ := strings.Cut(param, "=")
			if !strings.EqualFold(strings.TrimSpace(name), "timeout") {
				continue
			}
			if seconds, err := strconv.ParseUint(strings.Trim(number, ` "`), 10, 31); err == nil {
				timeout := time.Duration(seconds) * time.Second
				p.idleLimit.Store(int64(max(timeout-time.Second, timeout/2, 1)))
			}
		}
	}
}

// NoteLost takes a connection that failed on reuse as evidence against all that have been idle as long.
func (p *Pool) NoteLost(idleSince time.Time) {
	p.lostUntil.Store(max(p.lostUntil.Load(), int64(idleSince.Sub(epoch))))
}

// IdleSince is when the connection's last exchange ended.
func (c *Conn) IdleSince() time.Time { return epoch.Add(c.idleSince) }

// Expired reports whether the upstream has probably closed, or is about to close, a connection idle for so long.
func (p *Pool) Expired(idle time.Duration) bool { return p.expired(idle, time.Since(epoch)) }

func (p *Pool) expired(idle, now time.Duration) bool {
	limit := time.Duration(p.idleLimit.Load())
	return limit != 0 && idle >= limit || int64(now-idle) <= p.lostUntil.Load()
}

func (p *Pool) usable(c *Conn) bool {
	now := time.Since(epoch)
	idle := now - c.idleSince
	return idle < c.options.IdleConnTimeout && !p.expired(idle, now) && c.quiet()
}

// Take returns a connection that is safe to send on, or nil.
func (p *Pool) Take(key string) *Conn {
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
		if c.options.Key == key && p.usable(c) {
			return c
		}
		c.close()
	}
}

// Release gives an unused or finished connection back to its pool.
func (c *Conn) Release() {
	c.reused, c.idleSince = true, time.Since(epoch)
	p, limit := c.pool, c.options.MaxIdleConnsPerHost
	if c.options.KeepSurplus {
		limit += maxSurplus
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.disabled || c.options.DisableKeepAlives || len(p.conns) >= limit {
		c.close()
		return
	}
	p.conns = append(p.conns, c)
	p.most = max(p.most, len(p.conns))
	if !p.sweeping {
		p.sweeping = true
		occupied.Store(p, true)
		time.AfterFunc(min(sweepInterval, c.options.IdleConnTimeout), p.sweep)
	}
	p.giveUpSlots()
	if p.hasSurplus() && !p.trimming {
		p.trimming, p.most, p.drawn = true, len(p.conns), 0
		time.AfterFunc(surplusLifetime, p.trim)
	}
}

func (p *Pool) hasSurplus() bool {
	return len(p.conns) > 0 && len(p.conns) > p.conns[0].options.MaxIdleConnsPerHost
}

func (p *Pool) closeOldest() {
	p.conns[0].close()
	retired.Put(p.conns[0])
	p.conns[0], p.conns = nil, p.conns[1:]
}

func (p *Pool) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.hasSurplus() {
		if idle := time.Since(epoch) - p.conns[0].idleSince; idle < surplusLifetime || idle < loadedLifetime && len(p.conns) <= 2*p.drawn {
			break
		}
		p.closeOldest()
	}
	p.trimming, p.most, p.drawn = p.hasSurplus(), len(p.conns), 0
	if p.trimming {
		time.AfterFunc(surplusLifetime, p.trim)
	}
}

// AwaitAccept follows a new connection until answered is called. The kernel completes
// a connect that the upstream has no slot for, so silence is the only sign of that.
// Under steady load no surplus connection gets old, so one is closed for each such wait.
func (p *Pool) AwaitAccept() (answered func()) {
	done := new(bool)
	timer := time.AfterFunc(acceptDelay, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if !*done {
			p.waiting = append(p.waiting, done)
			p.giveUpSlots()
		}
	})
	return func() {
		if timer.Stop() {
			return
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		*done = true
		if at := slices.Index(p.waiting, done); at >= 0 {
			p.waiting = slices.Delete(p.waiting, at, at+1)
		}
	}
}

func (p *Pool) giveUpSlots() {
	for len(p.waiting) > 0 && p.hasSurplus() {
		p.waiting = p.waiting[1:]
		p.closeOldest()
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
		c.close()
		return true
	})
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
