package retries

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/replay"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

const (
	// A response that is being retried is kept in case nothing better
	// comes, if its body is no larger and no slower than this.
	maxKeptBody = 1 << 20
	keepTimeout = 250 * time.Millisecond

	upstreamStateHeader = "Upstream-State"
)

// Trip is one attempt's round trip.
type Trip interface {
	// Reserve takes an idle connection if it can, and reports whether the trip can expect to start without connecting. Do must follow.
	Reserve() bool
	// Do sends the request at most once, and returns at the response header, or soon
	// after ctx ends. If gate is not nil, it sends only once that has said yes.
	// Closing the response's body must end a pending Read.
	Do(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error)
	// CheckTime is how long Do waited to see a new connection stay open.
	CheckTime() time.Duration
}

// Attempt is one try of one request on one upstream.
type Attempt struct {
	Lease *upstreams.Lease
	// Fresh asks for a connection that has not been used.
	Fresh bool
	// Request is the request as this attempt sends it.
	Request *http.Request

	// One of these is set when it ends.
	Response *http.Response
	Err      *outcome.Error
	Took     time.Duration

	trip      Trip
	endedAt   time.Time
	checked   time.Duration           // the trip's CheckTime
	waited    time.Duration           // as hosts.Report has it
	cancel    context.CancelCauseFunc // nil unless it ran beside others
	needsBody bool                    // it rescues one that has its header
	permitted bool                    // it has taken a send permit
	reported  bool                    // and so no other goroutine is still writing to it
	running   <-chan struct{}         // if the upstream goes on with the request after the attempt
	cause     string                  // what called for it, unless it is the first
	cut       bool                    // its response broke after the header
	refused   bool                    // the upstream said that it did not act on the request
	reserved  int64                   // for the kept body
}

func (a *Attempt) run(ctx context.Context, gate func() bool) {
	a.Response, a.Err = a.trip.Do(ctx, gate)
	a.checked = a.trip.CheckTime()
	if a.Err != nil {
		a.running = a.Err.Running
	}
	a.end()
}

// runGuarded is run, where a panic would end the process or leave another goroutine waiting.
func (a *Attempt) runGuarded(ctx context.Context, gate func() bool) {
	defer func() {
		if p := recover(); p != nil {
			a.Response, a.Err = nil, outcome.Response(fmt.Errorf("the transport panicked: %v", p), true, false)
			a.end()
		}
	}()
	a.run(ctx, gate)
	if a.needsBody && a.Err == nil {
		a.awaitBody(ctx)
	}
}

func (a *Attempt) end() {
	a.Took = time.Since(a.Lease.Start)
	a.endedAt = a.Lease.Start.Add(a.Took)
}

// delivered reports whether the upstream may have done what the request asks.
func (a *Attempt) delivered() bool {
	return a.Response != nil && !a.refused || a.Err != nil && a.Err.Sent
}

// Ended returns when it did, if the run has seen that yet.
func (a *Attempt) Ended() (at time.Time, ok bool) {
	if !a.reported {
		return at, false
	}
	return a.endedAt, true
}

// Outcome is the attempt's status, or its class of error.
func (a *Attempt) Outcome() string {
	switch {
	case a.Err != nil:
		return string(a.Err.Class)
	case a.cut:
		return string(outcome.CutResponse)
	case a.refused:
		return "refused"
	case conditions.GRPCUnavailable(a.Response):
		return "grpc_unavailable"
	}
	return strconv.Itoa(a.Response.StatusCode)
}

// obeyUpstreamState acts on the header with which an upstream asks for no more requests.
func (a *Attempt) obeyUpstreamState() (asked bool) {
	header := a.Response.Header
	state := strings.ToLower(strings.TrimSpace(header.Get(upstreamStateHeader)))
	delete(header, upstreamStateHeader)
	a.refused = state == "refused" && a.Response.StatusCode == http.StatusServiceUnavailable
	asked = a.refused || state == "draining"
	if asked {
		a.Lease.Pause(upstreamStateHeader+": "+state, retryAfter(header))
	}
	return asked
}

// retryAfter reads a Retry-After header. It is negative if there is no valid one.
func retryAfter(header http.Header) time.Duration {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(value, 10, 64); err == nil {
		return time.Duration(min(seconds, 1<<31)) * time.Second
	}
	if date, err := http.ParseTime(value); err == nil {
		return max(time.Until(date), 0)
	}
	return -1
}

// keep moves the response's body into memory, or drops it, and frees the upstream.
func (a *Attempt) keep() {
	res, source := a.Response, a.Response.Body
	var content []byte
	whole := source == http.NoBody
	if !whole && res.ContentLength <= maxKeptBody && res.StatusCode != http.StatusSwitchingProtocols {
		timer := time.AfterFunc(keepTimeout, func() { _ = source.Close() })
		var err error
		content, err = io.ReadAll(io.LimitReader(source, maxKeptBody+1))
		whole = timer.Stop() && err == nil && len(content) <= maxKeptBody
	}
	a.release()
	if large := int64(len(content)); whole && large > replay.SmallBody {
		whole = replay.Reserve(large)
		if whole {
			a.reserved = large
		}
	}
	if !whole {
		for _, name := range []string{"Content-Type", "Content-Encoding", "Content-Range", "Etag"} {
			delete(res.Header, name)
		}
		res.Header.Set("Content-Length", "0")
		content, res.ContentLength, res.Trailer = nil, 0, nil
	}
	res.Body = io.NopCloser(bytes.NewReader(content))
}

// release frees everything that the attempt holds. It can be called again.
func (a *Attempt) release() {
	if a.Response != nil {
		_ = a.Response.Body.Close()
	}
	if a.cancel != nil {
		a.cancel(nil)
	}
	if a.running == nil {
		a.Lease.Release()
	} else {
		go func() { // until then it counts against max_requests
			<-a.running
			a.Lease.Release()
		}()
	}
	if a.reserved > 0 {
		replay.Unreserve(a.reserved)
		a.reserved = 0
	}
}
