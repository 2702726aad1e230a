package caddytest

import (
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

var (
	soakLength = flag.Duration("soak", 8*time.Second, "how long TestSoak runs")
	soakSeed   = flag.Uint64("seed", 1, "TestSoak's seed")
)

// Go's HTTP/2 client keeps a closed connection's buffers until its idle timeout, which is two minutes by default.
const briefKeepAlive = "keepalive 3s"

// TestSoak mixes faults, restarts, overloads, reloads, drains, switches and clients that leave. Whatever fails, no
// POST may run twice, no client may get another's response, and nothing may be left over.
func TestSoak(t *testing.T) {
	var mu sync.Mutex
	posts, served := make(map[string]bool), 0
	// Each request's path is its own, and says how long its body and its response are.
	runs := func(then http.HandlerFunc) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			mu.Lock()
			if r.Method == http.MethodPost && posts[r.URL.Path] {
				t.Error("a POST ran twice:", r.URL.Path)
			}
			posts[r.URL.Path] = true
			mu.Unlock()
			then(w, r)
		}
	}
	good := func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			panic(http.ErrAbortHandler)
		} else if r.Method != http.MethodGet && string(body) != soakBody(r.URL.Path) {
			t.Error("a wrong body looked complete:", r.URL.Path)
		}
		w.Header().Set("X-Path", r.URL.Path)
		file(soakBody(r.URL.Path), `"1"`)(w, r)
	}
	overloaded := func() http.HandlerFunc {
		busy := workers(1)
		return func(w http.ResponseWriter, r *http.Request) {
			busy(w, httptest.NewRequest("GET", "/", nil))
			good(w, r)
		}
	}
	behaviours := []http.HandlerFunc{good, good, good, good, resets, hangs, answers(503, "busy"), after(50*time.Millisecond, good), overloaded(),
		cutsAfter(10, good), cutsAfter(150_000, good), answers(503, "", "Upstream-State: draining", "Retry-After: 1")}
	pool := []*upstream{overH2C.upstream(t, "A"), overH2C.upstream(t, "B"), overH2C.upstream(t, "C")}
	for _, u := range pool {
		u.does(runs(good))
	}
	site := func(random *rand.Rand, limit, timeout string) string {
		layout := oneOf(random, "backend blue %s %s\nbackend green %s", "backend blue %s %s\nbackend green %s", "to %s %s %s")
		return fmt.Sprintf("resilient_proxy {\nname soak\n"+layout+"\nlb_retry_match method GET PUT\n%s\n%s\n%s\n%s\n%s\n}",
			pool[0], oneOf(random, pool[2].address, pool[2].address, ""), pool[1], limit,
			oneOf(random, "", "hedge", "hedge 5ms\nlb_retries 3", "retry_on errors 503\nretry_timeout 300ms", "lb_try_duration 300ms\nunhealthy_request_count 2"),
			oneOf(random, "", "health_check connect\nfail_open\n"+often, "ready_uri /ready\nready_header", "fail_duration 200ms\nslow_start 1s"),
			oneOf(random, "", "lb_policy cookie", "lb_policy round_robin", "header_up X {upstream_hostport}"),
			oneOf(random, inline, limited, netHTTP, overH2C).with(briefKeepAlive, timeout))
	}
	random := rand.New(rand.NewPCG(*soakSeed, 0))
	c := startCaddy(t, "resilient_proxy %s", pool[0])
	baseline := c.footprint()

	ctx, cancel := context.WithTimeout(t.Context(), *soakLength)
	defer cancel()
	var clients sync.WaitGroup
	for id := range uint64(8) {
		clients.Go(func() {
			random := rand.New(rand.NewPCG(*soakSeed, id+1))
			for n := 0; ctx.Err() == nil; n++ {
				if c.soakRequest(random, fmt.Sprintf("/%d/%d/%d", id, n, oneOf(random, 1, 1, 1, 100, 20_000))) {
					mu.Lock()
					served++
					mu.Unlock()
				}
			}
		})
	}
	for step := 0; ctx.Err() == nil; step++ {
		switch u := oneOf(random, pool...); random.IntN(10) {
		case 0:
			c.load("text/caddyfile", c.caddyfile("%s", site(random, oneOf(random, "", "adaptive_limit"), oneOf(random, "", "response_header_timeout 100ms")))).expect(t, 200)
		case 1:
			c.api("POST", oneOf(random, "/drain", "/resume", "/resume", "/resume")+"?upstream="+u.address)
		case 2:
			u.stop()
			time.Sleep(time.Duration(random.IntN(100)) * time.Millisecond)
			u.start()
		case 3:
			c.api("POST", "/pools/soak/switch?"+oneOf(random, "reset=true", "wait=100ms&backend="+oneOf(random, "blue", "green")+oneOf(random, "", "&over=100ms")))
		case 4:
			if step > 300 && random.IntN(60) == 0 {
				c.load("text/caddyfile", c.caddyfile("%s", site(random, "adaptive_limit 1s", ""))).expect(t, 200)
				for _, u := range pool {
					u.does(runs(overloaded()))
					c.api("POST", "/resume?upstream="+u.address)
				}
				c.soakSpike(step)
			}
		default:
			u.does(runs(oneOf(random, behaviours...)))
		}
		if time.Sleep(30 * time.Millisecond); step%1000 == 999 {
			t.Logf("after %d steps: %+v", step+1, c.footprint())
		}
	}
	clients.Wait()
	mu.Lock()
	t.Log(served, "requests served of", len(posts), "that reached an upstream")
	between(t, "requests served", served, 20, len(posts))
	mu.Unlock()
	for _, event := range []string{"overloaded", "switched", "rolled_back", "cut_response"} {
		t.Log(strings.Count(c.log.String(), event), "log lines have", event)
	}
	eventually(t, "every slot and buffer is released", func() bool {
		return c.metric("caddy_resilient_proxy_(in_flight|held_requests|recorded_bytes)") == 0
	})
	c.reload("resilient_proxy %s", inline.dead(t, "dead"))
	c.awaitFootprint(baseline)
}

// soakSpike lasts for a moment past the start of an overload, unless the site's other options keep that from showing.
func (c *instance) soakSpike(step int) {
	var n atomic.Int64
	defer spike(c.t, func() { c.get(fmt.Sprintf("/spike/%d/%d/1", step, n.Add(1))) })()
	for start := time.Now(); time.Since(start) < 10*time.Second && !c.pools()[0].Overloaded; {
		time.Sleep(time.Second)
	}
}

func soakBody(path string) string {
	var copies int
	must(fmt.Sscan(path[strings.LastIndex(path, "/")+1:], &copies))
	return strings.Repeat(path, copies)
}

func (c *instance) soakRequest(random *rand.Rand, path string) (served bool) {
	ctx, cancel := context.WithTimeout(c.t.Context(), oneOf(random, 2*time.Millisecond, 20*time.Millisecond, 400*time.Millisecond, 400*time.Millisecond))
	defer cancel()
	method, body := oneOf(random, "GET", "GET", "POST", "PUT"), ""
	if method != "GET" {
		body = soakBody(path)
	}
	req := must(http.NewRequestWithContext(ctx, method, c.url(path), strings.NewReader(body)))
	if body != "" && random.IntN(2) == 0 {
		req.ContentLength = -1
	}
	req.GetBody = nil // or this client might send it again
	r := c.send(req)
	if r.status == 200 && (r.header.Get("X-Path") != path || !strings.HasPrefix(soakBody(path), r.body) || r.err == nil && r.body != soakBody(path)) {
		c.t.Errorf("%s %s got the response to %q, %d bytes long", method, path, r.header.Get("X-Path"), len(r.body))
	}
	return r.status == 200
}
