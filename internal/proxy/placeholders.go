package proxy

import (
	"context"
	"net/http"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

const (
	stockPrefix = "http.reverse_proxy."
	attemptsKey = "http.resilient_proxy.attempts"

	// placeholdersKey lets a later handler of the same request find the latest placeholders.
	placeholdersKey = "http.resilient_proxy.placeholders"
)

// placeholders is what a request's placeholders stand for, and works out none until it is read.
// Access logs and error routes read it after its exchange has been recycled.
type placeholders struct {
	run       *retries.Run  // nil once recycled, which only follows a single good attempt
	successor *placeholders // of a later handler of the same request
	start     time.Time
	duration  time.Duration // once the handler is done

	setProxyStatus bool

	// The latest attempt.
	host       *hosts.Host
	figures    upstreams.Figures
	begun      time.Duration // after start
	took       time.Duration
	delivered  bool
	faulted    bool
	status     int
	statusText string
	header     http.Header
	rawHeader  string // instead, once header has been recycled
}

// String makes placeholdersKey print as nothing, should a config name it.
func (*placeholders) String() string { return "" }

// providePlaceholders adds the exchange's placeholders to the replacer.
// The first provider there wins, so a later one chains itself to it.
func (x *exchange) providePlaceholders() {
	x.followsStock = transport.StockHasRun(x.in.Context())
	found, _ := x.repl.Get(placeholdersKey)
	earlier, ok := found.(*placeholders)
	if !ok {
		x.repl.Map(x.placeholders.get)
		return
	}
	earlier.successor = x.placeholders
	if earlier.setProxyStatus { // we are its fallback
		delete(x.w.Header(), "Proxy-Status")
	}
}

// describeStart makes the upstream's placeholders describe an attempt that is about to start.
// Those of a response stay an earlier proxy's until the last attempt, so each sees what the first saw.
func (x *exchange) describeStart(a *retries.Attempt) {
	x.placeholders.describeLease(a.Lease)
	x.override("upstream.address", "upstream.host", "upstream.port", "upstream.requests", "upstream.max_requests", "upstream.fails")
}

// describeResult makes the placeholders describe the attempt that ended the request.
func (x *exchange) describeResult() {
	if x.final != nil {
		x.placeholders.describe(x.final)
		x.saveEarlier()
		x.override("")
	} else if last := x.run.Last(); last != nil {
		x.placeholders.describe(last)
		x.override("retries", "duration")
	}
}

// saveEarlier copies what a stock handler before us has set. A replacer has no way to list its keys.
func (x *exchange) saveEarlier() {
	if !x.followsStock || x.earlier != nil {
		return
	}
	x.earlier = make(map[string]any)
	for key := range reflect.ValueOf(x.repl).Elem().FieldByName("static").Seq() {
		if strings.HasPrefix(key.String(), stockPrefix) {
			x.earlier[key.String()], _ = x.repl.Get(key.String())
		}
	}
}

// forgetResult undoes describeResult.
func (x *exchange) forgetResult() {
	x.placeholders.status, x.placeholders.header = 0, nil
	for key, value := range x.earlier {
		x.repl.Set(key, value)
	}
}

// override deletes what a stock handler before us has set, which would win over ours.
func (x *exchange) override(prefixes ...string) {
	if x.followsStock {
		for _, prefix := range prefixes {
			x.repl.DeleteByPrefix(stockPrefix + prefix)
		}
	}
}

func (p *placeholders) describeLease(l *upstreams.Lease) {
	p.host, p.figures, p.begun = l.Host, l.Figures, l.Start.Sub(p.start)
}

func (p *placeholders) describe(a *retries.Attempt) {
	p.describeLease(a.Lease)
	p.took, p.faulted = a.Took, a.Err != nil && a.Err.Retryable()
	if res := a.Response; res != nil {
		p.status, p.statusText, p.header = res.StatusCode, res.Status, res.Header
	}
}

// Describe implements retries.Sender, with a replacer of the attempt's own.
func (x *exchange) Describe(a *retries.Attempt) *http.Request {
	p, repl := &placeholders{run: &x.run, start: x.placeholders.start}, caddy.NewEmptyReplacer()
	p.describe(a)
	repl.Map(p.get)
	repl.Map(func(key string) (any, bool) {
		if p.status != 0 && strings.HasPrefix(key, stockPrefix) {
			return nil, false
		}
		return x.repl.Get(key)
	})
	return a.Request.WithContext(context.WithValue(a.Request.Context(), caddy.ReplacerCtxKey, repl))
}

func (p *placeholders) get(key string) (any, bool) {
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

func (p *placeholders) attemptPlaceholder(key, name string) (any, bool) {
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

func (p *placeholders) responsePlaceholder(name string) (any, bool) {
	switch name {
	case "status_code":
		return p.status, true
	case "status_text":
		return p.statusText, true
	case "upstream.latency", "upstream.latency_ms":
		return durationPlaceholder(name, p.took)
	case "upstream.duration", "upstream.duration_ms":
		if p.delivered && p.duration > 0 {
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
