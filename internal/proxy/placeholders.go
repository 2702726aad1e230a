package proxy

import (
	"context"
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

	setProxyStatus bool

	// The attempt in focus.
	lease      *upstreams.Lease
	took       time.Duration
	delivered  bool
	faulted    bool
	status     int
	statusText string
	header     http.Header
	rawHeader  string // instead, once header has been recycled
}

// String makes factsKey print as nothing, should a config name it.
func (*facts) String() string { return "" }

// providePlaceholders adds the exchange's facts to the replacer.
// The first provider there wins, so a later one chains itself to it.
func (x *exchange) providePlaceholders() {
	_, x.followsProxy = x.repl.Get(upstreamPrefix + "host")
	found, _ := x.repl.Get(factsKey)
	earlier, ok := found.(*facts)
	if !ok {
		x.repl.Map(x.facts.placeholder)
		return
	}
	earlier.successor = x.facts
	if earlier.setProxyStatus { // we are its fallback
		delete(x.w.Header(), "Proxy-Status")
	}
}

// focusOnNew makes the upstream's placeholders describe an attempt that is about to start.
// Those of a response stay an earlier proxy's until the last attempt, so each sees what the first saw.
func (x *exchange) focusOnNew(a *retries.Attempt) {
	x.facts.lease = a.Lease
	x.override("upstream.address", "upstream.host", "upstream.port", "upstream.requests", "upstream.max_requests", "upstream.fails")
}

// focusOnResult makes the placeholders describe the attempt that ended the request.
func (x *exchange) focusOnResult() {
	if x.final != nil {
		x.facts.describe(x.final)
		x.override("")
	} else if last := x.run.Last(); last != nil {
		x.facts.describe(last)
		x.override("retries", "duration")
	}
}

// override deletes what a stock handler before us has set, which would win over ours.
func (x *exchange) override(prefixes ...string) {
	if x.followsProxy {
		for _, prefix := range prefixes {
			x.repl.DeleteByPrefix(stockPrefix + prefix)
		}
	}
}

func (f *facts) describe(a *retries.Attempt) {
	f.lease, f.took, f.faulted = a.Lease, a.Took, a.Err != nil && a.Err.Retryable()
	if res := a.Response; res != nil {
		f.status, f.statusText, f.header = res.StatusCode, res.Status, res.Header
	}
}

// Describe implements retries.Sender, with a replacer of the attempt's own.
func (x *exchange) Describe(a *retries.Attempt) *http.Request {
	f, repl := &facts{run: &x.run, start: x.facts.start}, caddy.NewEmptyReplacer()
	f.describe(a)
	repl.Map(f.placeholder)
	repl.Map(func(key string) (any, bool) {
		if f.status != 0 && strings.HasPrefix(key, stockPrefix) {
			return nil, false
		}
		return x.repl.Get(key)
	})
	return a.Request.WithContext(context.WithValue(a.Request.Context(), caddy.ReplacerCtxKey, repl))
}

func (f *facts) placeholder(key string) (any, bool) {
	name, isStock := strings.CutPrefix(key, stockPrefix)
	if !isStock && key != attemptsKey && key != factsKey {
		return nil, false
	}
	if next := f.successor; next != nil {
		// As in stock, an earlier response's placeholders last until there is a new one.
		if value, ok := next.placeholder(key); ok || next.status != 0 {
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
	case f.faulted && name == "is_transport_error":
		return true, true
	case f.status != 0:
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
