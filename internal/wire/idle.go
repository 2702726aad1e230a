package wire

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

const sweepInterval = 2 * time.Second

// Measuring from here takes one reading of the clock, where time.Now takes two.
var epoch = time.Now()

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

// outlived reports whether the upstream may be about to close a connection idle for so long.
func (e *Endpoint) outlived(idle time.Duration) bool {
	limit := time.Duration(e.idleLimit.Load())
	return limit != 0 && idle >= limit
}

func (e *Endpoint) usable(c *conn) bool {
	idle := time.Since(epoch) - c.idleSince
	return idle < c.idleTimeout && !e.outlived(idle) && c.quiet()
}

// takeIdle returns a connection that is safe to send on, or nil.
func (e *Endpoint) takeIdle(key string) *conn {
	for {
		e.mu.Lock()
		last := len(e.idle) - 1
		if last < 0 {
			e.mu.Unlock()
			return nil
		}
		c := e.idle[last]
		e.idle[last] = nil
		e.idle = e.idle[:last]
		e.mu.Unlock()
		if c.key == key && e.usable(c) {
			return c
		}
		c.close()
	}
}

func (e *Endpoint) putIdle(c *conn, limit int) {
	c.reused, c.idleSince = true, time.Since(epoch)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.unpooled || len(e.idle) >= limit {
		c.close()
		return
	}
	e.idle = append(e.idle, c)
	if e.sweeper == nil {
		e.sweeper = time.AfterFunc(min(sweepInterval, c.idleTimeout), e.sweep)
	}
}

// sweep closes expired and half-closed connections, which no goroutine is reading.
func (e *Endpoint) sweep() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.idle = slices.DeleteFunc(e.idle, func(c *conn) bool {
		if e.usable(c) {
			return false
		}
		c.close()
		return true
	})
	e.sweeper = nil
	if len(e.idle) > 0 {
		e.sweeper = time.AfterFunc(sweepInterval, e.sweep)
	}
}

// SetPooling says whether to keep idle connections. Turning it off closes them.
func (e *Endpoint) SetPooling(on bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.unpooled = !on
	if !on {
		for _, c := range e.idle {
			c.close()
		}
		e.idle = nil
	}
}
