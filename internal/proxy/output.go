package proxy

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/replay"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// A replayable request's response starts only once it has all come, if it is no larger and no slower than this.
const (
	maxHeldBody  = 256 << 10
	maxHeldDelay = 50 * time.Millisecond
)

var heldBodies = sync.Pool{New: func() any { return new(bytes.Buffer) }}

// output is the client's response. It starts as late as it may, since until then a cut can be hidden.
type output struct {
	*exchange
	to            http.ResponseWriter
	status        int
	header        http.Header
	flushInterval time.Duration
	received      int64 // from upstreams

	mu       sync.Mutex // against the timer
	dst      io.Writer  // nil until it has started
	flusher  *flusher
	held     *bytes.Buffer
	reserved int64
	timer    *time.Timer
	firing   sync.WaitGroup
}

// copyBody streams the response. If that breaks before the client has had any, it sets x.cut.
// If it breaks later and cannot be resumed, the client gets what there was, and then an abort.
func (x *exchange) copyBody(o *output) {
	res := x.final.Response
	if res.Body == http.NoBody {
		x.writeHeader(o.to, o.status, o.header)
		return
	}
	defer o.close()
	if o.flushInterval != 0 || res.ContentLength == 0 || !x.Client.HidesFaults || x.inRoutes || x.uploaded != nil || len(res.Trailer) > 0 {
		_ = o.start() // there is nothing to write
	}
	x.source = source{x, o.dst == nil && x.responseBuffers == 0}
	readErr, writeErr := http1.Copy(o, &x.source, res.ContentLength)
	started := o.stopHolding()
	if readErr != nil && x.brokeUpstream(readErr) {
		if !started && (o.received == 0 || x.run.HasRepeat() || x.resumable() == nil) {
			x.cut = readErr
			return
		}
		readErr, writeErr = x.resume(o, readErr)
	}
	if readErr == nil && (writeErr == nil || errors.Is(writeErr, http.ErrBodyNotAllowed)) { // as after replace_status 204
		_ = o.startNow()
		return
	}
	o.abort(readErr, writeErr)
}

// brokeUpstream reports whether an error in reading the response is the upstream's fault, and if so notes it.
func (x *exchange) brokeUpstream(err error) bool {
	if x.in.Context().Err() != nil || x.body.State().Err != nil {
		return false
	}
	x.run.Broke(x.final, err)
	x.forwarding(x.final.Lease).Client.NoteHangUp(x.final.Lease.Host.Endpoint)
	return true
}

func (o *output) abort(readErr, writeErr error) {
	_ = o.startNow()
	o.close()
	// A client that leaves while the rest is being sought has still had a cut response.
	o.ending.cut = readErr != nil && (o.in.Context().Err() == nil && o.body.State().Err == nil || o.resumed != nil && o.final == nil)
	if o.ending.left = !o.ending.cut; o.ending.cut {
		o.logCut(readErr)
	} else {
		o.Logger.Debug("client did not take the whole response", zap.String("error", outcome.Brief(cmp.Or(readErr, writeErr))))
	}
	o.logAttempts()
	_ = http.NewResponseController(o.to).Flush()
	panic(http.ErrAbortHandler)
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.received += int64(len(p))
	if o.dst == nil && o.holds() {
		return o.held.Write(p)
	}
	if err := o.start(); err != nil {
		return 0, err
	}
	return o.dst.Write(p)
}

// holds reports whether to keep what has just been received, and makes room for it.
func (o *output) holds() bool {
	size := o.final.Response.ContentLength
	if o.held != nil || o.received >= size {
		return o.received < size
	}
	left := maxHeldDelay - time.Since(o.final.Lease.Start) + o.final.Took
	if size > maxHeldBody || left <= 0 || !o.run.Replays(o.final) || !replay.Reserve(size) {
		return false
	}
	o.held, o.reserved = heldBodies.Get().(*bytes.Buffer), size
	o.held.Grow(int(size))
	o.firing.Add(1)
	o.timer = time.AfterFunc(left, func() {
		defer o.firing.Done()
		defer upstreams.LogPanic(o.Logger, "a response writer")
		o.mu.Lock()
		defer o.mu.Unlock()
		if o.dst == nil && o.start() == nil {
			_ = http.NewResponseController(o.to).Flush() // the next write reports a failure
		}
	})
	return true
}

// start writes the header and what has been held, unless it has already.
func (o *output) start() (err error) {
	if o.dst != nil {
		return nil
	}
	o.writeHeader(o.to, o.status, o.header)
	o.dst = o.to
	if o.flushInterval != 0 {
		o.flusher = newFlusher(o.to, o.flushInterval)
		o.dst = o.flusher
	}
	if o.Stock.VerboseLogs {
		o.dst = loggedWriter{o.dst, o.Logger}
	}
	if o.held != nil {
		_, err = o.dst.Write(o.held.Bytes())
		o.dropHeld()
	}
	return err
}

func (o *output) startNow() error {
	o.stopHolding()
	return o.start()
}

// stopHolding ends the timer, and reports whether the response has started.
func (o *output) stopHolding() (started bool) {
	if o.timer != nil {
		if o.timer.Stop() {
			o.firing.Done()
		}
		o.firing.Wait()
		o.timer = nil
	}
	return o.dst != nil
}

func (o *output) dropHeld() {
	if o.held != nil {
		replay.Unreserve(o.reserved)
		o.held.Reset()
		heldBodies.Put(o.held)
		o.held = nil
	}
}

// close ends the use of the client's writer. It can be called again.
func (o *output) close() {
	o.stopHolding()
	o.dropHeld()
	if o.flusher != nil {
		o.flusher.stop()
	}
}
