package proxy

import (
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wire"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

const (
	stockPrefix    = "http.reverse_proxy."
	upstreamPrefix = stockPrefix + "upstream."
	attemptsKey    = "http.resilient_proxy.attempts"

	// factsKey lets a later handler of the same request find the latest facts.
	factsKey = "http.resilient_proxy.facts"
)

// facts answers a request's placeholders, and works out none until it is read.
// Access logs and error routes read it after its exchange has been recycled.
type facts struct {
	run       *retries.Run // nil once recycled, which only follows a single good attempt
	successor *facts       // of a later handler of the same request
	start     time.Time
	duration  time.Duration // once the handler is done

	// The attempt in focus.
	lease      *upstreams.Lease
	took       time.Duration
	ended      bool
	delivered  bool
	faulted    bool
	status     int
	statusText string
	header     http.Header
	rawHeader  string // instead, once header has been recycled
}

// String makes factsKey print as nothing, should a config name it.
func (*facts) String() string { return "" }

// provide adds f to the replacer. The first provider there wins, so a later one chains itself to it.
func (f *facts) provide(repl *caddy.Replacer) {
	found, _ := repl.Get(factsKey)
	if earlier, ok := found.(*facts); ok {
		earlier.successor = f
	} else {
		repl.Map(f.placeholder)
	}
}

// focusOnNew makes the placeholders describe an attempt that is about to start.
func (x *exchange) focusOnNew(a *retries.Attempt) {
	x.facts.lease, x.facts.ended = a.Lease, false
	x.repl.DeleteByPrefix(upstreamPrefix) // what a stock handler before us has set would win over ours
}

// Focus implements retries.Sender.
func (x *exchange) Focus(a *retries.Attempt) {
	f := x.facts
	f.lease, f.ended, f.took, f.faulted, f.status = a.Lease, true, a.Took, a.Err != nil && a.Err.UpstreamFault(), 0
	if res := a.Response; res != nil {
		f.status, f.statusText, f.header = res.StatusCode, res.Status, res.Header
	}
	x.repl.DeleteByPrefix(stockPrefix)
}

func (f *facts) placeholder(key string) (any, bool) {
	name, isStock := strings.CutPrefix(key, stockPrefix)
	if !isStock && key != attemptsKey && key != factsKey {
		return nil, false
	}
	if next := f.successor; next != nil {
		// As in stock, an earlier response's placeholders last until there is a new one.
		if value, ok := next.placeholder(key); ok || next.ended {
			return value, ok
		}
	}
	switch {
	case key == factsKey:
		return f, true
	case key == attemptsKey && f.run == nil:
		return retries.Describe(f.lease, strconv.Itoa(f.status), f.took), true
	case key == attemptsKey:
		return f.run.String(), true
	case name == "retries" && f.run == nil:
		return 0, true
	case name == "retries":
		return f.run.Retries(), true
	case name != "duration" && name != "duration_ms":
		return f.attemptPlaceholder(key, name)
	case f.duration == 0:
		return durationPlaceholder(name, time.Since(f.start))
	}
	return durationPlaceholder(name, f.duration)
}

func (f *facts) attemptPlaceholder(key, name string) (any, bool) {
	if f.lease == nil {
		return nil, false
	}
	if value, ok := f.lease.Host.Endpoint.Placeholder(key); ok {
		return value, true
	}
	switch {
	case name == "upstream.requests":
		return f.lease.Requests, true
	case name == "upstream.max_requests":
		return f.lease.MaxRequests, true
	case name == "upstream.fails":
		return f.lease.Fails, true
	case f.ended && f.faulted && name == "is_transport_error":
		return true, true
	case f.ended && f.status != 0:
		return f.responsePlaceholder(name)
	}
	return nil, false
}

func (f *facts) responsePlaceholder(name string) (any, bool) {
	switch name {
	case "status_code":
		return f.status, true
	case "status_text":
		return f.statusText, true
	case "upstream.latency", "upstream.latency_ms":
		return durationPlaceholder(name, f.took)
	case "upstream.duration", "upstream.duration_ms":
		if f.delivered && f.duration > 0 {
			return durationPlaceholder(name, f.duration-f.lease.Start.Sub(f.start))
		}
	}
	field, isHeader := strings.CutPrefix(name, "header.")
	if !isHeader {
		return nil, false
	}
	if f.header == nil {
		f.header = wire.ParseFields(f.rawHeader)
	}
	if values, ok := f.header[field]; ok {
		return strings.Join(values, ","), true
	}
	return nil, false
}

func durationPlaceholder(name string, d time.Duration) (any, bool) {
	switch {
	case d == 0:
		return nil, false
	case strings.HasSuffix(name, "_ms"):
		return d.Seconds() * 1e3, true
	}
	return d, true
}
