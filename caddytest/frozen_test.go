package caddytest

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/http2"
)

func TestFrozenPrimaryIsLeftForItsBackup(t *testing.T) {
	forAll(t, transports, func(t *testing.T, tr transport) {
		a, b := tr.upstream(t, "A"), tr.upstream(t, "B")
		c := startCaddy(t, "log\nresilient_proxy %s {\nbackup %s\n%s\n}", a, b, tr)
		equal(t, "requests at A", c.tally(10)["A"], 10)
		thawed := make(chan struct{})
		a.does(until(thawed))
		post := later(c.post)
		eventually(t, "it is at A", func() bool { return a.count() == 11 })
		equal(t, "GETs that failed", atOnce(5, func() reply { return c.get("/") }), 0)
		equal(t, "requests at B", b.count(), 5)
		equal(t, "state", c.state(a).State+", "+c.state(a).Reason, "ejected, not answering")
		equal(t, "rescues", c.metric(`caddy_resilient_proxy_retries_total{cause="not_answering"`), 5)
		c.post().expect(t, 200, "B")
		c.get("/").expect(t, 200, "B")

		close(thawed)
		receive(t, post).expect(t, 200, "released")
		c.post().expect(t, 200, "released")
	})
}

func TestFrozenUpstreamIsEjectedUnderAnyPolicyAndReturns(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"adaptive", "first", "round_robin", "random", "header X-User"} {
		t.Run(policy, func(t *testing.T) {
			t.Parallel()
			a, b, _ := newUpstreams(t)
			c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy %s\n}", a, b, policy)
			var replies []<-chan reply
			askUntil := func(what string, condition func() bool) {
				eventually(t, what, func() bool {
					user := fmt.Sprint("X-User: ", len(replies))
					replies = append(replies, later(func() reply { return c.get("/", user) }))
					return condition()
				})
			}
			// One at a time, since a backlog would show the route to be slow.
			eventually(t, "A has a history", func() bool {
				c.tally(5, fmt.Sprint("X-User: ", b.count()+a.count()))
				return a.count() > 20
			})
			a.does(hangs)
			askUntil("A is ejected", func() bool { return c.state(a).State == "ejected" })
			for _, r := range replies {
				receive(t, r).expect(t, 200)
			}
			a.does(nil)
			askUntil("A is back", func() bool { return c.state(a).State == "healthy" })
		})
	}
}

func TestFrozenUpstreamIsEjectedUnderLeastConnOnceItHasSeveralRequests(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy least_conn\n}", a, b)
	c.tally(10)
	a.does(hangs)
	b.does(after(200*time.Millisecond, answers(200, "")))
	equal(t, "failed", atOnce(20, func() reply { return c.get("/") }), 0)
	equal(t, "state", c.state(a).State, "ejected")
}

func TestPOSTWaitsToSeeWhetherItsUpstreamIsFrozen(t *testing.T) {
	t.Parallel()
	for thaws, want := range map[bool]string{true: "released", false: "B"} {
		a, b, _ := newUpstreams(t)
		c := startCaddy(t, "resilient_proxy %s {\nbackup %s\n}", a, b)
		c.tally(20)
		thawed := make(chan struct{})
		a.does(until(thawed))
		go atOnce(3, func() reply { return c.get("/") })
		eventually(t, "they are at A", func() bool { return a.count() == 23 })
		var post <-chan reply
		eventually(t, "a POST waits", func() bool {
			before := a.count()
			post = later(c.post)
			eventually(t, "it waits or is sent", func() bool { return a.count() > before || c.pools()[0].Held == 1 })
			return a.count() == before
		})
		if thaws {
			close(thawed)
		}
		receive(t, post).expect(t, 200, want)
	}
}

func TestStuckRequestIsRescuedOnceItsUpstreamFailsACheck(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s {\nbackup %s\nhealth_uri /health\n%s}", a, b, often)
	c.tally(5)
	a.does(hangs)
	stuck := later(func() reply { return c.get("/") })
	eventually(t, "it is at A", func() bool { return a.count() == 6 })
	a.on("/health", answers(500, ""))
	receive(t, stuck).expect(t, 200, "B")
}

func TestStuckRequestStillWinsIfItsRescueFails(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s {\nbackup %s\n}", a, b.does(answers(500, "")))
	c.tally(5)
	thawed, failed := make(chan struct{}), make(chan int)
	a.does(until(thawed))
	go func() { failed <- atOnce(3, func() reply { return c.get("/") }) }()
	eventually(t, "all are at B", func() bool { return b.count() == 3 })
	close(thawed)
	equal(t, "failed", receive(t, failed), 0)
}

func TestRescueOrHedgeThatWasNeverSentIsNotTheRequestsOneRepeat(t *testing.T) {
	forAll(t, []transport{inline, overH2C}, func(t *testing.T, tr transport) {
		for _, option := range []string{"", "hedge 300ms"} {
			a, dead, third, fourth := tr.upstream(t, "A"), tr.dead(t, "B"), tr.upstream(t, "C"), tr.upstream(t, "D")
			c := startCaddy(t, "resilient_proxy %s %s %s %s {\nlb_policy first\n%s\n%s\n}", a, dead, third, fourth, option, tr)
			eventually(t, "A has a history", func() bool { return c.get("/").body == "A" && a.count() >= 5 })
			thawed, before := make(chan struct{}), third.count()+fourth.count()
			a.does(until(thawed))
			third.does(answers(503, ""))
			failed := make(chan int)
			go func() { failed <- atOnce(3, c.inARow(1)) }()
			eventually(t, "all have been repeated", func() bool { return third.count()+fourth.count() >= before+3 })
			eventually(t, "A is ejected", func() bool { return c.state(a).Reason == "not answering" })
			close(thawed)
			equal(t, "failed with "+option, receive(t, failed), 0)
			equal(t, "repeats with "+option, third.count()+fourth.count()-before, 3)
		}
	})
}

// A stuck request is offered a rescue every 100 ms.
func TestPeersThatRefuseARescueAreNotAskedAgainAndAgain(t *testing.T) {
	t.Parallel()
	const stuck = 4
	a, dead := overH2C.upstream(t, "A"), overH2C.dead(t, "B")
	refusing := overH2C.framed(t, func(*http2.Framer) {}, refuseStream)
	c := startCaddy(t, "resilient_proxy %s %s %s {\nlb_policy first\noutlier_ejection off\n%s\n}", a, dead, refusing, overH2C)
	equal(t, "served", c.tally(10)["A"], 10)
	a.does(after(3*time.Second, answers(200, "")))
	equal(t, "failed", atOnce(stuck, c.inARow(1)), 0)
	between(t, "rescues", int(c.metric(`caddy_resilient_proxy_retries_total`)), 1, 2*stuck)
}

func TestSlowRequestsAreNeverSentTwice(t *testing.T) {
	slow := after(2*time.Second, answers(200, "slow"))
	for name, test := range map[string]struct {
		options string
		history func(c *instance, a *upstream)
	}{
		"no history": {"", func(c *instance, _ *upstream) { c.tally(10) }},
		"report": {"", func(c *instance, a *upstream) {
			a.does(after(1100*time.Millisecond, answers(200, "")))
			atOnce(5, func() reply { return c.get("/slow") })
		}},
		"long poll": {"", func(c *instance, a *upstream) { // it is answered at once when there is news
			a.does(times(1, after(1100*time.Millisecond, answers(200, ""))))
			atOnce(20, func() reply { return c.get("/slow") })
		}},
		"long poll that has yet to end": {"", func(c *instance, a *upstream) {
			c.dial(request("GET /slow", "", ""))
			eventually(c.t, "it is answered", func() bool { return a.count() == 1 })
			a.does(times(1, hangs))
			c.dial(request("GET /slow", "", ""))
			eventually(c.t, "it is at A", func() bool { return a.count() == 2 })
			atOnce(10, func() reply { return c.get("/slow") })
			c.get("/pause")
			c.get("/pause")
		}},
		"lb_retries 0": {"lb_retries 0", func(c *instance, _ *upstream) { atOnce(10, func() reply { return c.get("/slow") }) }},
		"retry_on 503": {"retry_on 503", func(c *instance, _ *upstream) { atOnce(10, func() reply { return c.get("/slow") }) }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			a, b, _ := newUpstreams(t)
			c := startCaddy(t, "resilient_proxy %s {\nbackup %s\n%s\n}", a, b, test.options)
			test.history(c, a.on("/pause", after(700*time.Millisecond, answers(200, ""))))
			a.does(slow)
			equal(t, "failed", atOnce(6, func() reply { return c.get("/slow") }), 0)
			equal(t, "requests at the backup", b.count(), 0)
		})
	}
}

func TestUpstreamThatAnswersOthersIsNotFrozen(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a, b, _ := newUpstreams(t)
		c := startCaddy(t, "%s %s %s {\nlb_policy first\n}", proxy, a, b)
		a.does(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.RawQuery != "" {
				after(2*time.Second, answers(200, ""))(w, r)
			}
		})
		c.tally(10)
		underLoad(t, func(int) reply { return c.get("/") }, func() {
			equal(t, "failed", atOnce(6, func() reply { return c.get("/?all") }), 0)
		})
		equal(t, "requests at B", b.count(), 0)
	})
}

func TestSlowUploadsDoNotFreezeAnUpstream(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s {\nbackup %s\n}", a.on("/slow", after(2*time.Second, answers(200, ""))), b)
	atOnce(10, c.post)
	for range 5 {
		c.dial(request("POST /", "Content-Length: 100000", "", "a start"))
	}
	c.get("/slow").expect(t, 200)
	equal(t, "changes of state", strings.Count(c.log.String(), "state changed"), 0)
}

func TestFrozenOnlyUpstreamStillGetsEveryRequestOnce(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := startCaddy(t, "resilient_proxy %s", a)
	c.tally(5)
	thawed, failed := make(chan struct{}), make(chan int)
	a.does(until(thawed))
	go func() { failed <- atOnce(5, func() reply { return c.get("/") }) }()
	c.awaitState(a, "failing")
	go func() { failed <- atOnce(5, c.post) }()
	eventually(t, "all are at A", func() bool { return a.count() == 15 })
	close(thawed)
	equal(t, "failed", receive(t, failed)+receive(t, failed), 0)
	equal(t, "requests at A", a.count(), 15)
}

func TestOnlyASafeRequestTakesA503ToTheBackup(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s {\nbackup %s\n}", a.does(answers(503, "")), b)
	c.get("/").expect(t, 200, "B")
	c.post().expect(t, 503)
	a.does(answers(500, ""))
	c.get("/").expect(t, 500)
}

func TestStuckRequestIsRescuedByAPeerThatItOnceFailedToConnectTo(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s {\nbackup %s\n}", a, b)
	c.tally(10)
	b.does(hangs)
	c.goAway(a)
	failed := make(chan int)
	go func() { failed <- atOnce(3, func() reply { return c.get("/") }) }()
	eventually(t, "all are at B", func() bool { return b.count() == 3 })
	a.start()
	equal(t, "failed", receive(t, failed), 0)
}

// withEjectedPeer has ejected A, which goes on failing.
func withEjectedPeer(t *testing.T) (c *instance, a, b *upstream) {
	a, b, _ = newUpstreams(t)
	c = startCaddy(t, "resilient_proxy %s %s {\nlb_policy round_robin\n}", a.does(answers(500, "")), b)
	eventually(t, "A is ejected", func() bool {
		c.tally(10)
		return c.state(a).State == "ejected"
	})
	return c, a, b
}

func TestRescueIsTheTrialOfAnEjectedPeer(t *testing.T) {
	t.Parallel()
	c, a, b := withEjectedPeer(t)
	a.does(nil)
	b.does(hangs)
	equal(t, "failed", atOnce(8, c.inARow(1)), 0) // and no other request comes to restore A
}

func TestFailedTrialLeavesAStuckRequestItsOwnAnswer(t *testing.T) {
	t.Parallel()
	c, a, b := withEjectedPeer(t)
	released := make(chan struct{})
	b.does(until(released))
	var stuck []<-chan reply
	for len(stuck) < 4 { // one at a time, since a new request may be A's trial too
		atB, r := b.count(), later(func() reply { return c.get("/") })
		if eventually(t, "it has arrived", func() bool { return b.count() > atB || len(r) > 0 }); b.count() > atB {
			stuck = append(stuck, r)
		}
	}
	atA := a.count()
	eventually(t, "a rescue has failed", func() bool { return a.count() > atA && c.state(a).InFlight == 0 })
	close(released)
	for _, r := range stuck {
		receive(t, r).expect(t, 200)
	}
}

// Many servers answer a request whose connection is closing. Over TLS, that answer can be read between our close_notify and our close.
func TestAnswerToOurOwnHangUpIsNotCounted(t *testing.T) {
	forAll(t, http1, func(t *testing.T, tr transport) {
		const n = 150
		a := tr.upstream(t, "A").does(hangs)
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		var clients []net.Conn
		for range n {
			conn, _ := c.dial("GET / HTTP/1.1\r\nHost: a\r\n\r\n")
			clients = append(clients, conn)
		}
		eventually(t, "all are at A", func() bool { return a.count() == n })
		for i, conn := range clients {
			check(conn.Close())
			eventually(t, "it ends", func() bool { return c.state(a).InFlight < n-i })
		}
		equal(t, "attempts that were canceled", c.metric(`caddy_resilient_proxy_attempts_total{outcome="canceled"`), n)
	})
}
