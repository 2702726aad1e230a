package retries

import (
	"context"
	"net/http"
	"net/url"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// alwaysBusy answers each attempt with 503, at once, and notes when.
type alwaysBusy struct {
	header http.Header
	times  []time.Time
}

func (*alwaysBusy) Describe(a *Attempt) *http.Request { return a.Request }
func (*alwaysBusy) HasFallback() bool                 { return false }
func (*alwaysBusy) Log(*Attempt)                      {}
func (*alwaysBusy) CheckTime() time.Duration          { return 0 }
func (*alwaysBusy) Reserve() bool                     { return true }

func (s *alwaysBusy) Prepare(a *Attempt) (Trip, *outcome.Error) {
	a.Request = &http.Request{Method: http.MethodGet, URL: new(url.URL)}
	return s, nil
}

func (s *alwaysBusy) Do(context.Context, func() bool) (*http.Response, *outcome.Error) {
	s.times = append(s.times, time.Now())
	return &http.Response{StatusCode: http.StatusServiceUnavailable, Header: s.header, Body: http.NoBody}, nil
}

func TestWaitsBetweenAttempts(t *testing.T) {
	const ms = time.Millisecond
	on503 := Config{On: []string{"503"}}
	for name, test := range map[string]struct {
		policy     Policy
		upstreams  int
		retryAfter string
		want       [][2]time.Duration // the bounds of each wait
	}{
		"untried first, with no wait": {Policy{Config: on503, MaxRetries: new(3)}, 3, "", [][2]time.Duration{{0, 0}, {0, 0}, {25 * ms, 38 * ms}}},
		"doubling up to max": {
			Policy{On: on503.On, BackoffBase: caddy.Duration(100 * ms), BackoffMax: caddy.Duration(600 * ms), MaxRetries: new(4)},
			1, "", [][2]time.Duration{{100 * ms, 150 * ms}, {200 * ms, 300 * ms}, {400 * ms, 600 * ms}, {400 * ms, 600 * ms}},
		},
		"lb_try_interval":            {Policy{Config: on503, MaxRetries: new(2), TryInterval: 70 * ms}, 1, "", [][2]time.Duration{{70 * ms, 70 * ms}, {70 * ms, 70 * ms}}},
		"once by default":            {Policy{Config: on503}, 1, "", [][2]time.Duration{{25 * ms, 38 * ms}}},
		"no return without options":  {Policy{}, 1, "", nil},
		"Retry-After lengthens":      {Policy{Config: on503}, 1, "1", [][2]time.Duration{{time.Second, time.Second}}},
		"a long Retry-After ends it": {Policy{Config: on503, MaxRetries: new(5)}, 2, "Fri, 01 Jan 2100 00:00:00 GMT", [][2]time.Duration{{0, 0}}},
		"until the window ends": {
			Policy{Config: on503, TryDuration: time.Second, TryInterval: 400 * ms}, 1, "", [][2]time.Duration{{400 * ms, 400 * ms}, {400 * ms, 400 * ms}, {200 * ms, 200 * ms}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				if err := test.policy.Provision(); err != nil {
					t.Fatal(err)
				}
				s := &alwaysBusy{header: http.Header{"Retry-After": {test.retryAfter}}}
				run := Run{Policy: &test.policy, History: history.New(), Pool: newPool(t, upstreams.Config{}, test.upstreams), Sender: s, Request: &http.Request{Method: http.MethodGet, URL: new(url.URL)}}
				defer run.Close()
				if _, err := run.Do(t.Context(), time.Now()); err != nil || len(s.times) != len(test.want)+1 {
					t.Fatalf("got %v and %v, want a response after %d waits", &run, err, len(test.want))
				}
				for i, bounds := range test.want {
					if wait := s.times[i+1].Sub(s.times[i]); wait < bounds[0] || wait > bounds[1] {
						t.Errorf("wait %d: got %v, want %v", i, wait, bounds)
					}
				}
			})
		})
	}
}
