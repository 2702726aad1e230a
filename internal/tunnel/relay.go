package tunnel

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"io"
	"sync"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
)

// relay is one direction of a tunnel. For a WebSocket it follows the framing,
// so that a close frame of our own never lands inside a message.
type relay struct {
	dst          io.Writer
	src          io.Reader
	tracksFrames bool
	masks        bool // frames to a server must be masked

	mu      sync.Mutex
	frames  frameTracker
	stopped bool
}

// run relays until src ends, and passes that end on.
func (r *relay) run(bufferSize int) error {
	var readErr, writeErr error
	if bufferSize > 0 {
		_, readErr = io.CopyBuffer(r, struct{ io.Reader }{r.src}, make([]byte, bufferSize))
	} else {
		readErr, writeErr = http1.CopyMessages(r, r.src)
	}
	if err := cmp.Or(readErr, writeErr); err != nil {
		return err
	}
	return http1.CloseWrite(r.dst)
}

func (r *relay) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopped {
		return len(p), nil // the tunnel is about to be closed
	}
	if r.tracksFrames {
		r.frames.advance(p)
	}
	return r.dst.Write(p)
}

// stop ends all writing: a ResponseWriter must not be used once its handler has returned.
func (r *relay) stop() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopped = true
}

// goAway sends a WebSocket close frame with status 1001, if no frame is under way.
func (r *relay) goAway() {
	r.mu.Lock()
	defer r.mu.Unlock()
	sends := r.tracksFrames && !r.stopped && r.frames.between()
	r.stopped = true
	if !sends {
		return
	}
	frame := []byte{0x88, 2, 1001 >> 8, 1001 & 0xff}
	if r.masks {
		var key [4]byte
		_, _ = rand.Read(key[:]) // never fails
		frame = []byte{frame[0], frame[1] | 0x80, key[0], key[1], key[2], key[3], frame[2] ^ key[0], frame[3] ^ key[1]}
	}
	_, _ = r.dst.Write(frame)
}

// frameTracker finds the ends of WebSocket frames (RFC 6455, section 5.2) in a stream.
type frameTracker struct {
	header    [10]byte // up to the end of the length
	inHeader  int
	remaining uint64 // of the masking key and the payload
}

func (f *frameTracker) between() bool { return f.inHeader == 0 && f.remaining == 0 }

func (f *frameTracker) advance(p []byte) {
	for len(p) > 0 {
		if f.remaining > 0 {
			skipped := min(f.remaining, uint64(len(p)))
			f.remaining, p = f.remaining-skipped, p[skipped:]
			continue
		}
		f.header[f.inHeader], p = p[0], p[1:]
		f.inHeader++
		switch length := f.header[1] & 0x7f; {
		case f.inHeader == 2 && length < 126:
			f.remaining = uint64(length)
		case f.inHeader == 4 && length == 126:
			f.remaining = uint64(binary.BigEndian.Uint16(f.header[2:]))
		case f.inHeader == len(f.header):
			f.remaining = binary.BigEndian.Uint64(f.header[2:])
		default:
			continue
		}
		f.remaining += 4 * uint64(f.header[1]>>7)
		f.inHeader = 0
	}
}
