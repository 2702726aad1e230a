// Package placeholders provides stock's {http.reverse_proxy.*} and our own, and works out none until it is read.
package placeholders

import (
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

const (
	stockPrefix = "http.reverse_proxy."
	attemptsKey = "http.resilient_proxy.attempts"

	// placeholdersKey lets a later handler of the same request find the latest placeholders.
	placeholdersKey = "http.resilient_proxy.placeholders"
)

// Values is what one request's placeholders stand for. Access logs and error routes read it after the handler has returned.
type Values struct {
	run       *retries.Run // nil once recycled, which only follows a single good attempt
	successor *Values      // of a later handler of the same request
	start     time.Time
	duration  time.Duration // once the handler is done

	// SetProxyStatus is true if the handler has put its error in that header.
	SetProxyStatus bool
	// Delivered is true once the client has had the whole response.
	Delivered bool

	repl         *caddy.Replacer
	followsStock bool           // reverse_proxy has set placeholders
	earlier      map[string]any // those of them that ours have replaced

	// The latest attempt.
	host       *hosts.Host
	figures    upstreams.Figures
	begun      time.Duration // after start
	took       time.Duration
	faulted    bool
	status     int
	statusText string
	header     http.Header
	rawHeader  string // instead, once header has been recycled
}

// String makes placeholdersKey print as nothing, should a config name it.
func (*Values) String() string { return "" }

func (p *Values) describeLease(l *upstreams.Lease) {
	p.host, p.figures, p.begun = l.Host, l.Figures, l.Start.Sub(p.start)
}

func (p *Values) describe(a *retries.Attempt) {
	p.describeLease(a.Lease)
	p.took, p.faulted = a.Took, a.Err != nil && a.Err.Retryable()
	if res := a.Response; res != nil {
		p.status, p.statusText, p.header = res.StatusCode, res.Status, res.Header
	}
}

func (p *Values) get(key string) (any, bool) {
	name, isStock := strings.CutPrefix(key, stockPrefix)
	if !isStock && key != attemptsKey && key != placeholdersKey {
		return nil, false
	}
	if next := p.successor; next != nil {
		// As in stock, an earlier response's placeholders last until there is a new one.
		if value, ok := next.get(key); ok || next.status != 0 {
			return value, ok
		}
	}
	switch {
	case key == placeholdersKey:
		return p, true
	case key == attemptsKey && p.run == nil:
		return retries.Describe(p.host.Address, strconv.Itoa(p.status), p.took), true
	case key == attemptsKey:
		return p.run.String(), true
	case name == "retries" && p.run == nil:
		return 0, true
	case name == "retries":
		return p.run.Retries(), true
	case name != "duration" && name != "duration_ms":
		return p.attemptPlaceholder(key, name)
	case p.duration == 0:
		return durationPlaceholder(name, time.Since(p.start))
	}
	return durationPlaceholder(name, p.duration)
}

func (p *Values) attemptPlaceholder(key, name string) (any, bool) {
	if p.host == nil {
		return nil, false
	}
	if value, ok := p.host.Endpoint.Placeholder(key); ok {
		return value, true
	}
	switch {
	case name == "upstream.requests":
		return p.figures.Requests, true
	case name == "upstream.max_requests":
		return p.figures.MaxRequests, true
	case name == "upstream.fails":
		return p.figures.Fails, true
	case p.faulted && name == "is_transport_error":
		return true, true
	case p.status != 0:
		return p.responsePlaceholder(name)
	}
	return nil, false
}

func (p *Values) responsePlaceholder(name string) (any, bool) {
	switch name {
	case "status_code":
		return p.status, true
	case "status_text":
		return p.statusText, true
	case "upstream.latency", "upstream.latency_ms":
		return durationPlaceholder(name, p.took)
	case "upstream.duration", "upstream.duration_ms":
		if p.Delivered && p.duration > 0 {
			return durationPlaceholder(name, p.duration-p.begun)
		}
	}
	field, isHeader := strings.CutPrefix(name, "header.")
	if !isHeader {
		return nil, false
	}
	if p.header == nil {
		p.header = http1.ParseFields(p.rawHeader)
	}
	if values, ok := p.header[field]; ok {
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
