package caddytest

import (
	"context"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// withIdleTimeout is an upstream at its worst: its timeout always closes a connection just as the next request arrives.
func (tr transport) withIdleTimeout(t *testing.T, timeout time.Duration) *upstream {
	type usedKey struct{}
	u := tr.dead(t, "A")
	u.configure = func(s *http.Server) {
		s.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
			return context.WithValue(ctx, usedKey{}, new(time.Time))
		}
	}
	return u.start().does(func(w http.ResponseWriter, r *http.Request) {
		used := r.Context().Value(usedKey{}).(*time.Time)
		if !used.IsZero() && time.Since(*used) >= timeout {
			mock.Reset(w)
			return
		}
		answers(200, "A")(w, r)
		*used = time.Now()
	})
}

// postsApart counts the failures among n POSTs. The pause between them is the load under test, and waits for nothing.
func (c *instance) postsApart(n int, pause time.Duration) (failed int) {
	failed = atOnce(1, c.post)
	for range n - 1 {
		time.Sleep(pause)
		failed += atOnce(1, c.post)
	}
	return failed
}

func TestNoPOSTIsLostToAnIdleTimeoutOfTwoSeconds(t *testing.T) {
	forAll(t, http1, func(t *testing.T, tr transport) {
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", tr.withIdleTimeout(t, 2*time.Second), tr)
		equal(t, "failed", c.postsApart(3, 2*time.Second), 0)
	})
}

func TestShorterIdleTimeoutIsLearnedFromOneLoss(t *testing.T) {
	forAll(t, http1, func(t *testing.T, tr transport) {
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", tr.withIdleTimeout(t, 300*time.Millisecond), tr)
		between(t, "failed", c.postsApart(8, 300*time.Millisecond), 0, 1)
	})
}

func TestPOSTsGoOnReusingTLSConnectionsThatLast(t *testing.T) {
	forAll(t, []transport{overTLS, netHTTPS, overH2}, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A")
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		if tr == netHTTPS { // it can keep no connection aside, and so learns only from a longer pause
			equal(t, "failed", c.postsApart(2, 5500*time.Millisecond), 0)
		} else {
			equal(t, "failed", c.postsApart(6, 1200*time.Millisecond), 0)
		}
		learned := a.conns.Load()
		equal(t, "failed", c.postsApart(3, 1200*time.Millisecond), 0)
		equal(t, "new connections", a.conns.Load(), learned)
	})
}

func TestPOSTsReuseConnectionsWithinAnAdvertisedTimeout(t *testing.T) {
	forAll(t, http1, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(answers(200, "", "Keep-Alive: timeout=60"))
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		equal(t, "failed", c.postsApart(2, 2*time.Second), 0)
		equal(t, "connections", a.conns.Load(), 1)
	})
}

func TestIdleTLSConnectionGivesUpTheOnlySlot(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a := overTLS.withSlots(t, 1)
		c := startCaddy(t, "%s %s {\n%s\n}", proxy, a, overTLS)
		equal(t, "POSTs that failed", c.postsApart(2, 1200*time.Millisecond), 0)
		a.does(after(100*time.Millisecond, answers(200, "")))
		equal(t, "GETs that failed", atOnce(3, func() reply { return c.get("/") }), 0)
	})
}

// gunicorn's threaded worker says "Connection: close" with its last response, and reads nothing more from its other connections.
func TestNoPOSTIsLostToAWorkerThatHasSaidItIsLeaving(t *testing.T) {
	forEach(t, plainHTTP1, func(t *testing.T, tr transport) {
		a, leave := behindNAT(t, 4)
		a.on("/last", answers(200, "", "Connection: close"))
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		equal(t, "failed at first", atOnce(4, c.post), 0)
		c.get("/last").expect(t, 200)
		leave()
		equal(t, "failed", c.postsApart(10, 0), 0)
		between(t, "connections", int(a.conns.Load()), 5, 5)
	})
}
