package caddytest

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestMaxConnsPerHostQueuesRequestsOnItsConnections(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		for _, tr := range []transport{inline, overTLS} {
			released := make(chan struct{})
			a := tr.upstream(t, "A").does(until(released))
			c := startCaddy(t, "%s %s {\n%s\n}", proxy, a, tr.with("max_conns_per_host 3"))
			failed := make(chan int)
			go func() { failed <- atOnce(40, c.post) }()
			eventually(t, "three are sent", func() bool { return a.count() == 3 })
			released <- struct{}{}
			eventually(t, "the next follows", func() bool { return a.count() == 4 })
			close(released)
			equal(t, "failed", receive(t, failed), 0)
			between(t, "connections over "+tr.name, int(a.conns.Load()), 3, 3)
		}
	})
}

// With only one, a permit that was not given back would hang every later request.
func TestEveryEndOfARequestFreesItsConnectionsPlace(t *testing.T) {
	forEach(t, []transport{inline, overTLS, overH2}, func(t *testing.T, tr transport) {
		a, b := tr.upstream(t, "A").echoing(), tr.upstream(t, "B")
		a.on("/empty", answers(204, "")).on("/resets", resets).on("/cuts", cutsShort).on("/503", answers(503, "busy")).on("/hangs", hangs).
			on("/early", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusRequestEntityTooLarge) })
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\n%s\n}", a, b, tr.with("max_conns_per_host 1"))
		works := func() { eventually(t, "A serves", func() bool { return c.get("/").body == "A" }) }
		for _, path := range []string{"/empty", "/resets", "/cuts", "/503", "/early"} {
			c.get(path)
			c.do("POST", path, strings.Repeat("x", 100_000))
			works()
		}
		before := a.count()
		sent, _ := c.dial(request("GET /hangs", "", ""))
		eventually(t, "A has it", func() bool { return a.count() > before })
		waiting, _ := c.dial(request("GET /hangs", "", ""))
		eventually(t, "another waits", func() bool { return c.state(a).InFlight == 2 })
		check(waiting.Close())
		check(sent.Close())
		works()
		if !tr.http2 {
			s := c.socket()
			works()
			s.expectEcho(t, "hello")
		}
		a.stop()
		c.get("/").expect(t, 200, "B")
		a.start()
		works()
	})
}

func TestConnectionThatIsPassedOverMakesRoomUnderMaxConnsPerHost(t *testing.T) {
	forEach(t, []transport{inline, overTLS}, func(t *testing.T, tr transport) {
		var cut atomic.Bool
		a := tr.upstream(t, "A").does(together(2)).on("/once", func(w http.ResponseWriter, r *http.Request) {
			if !cut.Swap(true) {
				resets(w, r)
			}
		})
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr.with("max_conns_per_host 2"))
		equal(t, "failed", atOnce(2, c.post), 0)
		idleSince := time.Now()
		eventually(t, "they are too old for a POST", func() bool { return time.Since(idleSince) > 1100*time.Millisecond })
		c.post().expect(t, 200)
		c.get("/once").expect(t, 200)
		eventually(t, "no more are open than the limit", func() bool { return a.open.Load() <= 2 })
	})
}

func TestKeepaliveIdleConnsClosesTheLongestIdleOfAnyUpstream(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a, b := newUpstream(t, "A").does(together(6)), newUpstream(t, "B").does(together(3))
		c := startCaddy(t, "%s {header.To} {\n%s\n}", proxy, inline.with("keepalive_idle_conns 4"))
		to := func(u *upstream) func() reply { return func() reply { return c.get("/", "To: "+u.address) } }
		equal(t, "failed at A", atOnce(6, to(a)), 0)
		eventually(t, "A keeps four", func() bool { return a.open.Load() == 4 })
		equal(t, "failed at B", atOnce(3, to(b)), 0)
		eventually(t, "B's take the place of three", func() bool { return a.open.Load() == 1 && b.open.Load() == 3 })
		for range 20 {
			to(a)().expect(t, 200)
			to(b)().expect(t, 200)
		}
		equal(t, "connections", a.conns.Load()+b.conns.Load(), 9)
	})
}
