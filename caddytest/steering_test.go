package caddytest

import (
	"net/http"
	"testing"
	"time"
)

func TestEqualUpstreamsShareEvenly(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	counts := startCaddy(t, "resilient_proxy %s %s %s", a, b, d).tally(900)
	for _, name := range []string{"A", "B", "C"} {
		between(t, "requests at "+name, counts[name], 200, 400)
	}
}

func TestQuickFailureDoesNotAttractTraffic(t *testing.T) {
	t.Parallel()
	a, b := newUpstream(t, "A").does(answers(500, "")), newUpstream(t, "B").does(after(10*time.Millisecond, answers(200, "B")))
	c := startCaddy(t, "resilient_proxy %s %s", a, b)
	for range 300 {
		c.do("POST", "/", "pay")
	}
	between(t, "requests at A", a.count(), 1, 14)
	a.does(nil)
	eventually(t, "A has its share again", func() bool { return c.tally(20)["A"] >= 8 })
}

func TestSlowUpstreamIsAvoidedUntilItRecovers(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s %s", a.does(after(300*time.Millisecond, answers(200, "A"))), b, d)
	between(t, "requests at A", c.tally(500)["A"], 1, 10)
	a.does(nil)
	eventually(t, "A has its share again", func() bool { return c.tally(30)["A"] >= 6 })
}

func TestHungUpstreamIsAvoidedWithNoTimeout(t *testing.T) {
	t.Parallel()
	a, b := newUpstream(t, "A").does(hangs), newUpstream(t, "B")
	c := startCaddy(t, "resilient_proxy %s %s", a, b)
	for n := range 200 {
		c.dial("POST / HTTP/1.1\r\nHost: x\r\n\r\n")
		eventually(t, "the request arrives", func() bool { return a.count()+b.count() > n })
	}
	between(t, "requests at A", a.count(), 1, 10)
}

func TestEjectionNeedsRepeatsAndSparesHalf(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s %s {\nlb_policy round_robin\n}", a.does(times(1, answers(500, ""))), b, d)
	equal(t, "requests at A after its one failure", c.tally(30)["ok"], 9)

	a.does(answers(500, ""))
	b.does(answers(500, ""))
	c.tally(30)
	equal(t, "ejected", c.metric(`caddy_resilient_proxy_upstream_state.*state="ejected"`), 1)

	c.reload("resilient_proxy %s %s %s {\nlb_policy round_robin\noutlier_ejection off\n}", a, b, d)
	equal(t, "failures with ejection off", c.tally(30)["500"], 20)
}

func TestUnderPinningOnlyAFailedConnectEjects(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\n}", a.does(answers(500, "")), b)
	equal(t, "500s", c.tally(20)["500"], 20)
	a.stop()
	c.get("/").expect(t, 200, "B")
	equal(t, "state", c.state(a).State, "ejected")
	a.does(nil).start()
	eventually(t, "A is tried again", func() bool { return c.get("/").body == "A" })
	equal(t, "requests at A", c.tally(10)["A"], 10)
}

func TestEjectionIsNeverABan(t *testing.T) {
	t.Parallel()
	a := inline.dead(t, "A")
	c := startCaddy(t, "resilient_proxy %s", a)
	c.get("/").expectError(t, 502, "connection_refused")
	a.start()
	c.get("/").expect(t, 200, "A")
}

func TestPassiveChecksKeepTheirStockMeaning(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "respond ok")
	for options, fault := range map[string]http.HandlerFunc{
		"unhealthy_status 4xx":    answers(418, ""),
		"unhealthy_latency 300ms": after(350*time.Millisecond, answers(200, "")),
		"lb_retries 0":            resets,
	} {
		c.reload("resilient_proxy %s %s {\nlb_policy first\nfail_duration 1500ms\nmax_fails 2\n%s\n}", a.does(fault), b, options)
		c.get("/")
		equal(t, "state after one failure", c.state(a).State, "healthy")
		c.get("/")
		c.get("/").expect(t, 200, "B")
		contains(t, c.state(a).Reason, "passive: ")
		c.awaitState(a, "healthy")
		c.reload("respond ok")
	}
}

func TestWeightsKeepTheirRatiosAmongThoseThatRemain(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s %s %s {\nlb_policy weighted_round_robin 5 3 1 0\n}", inline.dead(t, "dead"), a, b, d)
	counts := c.tally(200)
	between(t, "requests at A", counts["A"], 146, 154)
	equal(t, "requests at A and B", counts["A"]+counts["B"], 200)
}

func TestSlowStartRaisesANewUpstreamsShare(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s", a)
	c.get("/")
	c.reload("resilient_proxy %s %s {\nslow_start 1h\nlb_policy random\n}", a, b)
	between(t, "requests at B", c.tally(600)["B"], 10, 60)
	c.reload("resilient_proxy %s %s {\nslow_start 1ms\nlb_policy random\n}", a, b)
	between(t, "requests at B", c.tally(200)["B"], 65, 135)
}

func TestRetryTakesNoRoundRobinTurn(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s %s {\nlb_policy round_robin\noutlier_ejection off\n}", a.does(answers(503, "")), b, d)
	equal(t, "503s", c.tally(30)["503"], 0)
	equal(t, "requests at A", a.count(), 10)
}
