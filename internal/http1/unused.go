package http1

import (
	"slices"
	"time"
)

// insert adds an idle connection. One that has had no request may block
// a thread of the upstream's, as with gunicorn, so it is the next to be taken.
func (p *Pool) insert(c *Conn) {
	at := len(p.conns)
	for c.wrote && at > 0 && !p.conns[at-1].wrote {
		at--
	}
	p.conns = slices.Insert(p.conns, at, c)
}

// CloseIfUnwanted waits a moment for a new connection that has been released to be taken, or else closes it.
func (c *Conn) CloseIfUnwanted() (closed bool) {
	time.Sleep(spareAfter)
	return c.pool.closeIf(c, func() bool { return !c.wrote })
}

// Decline gives back a connection on which nothing is to be sent after all.
func (c *Conn) Decline() {
	if c.wrote {
		c.Release()
	} else {
		c.close()
	}
}
