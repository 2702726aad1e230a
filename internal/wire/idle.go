package wire

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	// An idle connection takes one of the upstream's connection slots, which may be few. So
	// those past stock's number are surplus: they only bridge the gaps in a heavy load.
	maxSurplus      = 1024
	surplusLifetime = 250 * time.Millisecond

	// A new connection that has had no answer for this long may be waiting for a slot.
	acceptDelay = 100 * time.Millisecond

	sweepInterval = 2 * time.Second
)

// Measuring from here takes one reading of the clock, where time.Now takes two.
var epoch = time.Now()

// idlePool is an endpoint's idle HTTP/1.1 connections.
type idlePool struct {
	mu       sync.Mutex
	conns    []*conn // the most recently used last
	disabled bool
	sweeping bool
	trimming bool
	waiting  []*bool // new connections that are owed a surplus one's slot, oldest first
}

// noteKeepAlive learns from "Keep-Alive: timeout=n" when to retire idle
// connections: a second early, or at half time if that is later.
func (e *Endpoint) noteKeepAlive(header http.Header) {
	for _, value := range header["Keep-Alive"] {
		for param := range strings.SplitSeq(value, ",") {
			name, number, _ := strings.Cut(param, "=")
			if !strings.EqualFold(strings.TrimSpace(name), "timeout") {
				continue
			}
			if seconds, err := strconv.ParseUint(strings.Trim(number, ` "`), 10, 31); err == nil {
				timeout := time.Duration(seconds) * time.Second
				e.idleLimit.Store(int64(max(timeout-time.Second, timeout/2, 1)))
			}
		}
	}
}

// noteLost takes a connection that failed on reuse as evidence against all that have been idle as long.
func (e *Endpoint) noteLost(idleSince time.Duration) {
	e.lostUntil.Store(max(e.lostUntil.Load(), int64(idleSince)))
}

// expired reports whether the upstream has probably closed, or is about to close, a connection idle for so long.
func (e *Endpoint) expired(idle, now time.Duration) bool {
	limit := time.Duration(e.idleLimit.Load())
	return limit != 0 && idle >= limit || int64(now-idle) <= e.lostUntil.Load()
}

func (e *Endpoint) usable(c *conn) bool {
	now := time.Since(epoch)
	idle := now - c.idleSince
	return idle < c.idleTimeout && !e.expired(idle, now) && c.quiet()
}

// takeIdle returns a connection that is safe to send on, or nil.
func (e *Endpoint) takeIdle(key string) *conn {
	p := &e.idle
	for {
		p.mu.Lock()
		last := len(p.conns) - 1
		if last < 0 {
			p.mu.Unlock()
			return nil
		}
		c := p.conns[last]
		p.conns[last] = nil
		p.conns = p.conns[:last]
		p.mu.Unlock()
		if c.key == key && e.usable(c) {
			return c
		}
		c.close()
	}
}

func (e *Endpoint) putIdle(c *conn) {
	c.reused, c.idleSince = true, time.Since(epoch)
	p := &e.idle
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.disabled || len(p.conns) >= c.keptIdle+c.surplusIdle {
		c.close()
		return
	}
	p.conns = append(p.conns, c)
	if !p.sweeping {
		p.sweeping = true
		idleOwners.Store(e, e.closeIdle)
		time.AfterFunc(min(sweepInterval, c.idleTimeout), e.sweep)
	}
	p.giveUpSlots()
	if p.hasSurplus() && !p.trimming {
		p.trimming = true
		time.AfterFunc(surplusLifetime, p.trim)
	}
}

func (p *idlePool) hasSurplus() bool { return len(p.conns) > 0 && len(p.conns) > p.conns[0].keptIdle }

func (p *idlePool) closeOldest() {
	p.conns[0].close()
	p.conns[0], p.conns = nil, p.conns[1:]
}

func (p *idlePool) trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.hasSurplus() && time.Since(epoch)-p.conns[0].idleSince >= surplusLifetime {
		p.closeOldest()
	}
	p.trimming = p.hasSurplus()
	if p.trimming {
		time.AfterFunc(surplusLifetime/2, p.trim)
	}
}

// awaitAccept follows a new connection until answered is called. The kernel completes
// a connect that the upstream has no slot for, so silence is the only sign of that.
// Under steady load no surplus connection gets old, so one is closed for each such wait.
func (p *idlePool) awaitAccept() (answered func()) {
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

func (p *idlePool) giveUpSlots() {
	for len(p.waiting) > 0 && p.hasSurplus() {
		p.waiting = p.waiting[1:]
		p.closeOldest()
	}
}

// sweep closes expired and half-closed connections, which no goroutine is reading.
func (e *Endpoint) sweep() {
	p := &e.idle
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conns = slices.DeleteFunc(p.conns, func(c *conn) bool {
		if e.usable(c) {
			return false
		}
		c.close()
		return true
	})
	p.sweeping = len(p.conns) > 0
	if p.sweeping {
		time.AfterFunc(sweepInterval, e.sweep)
	} else {
		idleOwners.Delete(e)
	}
}

// SetPooling says whether to keep idle connections. Turning it off closes them.
func (e *Endpoint) SetPooling(on bool) {
	e.idle.mu.Lock()
	e.idle.disabled = !on
	e.idle.mu.Unlock()
	if !on {
		e.closeIdle()
	}
}

func (e *Endpoint) closeIdle() {
	p := &e.idle
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.conns) > 0 {
		p.closeOldest()
	}
}

// CloseIdle closes the client's idle connections to e. Caddy's transport can only close those to every upstream.
func (c *Client) CloseIdle(e *Endpoint) {
	if e.closeIdle(); c.http != nil && !c.inlines(e) {
		c.http.Transport.CloseIdleConnections()
	}
}

// idleOwners maps each endpoint and client that may have idle connections to the func() that closes them.
var idleOwners sync.Map

// closeAllIdle frees what it can of the process's descriptors and ports.
func closeAllIdle() {
	idleOwners.Range(func(_, closeIdle any) bool {
		closeIdle.(func())()
		return true
	})
}
