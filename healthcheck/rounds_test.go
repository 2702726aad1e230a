package healthcheck

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/failopen"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

const interval, timeout = 10 * time.Second, time.Second

// probing runs rounds on a pool. answer says how long a probe of a port takes, and whether it fails.
// It returns a function that counts the changes to unhealthy by when they happened.
func probing(t *testing.T, size int, failOpen *failopen.Policy, answer func(port string, at time.Duration) (time.Duration, bool)) (*upstreams.Pool, func() string) {
	var mu sync.Mutex
	start, downs, b := time.Now(), make(map[time.Duration]int), &upstreams.Backend{Name: "b"}
	for n := range size {
		b.Upstreams = append(b.Upstreams, &reverseproxy.Upstream{Dial: fmt.Sprint("127.0.0.1:", n+1)})
	}
	config := upstreams.Config{Backends: []*upstreams.Backend{b}, FailOpen: failOpen, Notify: func(c hosts.Change) {
		mu.Lock()
		defer mu.Unlock()
		if c.State == hosts.Unhealthy {
			downs[c.At.Sub(start)]++
		}
	}}
	config.Checks[hosts.Liveness] = hosts.CheckConfig{Fingerprint: "test", Fails: 1, Passes: 1}
	config.Policy, _ = balance.Load(caddy.Context{}, nil)
	if err := b.Provision(caddy.Context{}, new(transport.Client)); err != nil {
		t.Fatal(err)
	}
	pool := upstreams.NewPool(config, nil, nil)
	pool.Activate()
	ask := func(h *hosts.Host) hosts.Result {
		result := hosts.Result{Host: h, Started: time.Now()}
		takes, fails := answer(h.Endpoint.Port, time.Since(start))
		if time.Sleep(takes); fails {
			result.Failure = "test"
		}
		return result
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { Run(ctx, ctx, pool.Probed(nil), hosts.Liveness, interval, timeout, ask) })
	t.Cleanup(func() {
		cancel()
		running.Wait()
	})
	return pool, func() string {
		time.Sleep(interval / 2)
		mu.Lock()
		defer mu.Unlock()
		return fmt.Sprint(downs)
	}
}

func TestFailuresTakeEffectTogetherOnlyWithFailOpen(t *testing.T) {
	oneHangs := func(port string, _ time.Duration) (time.Duration, bool) {
		if port == "1" {
			return timeout, true
		}
		return time.Millisecond, true
	}
	breaksMidRound := func(port string, at time.Duration) (time.Duration, bool) {
		return time.Millisecond, port != "1" || at > 0
	}
	allHang := func(string, time.Duration) (time.Duration, bool) { return timeout, true }
	for name, test := range map[string]struct {
		size     int
		failOpen *failopen.Policy
		answer   func(string, time.Duration) (time.Duration, bool)
		want     string
	}{
		"apart":            {3, nil, oneHangs, "map[1ms:2 1s:1]"},
		"together":         {3, &failopen.Policy{}, oneHangs, "map[1s:3]"},
		"broken mid-round": {3, &failopen.Policy{}, breaksMidRound, "map[2ms:3]"},
		"concurrent":       {1000, &failopen.Policy{}, allHang, "map[1s:1000]"},
	} {
		synctest.Test(t, func(t *testing.T) {
			if _, downs := probing(t, test.size, test.failOpen, test.answer); downs() != test.want {
				t.Errorf("%s: got %s, want %s", name, downs(), test.want)
			}
		})
	}
}

func TestProbesHurryOnlyWhileRequestsWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var probes atomic.Int64
		pool, _ := probing(t, 1, nil, func(_ string, at time.Duration) (time.Duration, bool) {
			probes.Add(1)
			return time.Millisecond, at < 2*time.Second
		})
		time.Sleep(time.Second)
		s, start := new(upstreams.Selection), time.Now()
		s.Start(pool, (&http.Request{URL: new(url.URL)}), true, 0, time.Now())
		if lease, err := s.Acquire(t.Context(), start, start.Add(time.Hour), nil); lease == nil || time.Since(start) > 1300*time.Millisecond {
			t.Errorf("waited %v for %v", time.Since(start), err)
		}
		if time.Sleep(5 * time.Second); probes.Load() != 6 {
			t.Errorf("got %d probes, want the first and five more", probes.Load())
		}
	})
}
