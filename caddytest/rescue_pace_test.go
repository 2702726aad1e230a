package caddytest

import (
	"fmt"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// counted counts the requests that reach handler.
func counted(n *atomic.Int64, handler http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		n.Add(1)
		handler(w, r)
	}
}

// failsCheckWith sends n requests, which are all at a when it fails its check. The result is how many failed.
func (c *instance) failsCheckWith(a *upstream, n int) <-chan int {
	before, failed := a.count(), make(chan int, 1)
	go func() { failed <- atOnce(n, c.inARow(1)) }()
	eventually(c.t, "they are at A", func() bool { return a.count() == before+n })
	a.on("/health", answers(500, ""))
	return failed
}

func TestRouteThatTurnsSlowLeavesAPeerItsWorkers(t *testing.T) {
	slow := after(3*time.Second, writes("released"))
	onBoth(t, func(t *testing.T, proxy string) {
		var tests sync.WaitGroup
		for name, test := range map[string]struct {
			handler http.HandlerFunc
			check   string
		}{
			"slow headers":                    {slow, ""},
			"slow headers and a failed check": {slow, "health_uri /health\nhealth_interval 50ms"},
			"slow bodies and a failed check":  {headerThen(slow), "health_uri /health\nhealth_interval 50ms"},
		} {
			tests.Go(func() {
				t.Run(name, func(t *testing.T) {
					a, b, _ := newUpstreams(t)
					c := startCaddy(t, "%s %s %s {\nlb_policy first\n%s\n}", proxy, a, b, test.check)
					c.tally(10)
					a.does(test.handler)
					b.does(test.handler)
					equal(t, "failed", receive(t, c.failsCheckWith(a, 16)), 0)
					equal(t, "requests at B", b.count(), map[string]int{stock: 0, ours: 2}[proxy])
				})
			})
		}
		tests.Wait()
	})
}

func TestRoutesThatTurnSlowTogetherLeaveAPeerItsWorkers(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a, b, _ := newUpstreams(t)
		c := startCaddy(t, "%s %s %s {\nlb_policy first\n}", proxy, a, b)
		var sent atomic.Int64
		next := func() reply { return c.get(fmt.Sprintf("/%c", 'a'+sent.Add(1)%8)) }
		for range 80 {
			next().expect(t, 200, "A")
		}
		slow := after(3*time.Second, writes("released"))
		a.does(slow)
		b.does(slow)
		equal(t, "failed", atOnce(16, next), 0)
		equal(t, "requests at B", b.count(), map[string]int{stock: 0, ours: 3}[proxy])
	})
}

// More of the slow route's requests are stuck than are offered a rescue in one step.
func TestRouteThatTurnsSlowKeepsNoOtherFromItsRescue(t *testing.T) {
	t.Parallel()
	const slow = 40
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s {\nbackup %s\n}", a, b)
	atOnce(10, func() reply { return c.get("/search") })
	c.tally(10)
	var searches atomic.Int64
	a.does(hangs)
	b.on("/search", counted(&searches, headerThen(hangs)))
	a.on("/search", headerThen(hangs))
	for range slow {
		c.dial(request("GET /search", "", ""))
	}
	c.awaitHeaders(20 + slow)
	equal(t, "failed", atOnce(8, c.inARow(1)), 0)
	eventually(t, "some searches are at B", func() bool { return searches.Load() > 0 })
	between(t, "searches at B", int(searches.Load()), 1, 2)
}

func TestDistantPeerIsNotKeptToTheFirstRescues(t *testing.T) {
	t.Parallel()
	const stuck = 16
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s {\nbackup %s\n}", a, b)
	c.tally(20)
	a.does(hangs)
	distant := after(400*time.Millisecond, writes("B"))
	b.does(inTurn(distant, distant, together(stuck-2)))
	equal(t, "failed", atOnce(stuck, c.inARow(1)), 0)
}

func TestRescueHoldsItsTurnWhileItsPeerMayBeWorkingOnIt(t *testing.T) {
	t.Parallel()
	const stuck = 6
	var tests sync.WaitGroup
	for name, test := range map[string]struct {
		peer   http.HandlerFunc
		option string
		want   int
	}{
		"hung up on": {resets, "", stuck},
		"timed out":  {hangs, "transport http {\nresponse_header_timeout 200ms\n}", 2},
	} {
		tests.Go(func() {
			t.Run(name, func(t *testing.T) {
				a, b, _ := newUpstreams(t)
				c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\nhealth_uri /health\n%s%s\n}", a, b, often, test.option)
				c.tally(10)
				a.does(headerThen(after(4*time.Second, writes("released"))))
				b.does(test.peer)
				equal(t, "failed", receive(t, c.failsCheckWith(a, stuck)), 0)
				equal(t, "requests at B", b.count(), test.want)
			})
		})
	}
	tests.Wait()
}

func TestRescueHoldsItsTurnAfterItsClientLeaves(t *testing.T) {
	t.Parallel()
	slow := after(3*time.Second, writes("released"))
	for _, handler := range []http.HandlerFunc{slow, headerThen(slow)} {
		a, b, _ := newUpstreams(t)
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\nhealth_uri /health\n%s}", a, b.does(handler), often)
		c.tally(10)
		a.does(handler)
		var clients []net.Conn
		for range 4 {
			conn, _ := c.dial(request("GET /", "", ""))
			clients = append(clients, conn)
			eventually(t, "it is at A", func() bool { return a.count() == 10+len(clients) })
		}
		failed := c.failsCheckWith(a, 2)
		eventually(t, "two are at B", func() bool { return b.count() == 2 })
		for _, conn := range clients {
			check(conn.Close())
		}
		equal(t, "failed", receive(t, failed), 0)
		equal(t, "requests at B", b.count(), 2)
	}
}
