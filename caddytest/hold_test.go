package caddytest

import (
	"fmt"
	"net/http"
	"testing"
)

func TestRequestsWaitForASocketToReturn(t *testing.T) {
	t.Parallel()
	a := inline.dead(t, "A")
	a.address = "unix/" + socketPath(t)
	c := startCaddy(t, "resilient_proxy %s {\nhealth_uri /health\nhealth_interval 30s\nlb_try_duration 15s\n}", a)
	c.awaitState(a, "unhealthy")
	var replies []<-chan reply
	for range 10 {
		replies = append(replies, later(func() reply { return c.do("POST", "/", "pay") }))
	}
	c.awaitHeld(10)
	a.start()
	for _, r := range replies {
		receive(t, r).expect(t, 200, "A")
	}
	equal(t, "requests at A", a.count(), 10)
}

func TestRequestsWaitOutARestartWithoutProbes(t *testing.T) {
	t.Parallel()
	a := inline.dead(t, "A").does(digests)
	c := startCaddy(t, "resilient_proxy %s {\nlb_try_duration 15s\n}", a)
	body := noise(3 << 20)
	waiting := later(func() reply { return c.do("POST", "/", body) })
	c.awaitHeld(1)
	a.start()
	receive(t, waiting).expect(t, 200, digest(body))
}

func TestQueueIsFairAndMaxRequestsExact(t *testing.T) {
	t.Parallel()
	released, arrivals := make(chan struct{}), make(chan string, 10)
	a := newUpstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
		arrivals <- r.URL.Path
		until(released)(w, r)
	})
	c := startCaddy(t, "resilient_proxy {\nbackend b %s {\nmax_requests 1\n}\nbackup %s\nlb_try_duration 15s\n}", a, newUpstream(t, "backup"))
	for n := range 3 {
		go c.get(fmt.Sprint("/", n))
		eventually(t, "A is busy", func() bool { return a.count() == 1 })
		c.awaitHeld(n)
	}
	for n := range 3 {
		equal(t, "next at A", receive(t, arrivals), fmt.Sprint("/", n))
		equal(t, "in flight", c.state(a).InFlight, 1)
		released <- struct{}{}
	}
}

func TestFullPoolRefusesAtOnceOrAfterItsWait(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").does(hangs)
	c := startCaddy(t, "resilient_proxy %s {\nunhealthy_request_count 1\n}", a)
	c.dial("GET / HTTP/1.1\r\nHost: x\r\n\r\n")
	eventually(t, "A is busy", func() bool { return a.count() == 1 })
	c.get("/").expectError(t, 503, "connection_limit_reached")
	c.reload("resilient_proxy %s {\nunhealthy_request_count 1\nlb_retries 2\nlb_try_interval 50ms\n}", a)
	c.get("/").expectError(t, 503, "connection_limit_reached")
	c.reload("resilient_proxy %s %s {\nunhealthy_request_count 1\nlb_try_duration 500ms\n}", inline.dead(t, "dead"), a)
	c.get("/").expectError(t, 503, "connection_limit_reached")
}

func TestClientThatLeavesGivesUpItsPlace(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(hangs)
		c := startCaddy(t, "log\nresilient_proxy %s {\nunhealthy_request_count 1\nlb_try_duration 1m\n%s\n}", a, tr)
		served, _ := c.dial("GET / HTTP/1.1\r\nHost: x\r\n\r\n")
		eventually(t, "A is busy", func() bool { return a.count() == 1 })
		for _, size := range []int{0, 10, 300 << 10} {
			waiting, _ := c.dial(fmt.Sprintf("POST / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s", size, noise(size)))
			c.awaitHeld(1)
			check(waiting.Close())
			c.awaitHeld(0)
		}
		check(served.Close())
		eventually(t, "the attempt is cancelled", func() bool { return c.state(a).InFlight == 0 })
		equal(t, "requests at A", a.count(), 1)
		c.awaitLog(`"status":499`)
	})
}
