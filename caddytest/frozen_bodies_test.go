package caddytest

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/fcgi"
	"strings"
	"sync"
	"testing"
	"time"
)

// headerThen sends a header with a length of 8, and then lets rest go on.
func headerThen(rest http.HandlerFunc, headers ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		answers(200, "", append(headers, "Content-Length: 8")...)(w, r)
		_ = http.NewResponseController(w).Flush()
		rest(w, r)
	}
}

// freezesBeforeBody has a request get only a header from a, which then fails its check.
func (c *instance) freezesBeforeBody(a *upstream, method string, rest http.HandlerFunc) <-chan reply {
	send := func() reply { return c.do(method, "/", "") }
	equal(c.t, "failed", atOnce(5, send), 0)
	before := a.count()
	a.does(headerThen(rest, "X-From: A", "Set-Cookie: a=1"))
	stuck := later(send)
	eventually(c.t, "it is at A", func() bool { return a.count() > before })
	a.on("/health", answers(500, ""))
	return stuck
}

func (c *instance) awaitHeaders(n float64) {
	eventually(c.t, "the headers have come", func() bool { return c.metric(`caddy_resilient_proxy_attempts_total{.*outcome="2xx"`) == n })
}

func TestRequestIsRescuedBetweenItsHeaderAndItsBody(t *testing.T) {
	forAll(t, transports, func(t *testing.T, tr transport) {
		for _, option := range []string{"", "response_buffers 1MB"} {
			a, b := tr.upstream(t, "A"), tr.upstream(t, "B").does(sized("whole", "X-From: B"))
			c := startCaddy(t, "log\nresilient_proxy %s {\nbackup %s\n%s\n%s\n}", a, b, option, tr)
			c.tally(10)
			a.does(inTurn(headerThen(hangs, "X-From: A", "Set-Cookie: a=1"), hangs))
			stuck := later(func() reply { return c.get("/") })
			c.awaitHeaders(11)
			equal(t, "others that failed", atOnce(3, c.inARow(1)), 0)
			r := receive(t, stuck)
			equal(t, "response", fmt.Sprint(r.status, r.body, r.header["X-From"], r.header["Set-Cookie"]), "200whole[B] []")
			c.awaitResults(10, 4, 0, 0)
			c.awaitLog(a.address + " cut_response")
			equal(t, "attempts at A", c.metric(`caddy_resilient_proxy_attempts_total{.*upstream="`+a.address), 14)
			equal(t, "requests at B", b.count(), 4)
			eventually(t, "nothing is left open", func() bool { return c.state(a).InFlight+c.state(b).InFlight == 0 })
		}
	})
}

// Caddy's FastCGI client ignores its context, so only a close ends a wait for the body.
func TestFastCGIRequestIsRescuedBetweenItsHeaderAndItsBody(t *testing.T) {
	t.Parallel()
	a, b := inline.dead(t, "A"), inline.dead(t, "B")
	for _, u := range []*upstream{a, b} {
		listener := must(net.Listen("tcp", u.address))
		t.Cleanup(func() { check(listener.Close()) })
		handler := func(w http.ResponseWriter, r *http.Request) {
			r.Body = http.NoBody // fcgi's requests share an empty one, and race on it
			u.ServeHTTP(w, r)
		}
		go func() { _ = fcgi.Serve(listener, http.HandlerFunc(handler)) }()
	}
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\ntransport fastcgi\n}", a, b)
	for range 10 {
		for _, path := range []string{"/", "/lost", "/won"} {
			c.get(path).expect(t, 200, "A")
		}
	}
	frozen := func(http.ResponseWriter, *http.Request) { <-t.Context().Done() }
	a.on("/lost", headerThen(frozen)).on("/", frozen)
	thawed := make(chan struct{})
	a.on("/won", headerThen(until(thawed)))
	b.on("/won", headerThen(frozen))
	lost, won := later(func() reply { return c.get("/lost") }), later(func() reply { return c.get("/won") })
	c.awaitHeaders(32)
	equal(t, "others that failed", atOnce(3, c.inARow(1)), 0)
	receive(t, lost).expect(t, 200, "B")
	eventually(t, "all are at B", func() bool { return b.count() == 5 })
	close(thawed)
	receive(t, won).expect(t, 200, "released")
}

func TestResponseThatHasItsHeaderStandsUnlessARescueHasABody(t *testing.T) {
	t.Parallel()
	for name, rescue := range map[string]http.HandlerFunc{
		"hangs":        hangs,
		"500":          answers(500, "no"),
		"has a header": headerThen(hangs),
		"is cut":       cutsAfter(0, sized("lost")),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b, _ := newUpstreams(t)
			c := startCaddy(t, "log\nlog_append by {rp.upstream.hostport}\nlog_append from {rp.header.X-From}\nresilient_proxy %s {\nbackup %s\nhealth_uri /health\n%s}", a, b.does(rescue), often)
			thawed := make(chan struct{})
			stuck := c.freezesBeforeBody(a, "GET", func(w http.ResponseWriter, r *http.Request) {
				<-thawed
				after(300*time.Millisecond, writes("released"))(w, r) // by when the proxy has B's answer
			})
			eventually(t, "it is at B", func() bool { return b.count() == 1 })
			close(thawed)
			receive(t, stuck).expect(t, 200, "released")
			c.awaitLog(`"from":"A","by":"` + a.address)
			c.awaitLog("; " + b.address)
			equal(t, "attempts at A", c.metric(`caddy_resilient_proxy_attempts_total{.*upstream="`+a.address), 6)
			eventually(t, "nothing is left open", func() bool { return c.state(a).InFlight+c.state(b).InFlight == 0 })
		})
	}
}

func TestBodiesThatBeginTogetherAreNeverMixed(t *testing.T) {
	forAll(t, []transport{inline, netHTTP, overH2C}, func(t *testing.T, tr transport) {
		const clients = 24
		a, b, released := tr.upstream(t, "A"), tr.upstream(t, "B"), make(chan struct{})
		c := startCaddy(t, "resilient_proxy %s {\nbackup %s\nhealth_uri /health\n%s%s\n}", a, b, often, tr)
		c.tally(5)
		held := func(name string) http.HandlerFunc {
			return headerThen(func(w http.ResponseWriter, r *http.Request) {
				<-released
				after(rand.N(5*time.Millisecond), writes(strings.Repeat(name, 8)))(w, r)
			}, "X-From: "+name)
		}
		a.does(held("A"))
		b.does(inTurn(sized("BBBBBBBB", "X-From: B"), held("B"))) // a prompt answer lets the rest follow
		var replies []<-chan reply
		for range clients {
			replies = append(replies, later(c.inARow(1)))
		}
		c.awaitHeaders(5 + clients)
		a.on("/health", answers(500, ""))
		eventually(t, "all are at B", func() bool { return b.count() == clients })
		close(released)
		for _, pending := range replies {
			r := receive(t, pending)
			r.expect(t, 200, strings.Repeat(strings.Join(r.header["X-From"], ""), 8))
		}
		eventually(t, "nothing is left open", func() bool { return c.state(a).InFlight+c.state(b).InFlight == 0 })
	})
}

func TestRescueAfterAHeaderSeesWhatForwardAuthSet(t *testing.T) {
	t.Parallel()
	a, b, auth := newUpstreams(t)
	b.does(func(w http.ResponseWriter, r *http.Request) { writes(r.Header.Get("X-User"))(w, r) })
	c := startCaddy(t, "forward_auth %s {\nuri /\n}\nresilient_proxy %s {\nbackup %s\nheader_up X-User {rp.header.X-From}\nhealth_uri /health\n%s}",
		auth.does(answers(200, "", "X-From: alice")), a, b, often)
	receive(t, c.freezesBeforeBody(a, "GET", hangs)).expect(t, 200, "alice")
}

func TestRescueAfterAHeaderTakesNothingFromTheBudget(t *testing.T) {
	t.Parallel()
	a, b, third := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s %s {\nlb_policy first\nretry_on 503 errors\nretry_budget 0%% 0.1\nhealth_uri /health\n%s}", a, b, third, often)
	receive(t, c.freezesBeforeBody(a, "GET", hangs)).expect(t, 200, "B")
	b.does(answers(503, ""))
	c.get("/").expect(t, 200, "C") // with the only repeat in 10 s
}

func TestSlowBodyIsSentForOnce(t *testing.T) {
	slow := after(2*time.Second, writes("released"))
	onBoth(t, func(t *testing.T, proxy string) {
		a, b, _ := newUpstreams(t)
		c := startCaddy(t, "%s %s %s {\nlb_policy first\nhealth_uri /health\nhealth_interval 50ms\n}", proxy, a, b)
		c.tally(10)
		a.does(headerThen(slow))
		equal(t, "failed while it is the only traffic", atOnce(8, c.inARow(1)), 0)
		failed := make(chan int)
		go func() { failed <- atOnce(8, c.inARow(1)) }()
		eventually(t, "more are at A", func() bool { return a.count() == 26 })
		a.on("/health", answers(500, ""))
		equal(t, "failed while its check does", receive(t, failed), 0)
		equal(t, "requests at B", b.count(), 0)
	})
}

func TestBufferedBodyThatIsSlowToEndLeavesItsRouteQuick(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s {\nbackup %s\nresponse_buffers 1MB\n}", a, b)
	c.tally(10)
	a.does(headerThen(func(w http.ResponseWriter, r *http.Request) {
		writes("re")(w, r)
		_ = http.NewResponseController(w).Flush()
		after(1200*time.Millisecond, writes("leased"))(w, r)
	}))
	c.get("/").expect(t, 200, "released")
	a.does(hangs)
	equal(t, "failed", atOnce(3, c.inARow(1)), 0)
}

func TestRequestWithAHeaderThatMayNotBeRescued(t *testing.T) {
	t.Parallel()
	var tests sync.WaitGroup
	for name, test := range map[string]struct{ method, option, sent string }{
		"its body has begun":        {"GET", "", "re"},
		"its client has the header": {"GET", "flush_interval -1", ""},
		"a POST":                    {"POST", "", ""},
		"no repeat after a timeout": {"GET", "retry_on cut_response", ""},
		"lb_retries 0":              {"GET", "lb_retries 0", ""},
	} {
		tests.Go(func() {
			t.Run(name, func(t *testing.T) {
				a, b, _ := newUpstreams(t)
				c := startCaddy(t, "resilient_proxy %s {\nbackup %s\nhealth_uri /health\n%s\n%s}", a, b, test.option, often)
				receive(t, c.freezesBeforeBody(a, test.method, func(w http.ResponseWriter, r *http.Request) {
					writes(test.sent)(w, r)
					_ = http.NewResponseController(w).Flush()
					after(2*time.Second, writes("released"[len(test.sent):]))(w, r)
				})).expect(t, 200, "released")
				equal(t, "requests at B", b.count(), 0)
			})
		})
	}
	tests.Wait()
}

func writes(text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, text) }
}
