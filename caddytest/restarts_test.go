package caddytest

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func (c *instance) post() reply { return c.do("POST", "/", "pay") }

// holds sends n POSTs, and waits until all are held. The function that it returns expects a 200 with text for each.
func (c *instance) holds(n int) (expect func(text string)) {
	c.t.Helper()
	var replies []<-chan reply
	for range n {
		replies = append(replies, later(c.post))
	}
	c.awaitHeld(n)
	return func(text string) {
		c.t.Helper()
		for _, r := range replies {
			receive(c.t, r).expect(c.t, 200, text)
		}
	}
}

// promptly fails the test if the request seems to have been held.
func promptly(t *testing.T, request func() reply) reply {
	t.Helper()
	start := time.Now()
	r := request()
	between(t, "wait", time.Since(start), 0, 3*time.Second)
	return r
}

// goAway stops the upstream once it has answered, and waits until the proxy has seen its connections close.
func (c *instance) goAway(u *upstream) {
	c.t.Helper()
	c.get("/").expect(c.t, 200)
	u.stop()
	eventually(c.t, "its connections are closed", func() bool { return u.open.Load() == 0 })
	c.pools()
}

func TestRestartFailsNoRequest(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A")
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		for range 2 {
			c.goAway(a)
			before, expect := a.count(), c.holds(20)
			a.start()
			expect("A")
			equal(t, "requests at A", a.count()-before, 20)
		}
	})
}

func TestRestartIsHiddenUnderOtherOptions(t *testing.T) {
	t.Parallel()
	for _, options := range []string{
		"health_uri /health\nhealth_interval 1h", "health_uri /health\n" + often, "health_check connect\nfail_open\n" + often, "ready_uri /ready",
		"fail_duration 1h", "fail_duration 1h\nunhealthy_status 5xx\nlb_retries 2", "outlier_ejection off", "lb_policy cookie", "retry_on 503", "slow_start 1m",
	} {
		t.Run(options, func(t *testing.T) {
			t.Parallel()
			a := newUpstream(t, "A")
			c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, options)
			c.goAway(a)
			expect := c.holds(5)
			a.start()
			expect("A")
			c.post().expect(t, 200)
		})
	}
}

func TestRestartThatCutsOffAProbeIsHidden(t *testing.T) {
	t.Parallel()
	for name, probed := range map[string]http.HandlerFunc{
		"before its response": hangs,
		"in its body": func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			hangs(w, r)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a := newUpstream(t, "A").on("/health", probed)
			c := startCaddy(t, "resilient_proxy %s {\nhealth_uri /health\nhealth_body A\nhealth_interval 1h\nhealth_timeout 1m\n}", a)
			eventually(t, "A is probed", func() bool { return a.probes.Load() == 1 })
			c.goAway(a)
			c.awaitState(a, "unhealthy")
			expect := c.holds(5)
			a.on("/health", nil).start()
			expect("A")
		})
	}
}

func TestCheckedRestartBehindAPortForwarderIsHidden(t *testing.T) {
	t.Parallel()
	a, published := newUpstream(t, "A"), inline.dead(t, "forwarder")
	defer must(mock.Forwarder(published.address, a.address)).Close()
	c := startCaddy(t, "resilient_proxy %s {\nhealth_uri /health\n%s}", published, often)
	c.goAway(a)
	c.awaitState(published, "unhealthy")
	expect := c.holds(5)
	a.start()
	expect("A")
}

func TestRestartOfAWholePoolIsHidden(t *testing.T) {
	t.Parallel()
	a, b, backup := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s {\nbackup %s\n}", a, b, backup)
	b.stop()
	c.goAway(a)
	promptly(t, c.post).expect(t, 200, "C") // it has somewhere else to go
	c.goAway(backup)
	expect := c.holds(5)
	b.start()
	expect("B")
}

func TestGETThatMetAWholePoolsRestartIsHeld(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\n}", a.on("/hang", hangs), b)
	c.get("/").expect(t, 200)
	b.stop()
	go c.get("/hang") // it takes the connection that has been used
	eventually(t, "it is at A", func() bool { return a.count() == 2 })
	lost := later(func() reply { return c.get("/hang") })
	eventually(t, "both are at A", func() bool { return a.count() == 3 })
	a.stop()
	c.awaitHeld(2)
	b.start()
	receive(t, lost).expect(t, 200, "B")
}

func TestRestartOnAUnixSocketIsHidden(t *testing.T) {
	t.Parallel()
	a := inline.dead(t, "A")
	a.address = "unix/" + socketPath(t)
	c := startCaddy(t, "resilient_proxy %s", a.start())
	c.goAway(a)
	expect := c.holds(5)
	a.start()
	expect("A")
}

func TestRestartOfPHPIsHidden(t *testing.T) {
	t.Parallel()
	root, address := startPHP(t, 2, map[string]string{"index.php": `<?php echo "php";`})
	c := startCaddy(t, "rewrite /index.php\nresilient_proxy %s {\ntransport fastcgi {\nroot %s\nsplit .php\n}\n}", address, root)
	c.post().expect(t, 200, "php")
	socket := strings.TrimPrefix(address, "unix/")
	check(os.Rename(socket, socket+".away"))
	expect := c.holds(5)
	check(os.Rename(socket+".away", socket))
	expect("php")
}

func TestContainerThatReturnsWithANewAddressIsFound(t *testing.T) {
	t.Parallel()
	for name, config := range map[string]string{
		"name":    "resilient_proxy app.test.:%s {\ntransport http {\nresolvers %s\n}\n}",
		"backend": "resilient_proxy {\nbackend app app.test.:%s\ntransport http {\nresolvers %s\n}\n}",
		"dynamic": "resilient_proxy {\ndynamic a app.test. %s {\nresolvers %s\n}\n}",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dns, a, b := newDNS(t), newUpstream(t, "A"), inline.dead(t, "B")
			b.address = "127.0.0.2:" + portOf(a.address)
			dns.Set("app.test.", "A 127.0.0.1")
			c := startCaddy(t, config, portOf(a.address), dns.Address)
			c.goAway(a)
			dns.Remove("app.test.")
			expect := c.holds(5)
			awaitQueries(t, dns, 6)
			b.start()
			dns.Set("app.test.", "A 127.0.0.2")
			expect("B")
		})
	}
}

func TestRequestsWaitForAnUpstreamThatIsDrainedOrNotReady(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := startCaddy(t, "resilient_proxy %s {\nready_uri /ready\n}", a)
	c.get("/").expect(t, 200)
	c.api("POST", "/drain?upstream="+a.address).expect(t, 200)
	expect := c.holds(3)
	c.api("POST", "/resume?upstream="+a.address).expect(t, 200)
	expect("A")

	c.awaitState(a.on("/ready", answers(503, "")), "not_ready")
	expect = c.holds(3)
	a.on("/ready", nil)
	expect("A")
}

func TestHeldRequestsGoOnOldestFirstAndAFewAtATime(t *testing.T) {
	t.Parallel()
	const held, burst = 100, 16
	a := newUpstream(t, "A")
	c := startCaddy(t, "resilient_proxy %s", a)
	c.goAway(a)
	type arrival struct {
		n  int
		at time.Time
	}
	arrivals := make(chan arrival, held)
	a.does(func(_ http.ResponseWriter, r *http.Request) {
		arrivals <- arrival{must(strconv.Atoi(r.URL.RawQuery)), time.Now()}
		<-r.Context().Done()
	})
	for n := range held {
		c.dial(request(fmt.Sprint("POST /?", n), "Content-Length: 0", "", ""))
		c.awaitHeld(n + 1)
	}
	returned := time.Now()
	a.start()
	var early, late int
	for i := range held { // though none is answered
		switch next := receive(t, arrivals); {
		case i < burst:
			early += next.n
		case i >= held-burst:
			late += next.n
			between(t, "wait of one of the last", next.at.Sub(returned), 200*time.Millisecond, patience)
		}
	}
	between(t, "mean age of the first", early/burst, 0, held/3)
	between(t, "mean age of the last", late/burst, 2*held/3, held)
}

func TestWaitEndsWithTheOutageAndBeginsAgainAfterASuccess(t *testing.T) {
	t.Parallel()
	const config = "log\nresilient_proxy %s {\nhold 4s\n%s\n}"
	a := newUpstream(t, "A")
	c := startCaddy(t, config, a, "")
	c.goAway(a)
	start := time.Now()
	c.post().expectError(t, 502, "connection_refused")
	between(t, "wait", time.Since(start), 4*time.Second, patience)
	c.awaitLog("stopped: hold")
	promptly(t, c.post).expectError(t, 502, "connection_refused")
	c.reload(config, a, "header_up X-New 1")
	promptly(t, c.post).expectError(t, 502, "connection_refused")

	a.does(answers(500, "")).start()
	c.post().expect(t, 500)
	a.stop()
	promptly(t, func() reply { return c.get("/") }).expect(t, 502)

	c.goAway(a.does(nil).start())
	expect := c.holds(3)
	a.start()
	expect("A")
}

func TestHeldRequestsSurviveAReload(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s {\nname app\n}", a)
	c.get("/").expect(t, 200)
	c.reload("resilient_proxy %s {\nname app\nheader_up X-New 1\n}", a)
	a.stop()
	eventually(t, "its connections are closed", func() bool { return a.open.Load() == 0 })
	expect := c.holds(3) // that it has answered is not forgotten
	c.reload("resilient_proxy %s {\nname app\n}", b)
	expect("B")
}

func TestSomeRequestsAreNotHeld(t *testing.T) {
	t.Parallel()
	t.Run("never answered", func(t *testing.T) {
		a := inline.dead(t, "A")
		c := startCaddy(t, "resilient_proxy %s", a)
		promptly(t, c.post).expectError(t, 502, "connection_refused")
		c.reload("resilient_proxy %s {\nhold 1m\n}", a)
		expect := c.holds(1)
		a.start()
		expect("A")
	})
	for _, option := range []string{"hold off", "lb_retries 0", "lb_try_duration 100ms"} {
		t.Run(option, func(t *testing.T) {
			a := newUpstream(t, "A")
			c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, option)
			c.goAway(a)
			promptly(t, c.post).expectError(t, 502, "connection_refused")
		})
	}
	for _, fallback := range []string{stock, ours} {
		t.Run("falls back to "+fallback, func(t *testing.T) {
			a, b, _ := newUpstreams(t)
			c := startCaddy(t, "resilient_proxy %s\nhandle_errors {\n%s %s\n}", a, fallback, b.does(digests))
			c.goAway(a)
			promptly(t, c.post).expect(t, 200, digest("pay"))
		})
	}
	t.Run("failing open", func(t *testing.T) {
		a := newUpstream(t, "A")
		c := startCaddy(t, "resilient_proxy %s {\nhealth_uri /health\nfail_open\n%s}", a, often)
		c.get("/").expect(t, 200)
		c.awaitState(a.on("/health", resets), "unhealthy")
		promptly(t, c.post).expect(t, 200, "A")
	})
	t.Run("alive, and failing its check", func(t *testing.T) {
		a := newUpstream(t, "A")
		c := startCaddy(t, "resilient_proxy %s {\nhealth_uri /health\n%s}", a, often)
		c.get("/").expect(t, 200)
		c.awaitState(a.on("/health", answers(500, "")), "unhealthy")
		promptly(t, c.post).expectError(t, 503, "destination_unavailable")
	})
}

func TestOnlySafeRequestsThatWereAtTheUpstreamAreRepeatedOnItsReturn(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		const gets = 150 // more than the budget
		a := tr.upstream(t, "A")
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		c.get("/").expect(t, 200)
		a.does(hangs)
		post, failed := later(c.post), make(chan int)
		go func() { failed <- atOnce(gets, func() reply { return c.get("/") }) }()
		eventually(t, "all are at A", func() bool { return a.count() == gets+2 })
		a.stop()
		receive(t, post).expect(t, 502)
		c.awaitHeld(gets)
		a.does(nil).start()
		equal(t, "GETs that failed", receive(t, failed), 0)
		equal(t, "requests at A", a.count(), 2*gets+2)
	})
}

// Counted as latency, the wait would look like a queue, to which no request is repeated.
func TestCheckOfANewConnectionIsNotTheUpstreamsLatency(t *testing.T) {
	t.Parallel()
	root, php := startPHP(t, 2, map[string]string{"index.php": `<?php if (@mkdir("once")) posix_kill(getmypid(), 9); echo "ok";`})
	for name, proxy := range map[string]string{
		"inline":   newUpstream(t, "A").does(times(1, resets)).address,
		"net/http": fmt.Sprintf("%s {\n%s\n}", newUpstream(t, "B").does(times(1, resets)), netHTTP),
		"FastCGI":  fmt.Sprintf("%s {\ntransport fastcgi {\nroot %s\nsplit .php\n}\n}", php, root),
	} {
		c := startCaddy(t, "resilient_proxy %s", proxy)
		start := time.Now()
		c.get("/index.php").expect(t, 200, "ok")
		took := time.Since(start)
		between(t, name+" latency", c.metric("caddy_resilient_proxy_latency_seconds_sum"), 1e-9, took.Seconds()-0.06)
	}
}

func TestRestartBehindAPortForwarderLosesOnlyTheFirstPOST(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		for _, option := range []string{"", "lb_try_duration 15s"} {
			a, published := tr.upstream(t, "A"), mock.FreeAddress()
			defer must(mock.Forwarder(published, a.address)).Close()
			c := startCaddy(t, "resilient_proxy %s {\n%s\n%s\n}", published, option, tr)
			c.goAway(a)
			first := later(c.post)
			eventually(t, "the first fails or is held", func() bool { return len(first)+c.pools()[0].Held == 1 })
			failed := make(chan int)
			go func() { failed <- atOnce(25, c.post) }()
			eventually(t, "the others are held", func() bool {
				p := c.pools()[0]
				return p.Held+p.Results.Failed == 26
			})
			a.start()
			lost := receive(t, failed)
			if receive(t, first).status != 200 {
				lost++
			}
			equal(t, "requests at A", a.count()-1, 26-lost)
			// On a busy machine, the forwarder can take longer to hang up than the 60 ms that the proxy gives it.
			prompt := regexp.MustCompile(`empty_response [1-5]?\d\.`)
			if !slices.ContainsFunc(c.failures(), func(f failure) bool { return !prompt.MatchString(f.Trail) }) {
				between(t, "POSTs lost", lost, 0, 1)
			}
		}
	})
}

func TestUpstreamThatHangsUpOnSomeRequestsIsNotTakenToBeAway(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a := newUpstream(t, "A").on("/bad", resets)
		c := startCaddy(t, "%s %s", proxy, a)
		for range 30 {
			promptly(t, c.post).expect(t, 200)
			promptly(t, func() reply { return c.do("POST", "/bad", "pay") }).expect(t, 502)
		}
		equal(t, "requests at A", a.count(), 60)
	})
}

func TestPassiveFailuresEndWithARestartOnlyIfThereIsNoOtherUpstream(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nfail_duration 1h\nunhealthy_status 500\n}", a, b)
	c.goAway(a)
	c.post().expect(t, 200, "B")
	a.start()
	eventually(t, "A is pinged", func() bool { return a.conns.Load() > 1 })
	equal(t, "requests at B", c.tally(20)["B"], 20)

	b.does(answers(500, ""))
	c.post().expect(t, 500)
	eventually(t, "A serves", func() bool { return c.post().body == "A" })
	a.does(answers(500, ""))
	c.post().expect(t, 500)
	promptly(t, c.post).expectError(t, 503, "destination_unavailable")
}

func TestCrashUnderARequestEndsItsPassiveFailureOnTheReturn(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := startCaddy(t, "resilient_proxy %s {\nfail_duration 1h\n}", a)
	c.get("/").expect(t, 200)
	a.does(hangs)
	lost := later(c.post)
	eventually(t, "it is at A", func() bool { return a.count() == 2 })
	a.stop()
	receive(t, lost).expect(t, 502)
	expect := c.holds(3)
	a.does(nil).start()
	expect("A")
}

func TestUpstreamThatHangsUpOnEverythingGetsFewRepeats(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		const requests = 60
		a := newUpstream(t, "A").does(resets)
		c := startCaddy(t, "%s %s", proxy, a)
		for n := range requests {
			c.get(fmt.Sprint("/", n)).expect(t, 502)
		}
		between(t, "requests at A", a.count(), requests, requests+8)
		if proxy == ours {
			a.does(inTurn(answers(200, "", "Connection: close"), resets, answers(200, "repeated")))
			c.get("/").expect(t, 200)
			c.get("/").expect(t, 200, "repeated")
		}
	})
}

func TestCrashedUpstreamReturnsUnderPassiveChecksWithoutEjection(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nfail_duration 1h\nunhealthy_status 500\noutlier_ejection off\nhold 1ms\n}", a, b)
	c.goAway(a)
	c.post().expect(t, 200, "B")
	a.start()
	b.does(answers(500, ""))
	eventually(t, "A serves", func() bool { return c.post().body == "A" })
}

func TestEveryUpstreamOfARestartedPoolLosesItsPassiveFailures(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nfail_duration 1h\n}", a, b)
	b.stop()
	c.goAway(a)
	expectFirst := c.holds(1)
	c.awaitState(a, "unhealthy")
	second := later(c.post)
	c.awaitHeld(2)
	b.start()
	expectFirst("B")
	receive(t, second).expect(t, 200, "B")
	c.awaitState(a.start(), "healthy")
}
