package proxy

import (
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
)

const (
	stockPrefix    = "http.reverse_proxy."
	upstreamPrefix = stockPrefix + "upstream."
	attemptsKey    = "http.resilient_proxy.attempts"

	// exchangePlaceholder lets a later handler of the same request find the first one.
	exchangePlaceholder = "http.resilient_proxy.exchange"
)

// providePlaceholders makes the placeholders available, and works out none until it is read.
// The first provider in a replacer wins, so a later handler chains itself to it.
func (x *exchange) providePlaceholders() {
	found, _ := x.repl.Get(exchangePlaceholder)
	if earlier, ok := found.(latestExchange); ok {
		earlier.successor = x
		return
	}
	x.repl.Map(x.placeholder)
}

// latestExchange prints as nothing, should a config name it.
type latestExchange struct{ *exchange }

func (latestExchange) String() string { return "" }

// Focus implements retries.Sender.
func (x *exchange) Focus(a *retries.Attempt) {
	x.focus, x.focusEnded = a, true
	x.repl.DeleteByPrefix(stockPrefix) // what a stock handler before us set would hide ours
	x.logRoundTrip(a)
}

func (x *exchange) placeholder(key string) (any, bool) {
	name, isStock := strings.CutPrefix(key, stockPrefix)
	if !isStock && key != attemptsKey && key != exchangePlaceholder {
		return nil, false
	}
	if next := x.successor; next != nil {
		// As in stock, an earlier response's placeholders last until there is a new one.
		if value, ok := next.placeholder(key); ok || next.focusEnded {
			return value, ok
		}
	}
	switch {
	case key == exchangePlaceholder:
		return latestExchange{x}, true
	case key == attemptsKey:
		return x.run.String(), true
	case name == "retries":
		return x.run.Retries(), true
	case strings.TrimSuffix(name, "_ms") == "duration":
		if x.duration == 0 {
			return durationPlaceholder(name, time.Since(x.start))
		}
		return durationPlaceholder(name, x.duration)
	case x.focus == nil:
		return nil, false
	}
	return x.attemptPlaceholder(key, name)
}

func (x *exchange) attemptPlaceholder(key, name string) (any, bool) {
	a := x.focus
	if value, ok := a.Lease.Host.Endpoint.Placeholder(key); ok {
		return value, true
	}
	switch name {
	case "upstream.requests":
		return a.Lease.Requests, true
	case "upstream.max_requests":
		return a.Lease.MaxRequests, true
	case "upstream.fails":
		return a.Lease.Fails, true
	}
	if !x.focusEnded {
		return nil, false
	}
	if a.Err != nil {
		return true, name == "is_transport_error" && a.Err.UpstreamFault()
	}
	switch name {
	case "status_code":
		return a.Response.StatusCode, true
	case "status_text":
		return a.Response.Status, true
	case "upstream.latency", "upstream.latency_ms":
		return durationPlaceholder(name, a.Took)
	case "upstream.duration", "upstream.duration_ms":
		return durationPlaceholder(name, x.proxiedFor)
	}
	field, isHeader := strings.CutPrefix(name, "header.")
	if values, ok := a.Response.Header[field]; ok && isHeader {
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
