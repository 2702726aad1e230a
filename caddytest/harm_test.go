package caddytest

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// These tests have the traffic under which retries, ejection and steering could do harm that stock does not.

func manyUpstreams(t *testing.T, n int, handler func(*upstream) http.HandlerFunc) (all []*upstream, addresses string) {
	for i := range n {
		u := newUpstream(t, fmt.Sprint(i))
		all, addresses = append(all, u.does(handler(u))), addresses+" "+u.address
	}
	return all, addresses
}

func totalHits(all []*upstream) (n int) {
	for _, u := range all {
		n += u.count()
	}
	return n
}

func TestOneBadURLMarksOneUpstream(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		c := startCaddy(t, "respond ok")
		for _, fault := range []http.HandlerFunc{answers(503, ""), hangs, resets} {
			a, b := newUpstream(t, "ok").on("/bad", fault), newUpstream(t, "ok").on("/bad", fault)
			c.reload("%s %s %s {\nfail_duration 1h\nunhealthy_status 5xx\n%s\n}", proxy, a, b, inline.with("response_header_timeout 1s"))
			between(t, "status", c.get("/bad").status, 502, 504)
			equal(t, "served afterwards", c.tally(10)["ok"], 10)
		}
		// Nor does one request that comes while both are restarting.
		a, b := inline.dead(t, "ok"), inline.dead(t, "ok")
		c.reload("%s %s %s {\nfail_duration 1h\n}", proxy, a, b)
		c.get("/").expect(t, 502)
		a.start()
		b.start()
		equal(t, "served after a restart", c.tally(10)["ok"], 10)
	})
}

func TestRequestThatCrashesUpstreamsIsSoonNotRepeated(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		var crashes atomic.Int64
		_, addresses := manyUpstreams(t, 6, func(u *upstream) http.HandlerFunc {
			return func(_ http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/crash" {
					crashes.Add(1)
					u.stop()
				}
			}
		})
		c := startCaddy(t, "log\n%s %s", proxy, addresses)
		c.tally(60) // so that its connections are reused ones
		c.get("/crash").expect(t, 502)
		first := crashes.Load()
		equal(t, "crashes", first, map[string]int64{stock: 1, ours: 2}[proxy])
		c.get("/crash").expect(t, 502)
		between(t, "more crashes", int(crashes.Load()-first), 0, 1)
		if proxy == ours {
			c.awaitLog("stopped: crashes_upstreams")
		}
	})
}

func TestOneClientsFaultsEjectNothing(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		all, addresses := manyUpstreams(t, 4, func(*upstream) http.HandlerFunc { return nil })
		var polls atomic.Int64
		for _, u := range all {
			u.on("/bad", answers(500, "")).on("/poll", func(w http.ResponseWriter, r *http.Request) {
				polls.Add(1)
				defer polls.Add(-1)
				hangs(w, r)
			})
		}
		c := startCaddy(t, "%s %s", proxy, addresses)
		counts := make(map[string]int)
		for range 3 {
			var waiting []net.Conn
			for range 50 {
				for range 5 {
					c.get("/bad").expect(t, 500)
				}
				conn, _ := c.dial(request("GET /poll", "", ""))
				waiting = append(waiting, conn)
				counts[c.get("/").body]++
			}
			eventually(t, "the polls have arrived", func() bool { return polls.Load() == 50 })
			for _, conn := range waiting {
				check(conn.Close())
			}
			// Until then they are real load, and a request that is delayed by all those hang-ups is really slow.
			eventually(t, "the polls have ended", func() bool { return polls.Load() == 0 })
		}
		for name, n := range c.tally(150) {
			between(t, "requests at "+name, n+counts[name], 40, 120)
		}
		equal(t, "ejections", strings.Count(c.log.String(), `"state":"ejected"`), 0)
	})
}

func TestQuickWrongAnswerWinsNoTraffic(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		for _, status := range []int{404, 429} {
			a, b := newUpstream(t, "A").does(answers(status, "")), newUpstream(t, "B").does(after(40*time.Millisecond, answers(200, "B")))
			c := startCaddy(t, "%s %s %s", proxy, a, b)
			atOnce(8, func() reply { return reply{status: c.tally(50)["B"]} })
			between(t, fmt.Sprint("requests that got ", status), a.count(), 0, 250)
		}
	})
}

func TestIdleStreamsAreNotLoad(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a, b := newUpstream(t, "A"), inline.dead(t, "B")
		a.on("/events", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		})
		c := startCaddy(t, "%s %s %s {\nlb_retries 50\n}", proxy, a, b)
		for range 200 {
			_, in := c.dial(request("GET /events", "", ""))
			equal(t, "status", must(http.ReadResponse(in, nil)).StatusCode, 200)
		}
		b.start()
		eventually(t, "B is used", func() bool { return c.get("/").body == "B" })
		between(t, "requests at A", c.tally(400)["A"], 130, 270)
	})
}

func TestMixedRoutesLeaveEqualUpstreamsTheirShares(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		all, addresses := manyUpstreams(t, 3, func(*upstream) http.HandlerFunc { return nil })
		for _, u := range all {
			u.on("/report", after(100*time.Millisecond, answers(200, "")))
		}
		c := startCaddy(t, "%s %s", proxy, addresses)
		for range 20 {
			c.get("/report")
			c.tally(14)
		}
		for _, u := range all {
			between(t, "requests at "+u.name, u.count(), 60, 140)
		}
	})
}

func TestBudgetDeniesNoRepeatThatHelps(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		options := []string{"lb_try_duration 10s"}
		if proxy == ours {
			options = append(options, "")
		}
		for _, option := range options {
			released := make(chan struct{})
			a, b := newUpstream(t, "A").does(hangs), newUpstream(t, "B").does(until(released))
			c := startCaddy(t, "%s %s %s {\nlb_policy round_robin\n%s\n}", proxy, a, b, option)
			failed := later(func() reply { return reply{status: atOnce(600, func() reply { return c.get("/") })} })
			eventually(t, "all are waiting", func() bool { return a.count()+b.count() == 600 })
			a.stop()
			eventually(t, "B has them all", func() bool { return b.count() == 600 })
			close(released)
			equal(t, "failed", receive(t, failed).status, 0)
		}
	})
}

func TestBudgetIsOnlyForRepeatsThatDoNotHelp(t *testing.T) {
	t.Parallel()
	a, b := newUpstream(t, "A").does(answers(503, "")), newUpstream(t, "B")
	const config = "resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\nretry_on errors 503\nretry_budget 0 0.5\n%s\n}"
	c := startCaddy(t, config, a, b, inline.with("keepalive off"))
	equal(t, "served", c.tally(50)["B"], 50)

	a.does(resets)
	b.does(resets).hits.Store(0)
	for n := range 50 {
		c.get(fmt.Sprint("/?", n))
	}
	between(t, "repeats on a peer that is failing too", b.count(), 5, 15)
}

func TestTotalOutageTakesOneTimeout(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		var holes string
		for range 8 {
			holes += " " + blackHole(t).address
		}
		c := startCaddy(t, "%s %s {\n%s\n}\nhandle_errors {\nrespond {rp.retries}\n}", proxy, holes, inline.with("dial_timeout 1s"))
		c.get("/").expect(t, 502)
		// Both attempts end at their own timeouts, and only side by side can they do so within this.
		for range 3 {
			begin := time.Now()
			equal(t, "retries", c.get("/").expect(t, 502).body, map[string]string{stock: "0", ours: "1"}[proxy])
			between(t, "time", time.Since(begin), time.Second, 1950*time.Millisecond)
		}
	})
}

func TestKnownOutageCostsTwoTriesAndPingsFindTheReturn(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		var all []*upstream
		var addresses string
		for range 20 {
			u := overTLS.upstream(t, "untrusted")
			all, addresses = append(all, u), addresses+" https://"+u.address
		}
		c := startCaddy(t, "%s %s", proxy, addresses)
		begin := time.Now()
		equal(t, "failed", c.tally(50)["502"], 50)
		handshakes := 0
		for _, u := range all {
			handshakes += int(u.conns.Load())
		}
		between(t, "handshakes", handshakes, 50, 20+2*49+20*int(time.Since(begin)/time.Second))
		if proxy == stock {
			return
		}
		back := inline.dead(t, "back")
		c.reload("resilient_proxy 127.0.0.1:1-200 %s", back)
		c.get("/").expect(t, 502)
		c.awaitState(back.start(), "healthy") // with no request
		equal(t, "served", c.tally(20)["back"], 20)
	})
}

// withWorkers makes a handler wait for one of so many workers, which does not notice that its client has left.
func withWorkers(n int, handler http.HandlerFunc) http.HandlerFunc {
	workers := make(chan struct{}, n)
	return func(w http.ResponseWriter, r *http.Request) {
		workers <- struct{}{}
		defer func() { <-workers }()
		handler(w, r)
	}
}

func works(d time.Duration) http.HandlerFunc {
	return func(http.ResponseWriter, *http.Request) { time.Sleep(d) } // the work is the input
}

func TestDeadUpstreamsShareDoesNotOverloadItsPeer(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a := newUpstream(t, "A").does(withWorkers(2, works(50*time.Millisecond)))
		c := startCaddy(t, "%s %s %s", proxy, a, inline.dead(t, "B"))
		c.client.Timeout = 2 * time.Second
		c.tally(30)
		// 60 a second is one and a half times what A can serve.
		var served atomic.Int64
		var clients sync.WaitGroup
		for n, tick := 0, time.Tick(time.Second/60); n < 600; n++ {
			<-tick
			clients.Go(func() {
				if c.get("/").status == 200 && n >= 300 {
					served.Add(1)
				}
			})
		}
		clients.Wait()
		between(t, "served of the last 300", int(served.Load()), 110, 300)
	})
}

func TestBareHedgeLeavesSlowRoutesAlone(t *testing.T) {
	t.Parallel()
	var reports, stalls atomic.Int64
	_, addresses := manyUpstreams(t, 2, func(*upstream) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.URL.Path == "/report", r.URL.RawQuery == "report":
				reports.Add(1)
				after(300*time.Millisecond, answers(200, ""))(w, r)
			case r.URL.RawQuery == "stall" && stalls.Add(1) == 1:
				after(2*time.Second, answers(200, "stalled"))(w, r)
			}
		}
	})
	c := startCaddy(t, "resilient_proxy %s {\nhedge\n}", addresses)
	for range 8 {
		c.tally(15)
		c.get("/report").expect(t, 200)
	}
	equal(t, "runs of a slow route", reports.Swap(0), 8)
	eventually(t, "a stall is hedged", func() bool { // on a busy machine, the peer can look too slow for one
		c.tally(15)
		stalls.Store(0)
		return c.get("/?stall").expect(t, 200).body != "stalled"
	})

	for range 8 {
		c.tally(15)
		c.get("/?report").expect(t, 200)
	}
	between(t, "runs of a slow request on a quick route", int(reports.Load()), 8, 14) // of 16, were each hedged
}

func TestBareHedgeLeavesBusyPeersAlone(t *testing.T) {
	t.Parallel()
	all, addresses := manyUpstreams(t, 2, func(*upstream) http.HandlerFunc { return nil })
	c := startCaddy(t, "resilient_proxy %s {\nhedge\nlb_policy round_robin\n}", addresses)
	c.tally(30)
	for _, u := range all {
		u.does(after(time.Second, answers(200, ""))).hits.Store(0)
	}
	first := later(func() reply { return c.get("/") })
	eventually(t, "the first is hedged, since its peer looks idle", func() bool { return totalHits(all) == 2 })
	time.Sleep(200 * time.Millisecond) // the silence is the input
	equal(t, "failed", atOnce(20, func() reply { return c.get("/") }), 0)
	receive(t, first).expect(t, 200)
	equal(t, "requests", totalHits(all), 22)
}

func TestBusyPoolIsNotProbedFaster(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a, b := newUpstream(t, "A").does(hangs), newUpstream(t, "B").on("/health", answers(500, ""))
		c := startCaddy(t, "%s %s %s {\nlb_policy first\nunhealthy_request_count 1\nlb_try_duration 1s\nhealth_uri /health\nhealth_interval 1h\n}", proxy, a, b)
		eventually(t, "B has failed its check", func() bool {
			return strings.Contains(c.log.String(), "status 500") || strings.Contains(c.log.String(), "status code out of tolerances")
		})
		c.dial(plainGET)
		eventually(t, "A is busy", func() bool { return a.count() == 1 })
		c.get("/").expect(t, 503)
		equal(t, "probes", a.probes.Load()+b.probes.Load(), 2)
	})
}

func TestDrainDuringAResendAllowsNoOtherRetry(t *testing.T) {
	t.Parallel()
	drained := make(chan struct{})
	a, b := newUpstream(t, "A"), newUpstream(t, "B")
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nretry_on 503\n}", a, b)
	c.get("/").expect(t, 200, "A")
	a.does(func(w http.ResponseWriter, _ *http.Request) {
		<-drained
		mock.Reset(w)
	})
	lost := later(func() reply { return c.get("/") })
	eventually(t, "A has the request", func() bool { return a.count() == 2 })
	c.api("POST", "/drain?upstream="+a.address).expect(t, 200)
	close(drained)
	receive(t, lost).expectError(t, 502, "connection_terminated")
	equal(t, "requests at B", b.count(), 0)
}

func TestRouteThatFailsEverywhereIsSoonNotRepeated(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		all, addresses := manyUpstreams(t, 3, func(*upstream) http.HandlerFunc { return answers(503, "") })
		equal(t, "503s", startCaddy(t, "%s %s", proxy, addresses).tally(100)["503"], 100)
		between(t, "requests", totalHits(all), 100, 110)
	})
}
