package caddytest

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// workers is an app that takes requests in order, n at a time, and does not notice a client that has left.
func workers(n int) http.HandlerFunc {
	busy := make(chan struct{}, n)
	return func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		busy <- struct{}{}
		time.Sleep(50 * time.Millisecond)
		<-busy
	}
}

// spike sends 120 requests a second, however long they take, until stop is called or the test ends.
func (c *instance) spike(headers ...string) (stop func()) {
	return spike(c.t, func() { c.get("/", headers...) })
}

func spike(t *testing.T, request func()) (stop func()) {
	done := make(chan struct{})
	go func() {
		ticks := time.NewTicker(time.Second / 120)
		defer ticks.Stop()
		for range 120 * 60 {
			select {
			case <-done:
				return
			case <-ticks.C:
				go request()
			}
		}
	}()
	stop = sync.OnceFunc(func() { close(done) })
	t.Cleanup(stop)
	return stop
}

func (c *instance) awaitLimit(u *upstream) {
	c.t.Helper()
	eventually(c.t, "the limit is near the workers", func() bool { return c.pools()[0].Overloaded && c.state(u).Limit <= 12 })
}

func TestLimitIsLearnedOverEachTransport(t *testing.T) {
	forEach(t, []transport{inline, netHTTP, overH2C, overH2}, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(workers(2))
		c := startCaddy(t, "resilient_proxy %s {\nadaptive_limit 1s {\nfair_by {header.X-User}\n}\n%s\n}", a, tr)
		c.get("/").expect(t, 200) // or HTTP/2 starts with a handshake for each request, which starves a slow machine
		c.spike("X-User: flood")
		c.awaitLimit(a)
		for range 10 {
			c.do("POST", "/", "pay", "X-User: alice").expect(t, 200)
		}
	})
}

func TestLimitIsLearnedForGRPC(t *testing.T) {
	t.Parallel()
	a, busy := inline.dead(t, "A"), make(chan struct{}, 2)
	server := grpc.NewServer(grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		busy <- struct{}{}
		time.Sleep(50 * time.Millisecond)
		<-busy
		return handler(ctx, req)
	}))
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	listener := must(net.Listen("tcp", a.address))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	c := newCaddy(t).secure().start("resilient_proxy h2c://%s {\nadaptive_limit 1s\n}", a)
	conn := must(grpc.NewClient("passthrough:///"+c.address, grpc.WithTransportCredentials(credentials.NewTLS(trustMock()))))
	defer conn.Close()
	call := func() codes.Code {
		_, err := grpc_health_v1.NewHealthClient(conn).Check(t.Context(), new(grpc_health_v1.HealthCheckRequest))
		return status.Code(err)
	}
	equal(t, "first call", call(), codes.OK) // or those that await the connection all come at once
	var refused atomic.Bool
	spike(t, func() {
		if call() == codes.Unavailable {
			refused.Store(true)
		}
	})
	c.awaitLimit(a)
	eventually(t, "a call is refused", refused.Load)
}

func TestLimitIsLearnedForPHP(t *testing.T) {
	t.Parallel()
	root, address := startPHP(t, 2, map[string]string{"index.php": `<?php usleep(50000);`})
	c := startCaddy(t, "rewrite /index.php\nresilient_proxy %s {\nadaptive_limit 1s\ntransport fastcgi {\nroot %s\nsplit .php\n}\n}", address, root)
	c.spike()
	c.awaitLimit(&upstream{address: address})
}

func TestOverloadIsShownAndSurvivesAReload(t *testing.T) {
	t.Parallel()
	const config = "resilient_proxy %s {\nname app\nadaptive_limit 1s\nfail_duration 1h\nhealth_check connect\n%s\n}"
	a := newUpstream(t, "A").does(workers(2))
	c := startCaddy(t, config, a, "")
	equal(t, "limit before", c.metric("caddy_resilient_proxy_limit"), 0)
	stop := c.spike()
	c.awaitLimit(a)
	c.reload(config, a, "header_up X-New 1")
	between(t, "limit after a reload", c.state(a).Limit, 1, 24)
	eventually(t, "requests are refused", func() bool { return c.pools()[0].Refused > 0 })
	for _, name := range []string{"limit", "overloaded", "queue_length", "queue_wait_seconds", "refused_total"} {
		between(t, name, c.metric("caddy_resilient_proxy_"+name), 0.001, 1e6)
	}
	table := must(command(t, "caddy", "resilient-proxy", "status", "--address", c.admin).Output())
	contains(t, string(table), "(limit ", "app is overloaded", "in its queue, the oldest for", "has refused")
	stop()
	c.awaitLog(`"state":"overload_ended"`)
	equal(t, "limit afterwards", c.state(a).Limit, 0)
	equal(t, "events", strings.Count(c.log.String(), "state changed"), 2)
}

func TestStreamsPollsAndSlowUploadsTakeNoPlace(t *testing.T) {
	t.Parallel()
	const each = 15 // which is over the limit
	a := newUpstream(t, "A").does(workers(2)).on("/poll", hangs).on("/upload", hangs).on("/ws", mock.EchoWebSocket)
	a.on("/events", func(w http.ResponseWriter, r *http.Request) {
		check(http.NewResponseController(w).Flush())
		<-r.Context().Done()
	})
	c := startCaddy(t, "resilient_proxy %s {\nadaptive_limit {\ncritical not path /\n}\n}", a)
	c.spike()
	c.awaitLimit(a)
	for range each {
		c.dial(request("GET /events", "", ""))
		c.dial(request("GET /poll", "", ""))
		c.dial(request("POST /upload", "Content-Length: 100000", "", "a start"))
		c.dial(request("GET /ws", "Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13", "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==", "", ""))
	}
	eventually(t, "all are at A, under a limit", func() bool {
		state := c.state(a)
		return state.Streams == each && state.InFlight >= 3*each && state.Limit > 0 && state.Limit < each
	})
	c.get("/other").expect(t, 200)
}

func TestRepeatsAndHedgesAddNothingToAPoolThatIsQueueing(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	var delivered atomic.Int64
	for _, u := range []*upstream{a, b} {
		u.does(workers(1)).on("/bad", func(w http.ResponseWriter, r *http.Request) {
			delivered.Add(1)
			after(100*time.Millisecond, answers(503, ""))(w, r)
		})
	}
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_retries 3\nretry_on 503\nhedge 30ms\nadaptive_limit {\ncritical path /bad\n}\n}", a, b)
	c.spike()
	eventually(t, "both have limits, and there is a queue", func() bool {
		p := c.pools()[0]
		return p.Overloaded && p.upstream(a.address).Limit > 0 && p.upstream(b.address).Limit > 0 && p.Queue.Length > 100
	})
	for range 5 {
		c.get("/bad").expect(t, 503)
	}
	equal(t, "deliveries", delivered.Load(), 5)
}

// queued is a Caddy whose upstream takes two requests at once, and reports each path.
func queued(t *testing.T, options string) (c *instance, arrivals <-chan string, release chan<- struct{}) {
	paths, released := make(chan string, 1000), make(chan struct{})
	a := newUpstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
		paths <- r.URL.Path
		if r.URL.Path == "/stays" {
			hangs(w, r)
		}
		until(released)(w, r)
	})
	c = newCaddy(t)
	c.globals = "servers {\ntrusted_proxies static 127.0.0.1\n}"
	c.start("resilient_proxy %s {\n%s\n}", a, options)
	for _, path := range []string{"/stays", "/first"} {
		go c.get(path, "X-Forwarded-For: 2001:db8::1")
		receive(t, paths)
	}
	return c, paths, released
}

func TestQueueServesCriticalRequestsAndThenTheLightestClient(t *testing.T) {
	t.Parallel()
	c, arrivals, release := queued(t, "max_requests 2\nadaptive_limit 1m {\ncritical path /pay\ncritical header X-Staff *\n}")
	for n, r := range [][2]string{{"/same-network", "2001:db8::2"}, {"/light", "2001:db8:1::1"}, {"/pay", "2001:db8::1"}} {
		go c.get(r[0], "X-Forwarded-For: "+r[1])
		c.awaitHeld(n + 1)
	}
	for _, want := range []string{"/pay", "/light", "/same-network"} {
		release <- struct{}{}
		equal(t, "next at A", receive(t, arrivals), want)
	}
}

func TestStandingQueueServesTheNewestFirstExceptUnderStocksOption(t *testing.T) {
	t.Parallel()
	for option, newestFirst := range map[string]bool{"max_requests": true, "unhealthy_request_count": false} {
		t.Run(option, func(t *testing.T) {
			t.Parallel()
			c, arrivals, release := queued(t, option+" 2\nlb_try_duration 1m")
			n := 0
			eventually(t, "the queue has grown for a while", func() bool {
				n++
				go c.get(fmt.Sprint("/", n))
				c.awaitHeld(n)
				return c.pools()[0].Queue.WaitMillis > 3000
			})
			if !newestFirst {
				n = 1
			}
			release <- struct{}{}
			equal(t, "next at A", receive(t, arrivals), fmt.Sprint("/", n))
		})
	}
}

// It runs by itself, since the files must be answered within 25 ms.
func TestFilesThatSkipTheQueueNeitherHideItNorWait(t *testing.T) {
	a := newUpstream(t, "A").does(workers(2)).on("/file", answers(200, "file"))
	c := startCaddy(t, "resilient_proxy %s {\nadaptive_limit 1s\n}", a)
	var ticks atomic.Int64
	spike(t, func() {
		if ticks.Add(1)%4 == 0 {
			c.get("/file")
		}
	})
	c.spike()
	c.awaitLimit(a)
	eventually(t, "fifty files in a row are served", func() bool { return atOnce(50, func() reply { return c.get("/file") }) == 0 })
}

func TestQueuedRequestIsNotSentOnceItsClientLeavesOrItsWaitEnds(t *testing.T) {
	t.Parallel()
	c, arrivals, release := queued(t, "max_requests 2\nadaptive_limit 2s")
	conn, _ := c.dial(request("POST /left", "Content-Length: 3", "", "pay"))
	c.awaitHeld(1)
	check(conn.Close())
	c.awaitHeld(0)
	start, r := time.Now(), c.get("/refused")
	r.expectError(t, 503, "connection_limit_reached")
	between(t, "wait", time.Since(start), 2*time.Second, patience)
	between(t, "Retry-After", must(strconv.Atoi(r.header.Get("Retry-After"))), 1, 5)
	equal(t, "refused", c.pools()[0].Refused, 1)
	release <- struct{}{}
	go c.get("/next")
	equal(t, "next at A", receive(t, arrivals), "/next")
}

func TestFallbackForAFullPoolHasOnlyItsOwnRetryAfter(t *testing.T) {
	onBoth(t, func(t *testing.T, fallback string) {
		a, b, _ := newUpstreams(t)
		c := startCaddy(t, "resilient_proxy %s {\nmax_requests 1\n}\nhandle_errors {\nheader /own Retry-After 120\n%s %s\n}", a.does(hangs), fallback, b)
		go c.get("/")
		eventually(t, "A is full", func() bool { return a.count() == 1 })
		for path, want := range map[string]string{"/": "", "/own": "120"} {
			equal(t, "Retry-After of "+path, c.get(path).expect(t, 200, "B").header.Get("Retry-After"), want)
		}
	})
}
