package replay

import (
	"io"
	"maps"
	"net/http"
	"runtime"
	"slices"
)

// Small returns the whole body, if it is short and has all arrived or does in a moment.
// Nothing is read before an attempt has a connection, so that the error routes can have an unsent body.
func (b *Body) Small() ([]byte, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.size >= 0 && b.size <= SmallBody && !b.begun && !b.reading {
		*b.spare = slices.Grow(*b.spare, int(b.size)+1)
		b.window = (*b.spare)[: 0 : b.size+1]
		if b.recording {
			b.count(b.size)
		}
		b.readInBackground() // a read of the client's body cannot be interrupted
		b.mu.Unlock()
		runtime.Gosched() // which is usually long enough, and cheaper than a timer
		b.mu.Lock()
		b.await(smallBodyWait, func() bool { return !b.reading })
	}
	return b.window, b.complete() && b.start == 0 && len(b.window) <= SmallBody
}

// Intact reports whether the body can still be read from its start.
func (b *Body) Intact() bool { return b.State().Intact }

// Broken reports whether reading it from the client has failed.
func (b *Body) Broken() bool { return b.State().Err != nil }

// Open returns a reader from the body's start. Closing it ends a pending Read.
// When it reaches the end, it copies the client's trailer into trailer, unless that is nil.
func (b *Body) Open(trailer http.Header) (io.ReadCloser, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.start > 0 {
		return nil, errBodyGone
	}
	if b.end != nil && !b.complete() {
		return nil, b.end
	}
	b.ahead = false
	return &cursor{body: b, generation: b.generation, trailer: trailer}, nil
}

type cursor struct {
	body       *Body
	generation int
	offset     int64
	closed     bool
	trailer    http.Header
}

func (c *cursor) Read(p []byte) (int, error) {
	b := c.body
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		switch {
		case c.closed || c.generation != b.generation:
			return 0, errAbandoned
		case c.offset < b.start:
			return 0, errBodyGone
		case c.offset < b.total():
			n := copy(p, b.window[c.offset-b.start:])
			c.offset += int64(n)
			if c.offset == b.total() && b.complete() {
				return n, c.end()
			}
			return n, nil
		case b.end != nil:
			return 0, c.end()
		case !b.reading:
			b.makeRoom(true)
			b.readInBackground()
		}
		b.changed.Wait()
	}
}

func (c *cursor) end() error {
	if c.trailer != nil {
		maps.Copy(c.trailer, c.body.trailer)
		c.trailer = nil
	}
	return c.body.end
}

func (c *cursor) Close() error {
	c.body.mu.Lock()
	defer c.body.mu.Unlock()
	c.closed = true
	c.body.changed.Broadcast()
	return nil
}

// HandBack returns the body for the routes that handle the request next, or nil if it is
// untouched. Once an upstream may have acted on it, reading it fails, as it does in stock.
func (b *Body) HandBack(delivered bool) io.ReadCloser {
	if state := b.State(); b == nil || !state.Begun && !state.Reading {
		return nil
	}
	if delivered {
		return &cursor{body: b, closed: true}
	}
	b.Rewind()
	return &cursor{body: b, generation: b.generation}
}
