// Package replay lets several attempts read one request body, within a bound on memory for the whole process.
package replay

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"time"
)

const (
	firstWindow  = 512
	streamWindow = 64 << 10 // for a body that is not recorded

	// SmallBody is what a socket takes without blocking, so it can be written before reading.
	SmallBody = 16 << 10
	// A request's header waits this long for a small body, so that both go in one write.
	smallBodyWait = time.Millisecond
)

var (
	errBodyGone    = errors.New("the start of the request body has been sent and was not recorded")
	errAbandoned   = errors.New("the attempt was abandoned")
	errWrongLength = errors.New("the request body is not as long as it declared")
)

// Body is the only reader of a client's request body. Attempts read it through
// cursors, which can be abandoned without losing a byte.
//
// It holds a window on the body. While the window still has the first byte, the
// body is intact and can be sent again. Recording is letting the window grow.
type Body struct {
	client *http.Request
	source io.Reader
	size   int64   // -1 if unknown
	limit  int64   // retry_buffer
	spare  *[]byte // room for a small body, which outlives this one

	mu      sync.Mutex
	changed sync.Cond
	window  []byte
	start   int64 // the window's offset in the body
	end     error // io.EOF, or why reading failed
	endedAt time.Time
	trailer http.Header

	reading    bool // a goroutine is filling the window's spare capacity
	begun      bool // a read has returned
	ahead      bool // keep reading with no cursor asking
	recording  bool
	denied     bool // by MaxRecorded
	reserved   int64
	released   bool
	generation int // cursors of an earlier one are abandoned
}

// NewBody takes over the client's body, whose length is size, or -1, and records up to limit bytes.
// It keeps a small one in *spare, which it enlarges if need be.
func NewBody(client *http.Request, size, limit int64, spare *[]byte) *Body {
	b := &Body{client: client, source: client.Body, size: size, limit: limit, spare: spare}
	b.changed.L = &b.mu
	return b
}

func (b *Body) complete() bool { return !b.endedAt.IsZero() }

func (b *Body) total() int64 { return b.start + int64(len(b.window)) }

// grow makes the full window larger, up to ceiling, and reports whether it could.
func (b *Body) grow(ceiling int64, counted bool) bool {
	if b.size >= 0 {
		ceiling = min(ceiling, b.size+1) // with room to read the end
	}
	size := min(max(2*int64(cap(b.window)), firstWindow, min(b.size+1, streamWindow)), ceiling)
	if size <= int64(cap(b.window)) {
		return false
	}
	if counted && !b.count(size) {
		return false
	}
	b.window = append(make([]byte, 0, size), b.window...)
	return true
}

// count reserves memory for a window of this size, or else gives up recording.
func (b *Body) count(size int64) bool {
	if more := min(size, b.limit) - b.reserved; more > 0 {
		if !Reserve(more) {
			b.recording, b.denied = false, true
			return false
		}
		b.reserved += more
	}
	return true
}

// makeRoom gives the window spare capacity. Only a cursor that has
// read all of the window may slide it, which is the end of any replay.
func (b *Body) makeRoom(slide bool) bool {
	if len(b.window) < cap(b.window) || b.recording && b.grow(b.limit+1, true) || b.grow(streamWindow, false) {
		return true
	}
	if !slide {
		return false
	}
	b.start, b.window, b.recording = b.total(), b.window[:0], false
	if cap(b.window) > streamWindow {
		b.window = make([]byte, 0, streamWindow)
	}
	b.unreserve()
	return true
}

func (b *Body) unreserve() {
	Unreserve(b.reserved)
	b.reserved = 0
}

// read fills spare capacity. The lock is held, but not during the read.
func (b *Body) read() {
	spare := b.window[len(b.window):cap(b.window)]
	b.mu.Unlock()
	n, err := b.source.Read(spare)
	b.mu.Lock()
	if total := b.total() + int64(n); b.size >= 0 && (total > b.size || err == io.EOF && total < b.size) {
		n, err = 0, errWrongLength
	}
	b.window, b.end, b.begun = b.window[:len(b.window)+n], err, true
	if err == io.EOF {
		b.trailer, b.endedAt = b.client.Trailer, time.Now()
	}
	b.changed.Broadcast()
}

// readInBackground reads on a goroutine that nobody has to wait for. There must be room.
func (b *Body) readInBackground() {
	b.reading = true
	go func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.read()
		for b.end == nil && (b.ahead && b.makeRoom(false) || b.nearsEnd()) {
			b.read()
		}
		b.reading = false
	}()
}

// nearsEnd reports whether another read will probably find the end, which then goes out with the last bytes.
func (b *Body) nearsEnd() bool {
	return !b.released && len(b.window) < cap(b.window) && (len(b.window) < firstWindow || b.total() == b.size)
}

// Buffer reads until it has limit bytes (all, if limit is negative), for
// request_buffers. If that was the whole body, it returns its length and trailer.
func (b *Body) Buffer(limit int64) (length int64, trailer http.Header, whole bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if limit < 0 {
		limit = 1 << 62
	}
	for b.end == nil && b.total() < limit {
		if b.reading {
			b.changed.Wait()
			continue
		}
		if len(b.window) == cap(b.window) {
			b.grow(limit, false)
		}
		b.read()
	}
	return b.total(), b.trailer, b.complete()
}

// EndsEmpty reports whether the body ends, within patience, without a byte.
func (b *Body) EndsEmpty(patience time.Duration) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.makeRoom(false)
	b.readInBackground()
	b.await(patience, func() bool { return b.begun })
	return b.complete() && b.total() == 0
}

// Record keeps the body for a replay, if it fits.
func (b *Body) Record() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.recording = b.size <= b.limit && b.count(min(int64(cap(b.window)), SmallBody))
}

// ReadAhead reads while the request waits. HTTP/1 notices a departed client only after its body.
func (b *Body) ReadAhead() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ahead, b.recording = true, b.start == 0 && !b.denied && b.size <= b.limit
	if !b.reading && b.end == nil && b.makeRoom(false) {
		b.readInBackground()
	}
}

// State is a body's progress at one moment.
type State struct {
	Begun      bool      // a read has returned, so any 100 Continue is out
	Reading    bool      // a read is waiting for the client
	Read       int64     // bytes so far
	EndedAt    time.Time // zero until it has all been read
	Err        error     // the client's fault
	Intact     bool      // it still has its first byte
	Replayable bool      // and will keep it, however much is read
}

// State reports the body's progress. A nil *Body is complete, and replayable.
func (b *Body) State() State {
	if b == nil {
		return State{Begun: true, Intact: true, Replayable: true}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	s := State{Begun: b.begun, Reading: b.reading, Read: b.total(), EndedAt: b.endedAt, Intact: b.start == 0}
	if !b.complete() {
		s.Err = b.end
	}
	s.Replayable = s.Intact && !b.denied && max(b.size, b.total()) <= b.limit
	return s
}

// Rewind abandons every cursor, and reports whether a new one can start.
func (b *Body) Rewind() bool {
	if b == nil {
		return true
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.generation++
	b.changed.Broadcast()
	return b.start == 0
}

// Release stops recording, and reports whether a read is still waiting for the client after patience.
// Cursors can go on.
func (b *Body) Release(patience time.Duration) (reading bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.recording, b.ahead, b.released = false, false, true
	b.unreserve()
	return !b.await(patience, func() bool { return !b.reading })
}

// await waits, with the lock held, for a condition that a read can bring about.
func (b *Body) await(patience time.Duration, met func() bool) bool {
	if met() || patience == 0 {
		return met()
	}
	expired := false
	timer := time.AfterFunc(patience, func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		expired = true
		b.changed.Broadcast()
	})
	defer timer.Stop()
	for !met() && !expired {
		b.changed.Wait()
	}
	return met()
}
