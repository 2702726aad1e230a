package caddytest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

func init() {
	for _, namespace := range []string{"transport", "selection_policies", "upstreams", "circuit_breakers"} {
		caddy.RegisterModule(&plugin{id: caddy.ModuleID("http.reverse_proxy." + namespace + ".test")})
	}
	caddy.RegisterModule(&plugin{id: "events.handlers.test"})
}

// plugin is another author's transport, selector, source and circuit breaker.
type plugin struct {
	id     caddy.ModuleID
	broken atomic.Bool
	Buggy  bool
}

func (p *plugin) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: p.id, New: func() caddy.Module { return &plugin{id: p.id} }}
}

func (*plugin) RoundTrip(r *http.Request) (*http.Response, error) {
	info, _ := reverseproxy.GetDialInfo(r.Context())
	switch info.Host {
	case "refuses":
		return nil, reverseproxy.NewDialError(errors.New("no"))
	case "fails":
		return nil, errors.New("who knows what was sent")
	}
	status := 200
	if info.Host == "burns" {
		status = 500
	}
	return &http.Response{StatusCode: status, Proto: "TEST/7.1", ProtoMajor: 7, ProtoMinor: 1, Header: http.Header{}, ContentLength: -1,
		Body: io.NopCloser(strings.NewReader(info.Host))}, nil
}

func (*plugin) Select(pool reverseproxy.UpstreamPool, _ *http.Request, w http.ResponseWriter) *reverseproxy.Upstream {
	last := pool[len(pool)-1]
	if last.Dial == "bug:1" {
		panic("a bug in the selector")
	}
	w.Header().Add("X-Chosen", fmt.Sprint(last.Dial, " ", last.Available()))
	return last
}

func (*plugin) GetUpstreams(r *http.Request) (found []*reverseproxy.Upstream, _ error) {
	for _, host := range r.Header["X-Host"] {
		found = append(found, &reverseproxy.Upstream{Dial: host + ":1"})
	}
	if found == nil {
		return nil, errors.New("no hosts")
	}
	return found, nil
}

func (p *plugin) OK() bool {
	if p.Buggy {
		panic("a bug in the breaker")
	}
	return !p.broken.Load()
}

func (*plugin) Handle(context.Context, caddy.Event) error { panic("a bug in the event handler") }

func (p *plugin) RecordMetric(status int, _ time.Duration) { p.broken.Store(status == 500) }

func TestOtherPluginsModulesWorkFromRenamedJSON(t *testing.T) {
	t.Parallel()
	c := startCaddy(t, "respond ok")
	c.loadAndSettle("application/json", fmt.Sprintf(`{"admin": {"listen": %q, "config": {"persist": false}}, "apps": {"http": {"servers": {"s": {"listen": [%q], "routes": [{"handle": [{
		"handler": "resilient_proxy",
		"upstreams": [{"dial": "static:1"}],
		"transport": {"protocol": "test"},
		"dynamic_upstreams": {"source": "test"},
		"circuit_breaker": {"type": "test"},
		"load_balancing": {"selection_policy": {"policy": "test"}}
	}]}]}}}}}`, c.admin, c.address))

	r := c.do("POST", "/", "pay", "X-Host: good", "X-Host: refuses").expect(t, 200, "good")
	equal(t, "headers", fmt.Sprint(r.header["X-Chosen"], r.header["Via"]), "[good:1 true] [TEST/7.1 Caddy]")
	c.do("POST", "/", "pay", "X-Host: good", "X-Host: fails").expect(t, 502)
	c.get("/", "X-Host: other", "X-Host: fails").expect(t, 200, "other")
	c.get("/").expect(t, 200, "static")
	c.get("/", "X-Host: burns").expect(t, 500)
	c.get("/").expectError(t, 503, "destination_unavailable")
}

func TestPluginThatPanicsOnATimerDoesNotEndCaddy(t *testing.T) {
	t.Parallel()
	c := newCaddy(t)
	c.pluginsPanic = true
	c.start("respond ok").loadAndSettle("application/json", fmt.Sprintf(`{"admin": {"listen": %q, "config": {"persist": false}}, "apps": {
		"events": {"subscriptions": [{"events": ["unhealthy"], "handlers": [{"handler": "test"}]}]},
		"http": {"servers": {"s": {"listen": [%q], "routes": [{"handle": [{
			"handler": "resilient_proxy",
			"upstreams": [{"dial": "bug:1"}, {"dial": "burns:1"}],
			"transport": {"protocol": "test"},
			"circuit_breaker": {"type": "test", "Buggy": true},
			"health_checks": {"passive": {"fail_duration": "500ms", "unhealthy_status": [500]}},
			"load_balancing": {"selection_policy": {"policy": "test"}, "try_duration": "10s"}
	}]}]}}}}}`, c.admin, c.address))
	c.get("/").expect(t, 500, "burns")
	c.get("/").expect(t, 500, "burns") // it waits, since the selector has no answer, until the timer of fail_duration picks for it
	for _, module := range []string{"the selection policy", "the circuit breaker", "an event handler"} {
		c.awaitLog(module + " panicked")
	}
}
