package caddytest

import (
	"bufio"
	"context"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func (tr transport) withSlots(t *testing.T, slots int) *upstream {
	u := tr.dead(t, "A")
	u.slots = slots
	return u.start()
}

func TestIdleConnectionsLeaveSlotsForABurst(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		for _, tr := range []transport{inline, netHTTP, overTLS} {
			a := tr.withSlots(t, 150).does(together(150))
			c := startCaddy(t, "%s %s {\n%s\n}", proxy, a, tr)
			equal(t, "failed over "+tr.name, atOnce(200, func() reply { return c.get("/") }), 0)
			eventually(t, "no more are kept than stock keeps", func() bool { return a.open.Load() <= 32 })
		}
	})
}

// Waves of requests keep every connection young, so only its wait can tell that one has no slot.
func TestIdleConnectionsLeaveSlotsUnderSteadyLoad(t *testing.T) {
	t.Parallel()
	a := inline.withSlots(t, 60).does(together(60))
	c := startCaddy(t, "resilient_proxy %s", a)
	var answered atomic.Int64
	var clients sync.WaitGroup
	for range 70 {
		clients.Go(func() {
			c.get("/").expect(t, 200)
			answered.Add(1)
		})
	}
	eventually(t, "those with a slot are answered", func() bool { return answered.Load() >= 60 })
	a.does(after(50*time.Millisecond, answers(200, "")))
	eventually(t, "the others are too", func() bool { return atOnce(60, func() reply { return c.get("/") }) == 0 && answered.Load() == 70 })
	clients.Wait()
}

// Stock would leave the rest waiting until its idle connections expired. Puma's threads do that for 200 ms each.
func TestNewConnectionsDoNotWaitBehindAFewIdleOnes(t *testing.T) {
	t.Parallel()
	a := inline.withSlots(t, 4)
	c := startCaddy(t, "resilient_proxy %s", a)
	c.tally(3)
	a.does(together(4))
	equal(t, "failed", atOnce(30, c.post), 0)
}

func TestSlowRequestsKeepTheirConnections(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		const clients = 12
		a := newUpstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
			after(150*time.Millisecond+rand.N(200*time.Millisecond), answers(200, ""))(w, r)
		})
		c := startCaddy(t, "%s %s", proxy, a)
		equal(t, "failed", atOnce(clients, func() (r reply) {
			for range 10 {
				time.Sleep(rand.N(200 * time.Millisecond)) // the load under test
				r = c.get("/")
			}
			return r
		}), 0)
		between(t, "connections", int(a.conns.Load()), 1, clients+1)
	})
}

func TestSteadyLoadKeepsItsConnections(t *testing.T) {
	const waves, size = 10, 100
	a := newUpstream(t, "A")
	c := startCaddy(t, "resilient_proxy %s", a)
	for range waves {
		a.does(together(size))
		equal(t, "failed", atOnce(size, func() reply { return c.get("/") }), 0)
	}
	between(t, "connections", int(a.conns.Load()), size, size+(waves-1)*(size-32)/2) // stock opens twice as many more
}

// An upstream that is slow over each new connection has no lack of slots, and to close some for it would make more.
func TestSlowAcceptsDoNotCallForMoreConnections(t *testing.T) {
	const clients, requests = 48, 60
	forAll(t, []transport{inline, overTLS}, func(t *testing.T, tr transport) {
		connections := func(proxy string, pause time.Duration) int {
			a := tr.dead(t, "A").does(after(10*time.Millisecond, answers(200, "")))
			a.configure = func(s *http.Server) {
				s.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
					time.Sleep(20 * time.Millisecond) // the load under test
					return ctx
				}
			}
			c := startCaddy(t, "%s %s {\n%s\n}", proxy, a.start(), tr)
			equal(t, "failed", atOnce(clients, c.withPauses(requests, pause)), 0)
			return int(a.conns.Load())
		}
		for _, pause := range []time.Duration{0, 100 * time.Millisecond} {
			most := 2 * max(clients, connections(stock, pause))
			between(t, "connections with pauses of up to "+pause.String(), connections(ours, pause), 1, most)
		}
	})
}

func TestIdleConnectionsDoNotLockProbesOut(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		tests := [][2]string{{"health_uri /health", ""}, {"health_uri /health", "max_conns_per_host 8"}}
		if proxy == ours {
			tests = append(tests, [2]string{"health_check tls", ""})
		}
		for _, test := range tests {
			a := overTLS.withSlots(t, 8).does(together(8))
			c := startCaddy(t, "%s %s {\n%s\nhealth_timeout 3s\n%s%s\n}", proxy, a, test[0], often, overTLS.with(test[1]))
			equal(t, "failed", atOnce(8, func() reply { return c.get("/") }), 0)
			seen := a.conns.Load() + a.probes.Load()
			eventually(t, "probes get through", func() bool { return a.conns.Load()+a.probes.Load() >= seen+4 })
			equal(t, "a probe failed", strings.Contains(c.log.String(), "unhealthy") || strings.Contains(c.log.String(), "HTTP request failed"), false)
		}
	})
}

// behindNAT is an upstream that resets each connection opened before the latest call of forget.
func behindNAT(t *testing.T, burst int64) (u *upstream, forget func()) {
	type openedKey struct{}
	var era atomic.Int64
	u = inline.dead(t, "A")
	u.configure = func(s *http.Server) {
		s.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
			return context.WithValue(ctx, openedKey{}, era.Load())
		}
	}
	gather := together(burst)
	return u.start().does(func(w http.ResponseWriter, r *http.Request) {
		if r.Context().Value(openedKey{}) != era.Load() {
			mock.Reset(w)
			return
		}
		gather(w, r)
	}), func() { era.Add(1) }
}

func TestOneLostConnectionClearsTheOthers(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		for _, tr := range plainHTTP1 {
			a, forget := behindNAT(t, 300)
			c := startCaddy(t, "%s %s {\n%s\n}", proxy, a, tr)
			get := func() reply { return c.get("/") }
			equal(t, "failed at first", atOnce(300, get), 0)
			forget()
			equal(t, "GETs that failed", atOnce(300, get), 0)
			forget()
			failed := 0
			for range 100 {
				failed += atOnce(1, func() reply { return c.do("POST", "/", "pay") })
			}
			between(t, "POSTs that failed over "+tr.name, failed, 0, map[string]int{stock: 32, ours: 1}[proxy])
		}
	})
}

func TestSafeRequestIsAlwaysResentOnANewConnection(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		// It closes each connection as the second request comes.
		a := rawUpstream(t, func(conn net.Conn, in *bufio.Reader) {
			if _, err := http.ReadRequest(in); err == nil {
				says(strings.Replace(plainOK, "<body>", "", 1))(conn)
				_, _ = http.ReadRequest(in)
			}
		})
		options := []string{"", "lb_retries 1\nlb_retry_match method PUT", "fail_duration 1h"}
		if proxy == ours {
			options = append(options, "retry_budget 0 0\nretry_on 503")
		}
		c := startCaddy(t, "respond ok")
		for _, tr := range plainHTTP1 {
			for _, option := range options {
				c.reload("%s %s {\n%s\n%s\n}", proxy, a, option, tr)
				equal(t, "served with "+option, c.tally(200)["ok"], 200)
			}
		}
		if proxy == ours {
			c.reload("resilient_proxy %s {\nlb_retries 0\n}", a)
			equal(t, "served with lb_retries 0", c.tally(10)["ok"], 5)
		}
	})
}

func TestResendLeavesTheRetryForAPeer(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a, b, _ := newUpstreams(t)
		c := startCaddy(t, "%s %s %s {\nlb_policy first\nlb_retries 1\nfail_duration 1h\n}", proxy, a, b)
		c.get("/").expect(t, 200, "A")
		a.does(resets)
		c.get("/").expect(t, 200, "B")
	})
}

func TestIdleConnectionsAreGivenUpForDescriptors(t *testing.T) {
	t.Parallel()
	const burst = 90
	a, b := newUpstream(t, "A").does(together(burst)), newUpstream(t, "B").does(together(burst))
	c := newCaddy(t)
	c.descriptors = 2*burst + 40
	c.start("resilient_proxy /a %s {\n%s\n}\nresilient_proxy %s", a, inline.with("keepalive_idle_conns_per_host 1000"), b)
	equal(t, "failed at A", atOnce(burst, func() reply { return c.get("/a") }), 0)
	equal(t, "failed at B", atOnce(burst, func() reply { return c.get("/") }), 0)
}

func TestLackOfDescriptorsIsNoUpstreamsFault(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := newCaddy(t)
	c.descriptors = 64
	c.start("resilient_proxy %s {\nfail_duration 1h\nhealth_check connect\nhealth_interval 10ms\n%s\n}", a, inline.with("keepalive off"))
	c.get("/").expect(t, 200)
	var hogs []net.Conn
	eventually(t, "a request finds no descriptor", func() bool {
		conn, _ := c.dial("")
		hogs = append(hogs, conn)
		return c.get("/").header.Get("Proxy-Status") == "Caddy; error=proxy_internal_error"
	})
	for begin := time.Now(); time.Since(begin) < 200*time.Millisecond; { // many rounds of probes
		if r := c.get("/"); r.status != 200 {
			r.expectError(t, 502, "proxy_internal_error")
		}
	}
	for _, conn := range hogs {
		check(conn.Close())
	}
	eventually(t, "A serves", func() bool { return c.get("/").status == 200 })
	equal(t, "changes of state", strings.Count(c.log.String(), "state changed"), 0)
}

// markStart is the PHP that lets abandonScript see a script run.
const markStart = `file_put_contents(__DIR__."/started", "");`

// abandonScript asks for index.php, and hangs up once that runs.
func (c *instance) abandonScript(root string) {
	conn, _ := c.dial(request("GET /index.php", "", ""))
	eventually(c.t, "the script runs", func() bool { return os.Remove(filepath.Join(root, "started")) == nil })
	check(conn.Close())
}

func TestAbandonedFastCGIRequestKeepsItsPlace(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		const flush = `echo "a"; ob_flush(); flush();`
		const wait = `for ($i = 0; $i < 3000 && !file_exists(__DIR__."/go"); $i++) usleep(10000);`
		for _, script := range []string{markStart + wait, flush + markStart + wait, markStart + "usleep(100000);" + flush + wait} {
			root, fpm := startPHP(t, 8, map[string]string{"index.php": "<?php " + script, "quick.php": ""})
			c := startCaddy(t, "%s %s {\nunhealthy_request_count 3\ntransport fastcgi {\nroot %s\nsplit .php\n}\n}", proxy, fpm, root)
			for range 3 {
				c.abandonScript(root)
			}
			for begin := time.Now(); time.Since(begin) < 300*time.Millisecond; { // long enough to notice that they have left
				c.get("/quick.php").expect(t, 503)
			}
			check(os.WriteFile(filepath.Join(root, "go"), nil, 0o600))
			eventually(t, "the places are free", func() bool { return c.get("/quick.php").status == 200 })
		}
	})
}

func TestAbandonedFastCGIScriptThatStallsEndsAtReadTimeout(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		const stall = "<?php " + markStart + `usleep(300000); echo "a"; ob_flush(); flush(); sleep(600);`
		root, fpm := startPHP(t, 2, map[string]string{"index.php": stall, "quick.php": ""})
		c := startCaddy(t, "%s %s {\nunhealthy_request_count 1\ntransport fastcgi {\nroot %s\nsplit .php\nread_timeout 2s\n}\n}", proxy, fpm, root)
		c.abandonScript(root)
		eventually(t, "its place is free", func() bool { return c.get("/quick.php").status == 200 })
	})
}

// Stock reads on until the script ends.
func TestAbandonedFastCGIStreamIsEnded(t *testing.T) {
	t.Parallel()
	const stream = "<?php " + markStart + `for ($i = 0; $i < 300; $i++) { usleep(200000); echo "a"; ob_flush(); flush(); }`
	root, fpm := startPHP(t, 1, map[string]string{"index.php": stream, "quick.php": ""})
	c := startCaddy(t, "resilient_proxy %s {\ntransport fastcgi {\nroot %s\nsplit .php\n}\n}", fpm, root)
	c.abandonScript(root)
	c.get("/quick.php").expect(t, 200) // by the only worker
}
