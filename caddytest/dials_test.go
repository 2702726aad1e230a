package caddytest

import (
	"crypto/tls"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func TestRequestsShareOpenConnectionsWhileTheBacklogIsFull(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		for _, tr := range []transport{inline, limited, netHTTP, overTLS} {
			a := tr.dead(t, "A").does(after(20*time.Millisecond, answers(200, "")))
			a.slots, a.listening = 1, func(l net.Listener) {
				check(must(l.(*net.TCPListener).SyscallConn()).Control(func(fd uintptr) { check(syscall.Listen(int(fd), 0)) }))
			}
			c := startCaddy(t, "%s %s {\nlb_retries 0\n%s\n}", proxy, a.start(), tr)
			c.post().expect(t, 200)
			fillers, filled := mock.FillBacklog(a.address)
			equal(t, "the backlog is full", filled, true)
			c.get("/").expect(t, 200) // so that the connection is recent enough for a POST
			equal(t, "failed over "+tr.name, atOnce(10, c.post), 0)
			for _, conn := range fillers {
				check(conn.Close())
			}
		}
	})
}

func TestRequestsShareTheTLSConnectionsThatHaveSlots(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		const slots = 8
		for _, limit := range []string{"", "max_conns_per_host 100", "max_conns_per_host 20"} {
			// Not every accept: once the load has passed, the dials that were left behind end, and the upstream takes each from its backlog.
			var used atomic.Int64
			var seen sync.Map
			a := overTLS.withSlots(t, slots).does(func(w http.ResponseWriter, r *http.Request) {
				if _, again := seen.LoadOrStore(r.RemoteAddr, true); !again {
					used.Add(1)
				}
				after(5*time.Millisecond, answers(200, ""))(w, r)
			})
			c := startCaddy(t, "%s %s {\n%s\n}", proxy, a, overTLS.with(limit))
			equal(t, "failed", atOnce(5*slots, c.inARow(20)), 0)
			between(t, "connections used with "+limit, int(used.Load()), 1, 2*slots)
		}
	})
}

// inARow makes n GETs, or stops at the first that fails.
func (c *instance) inARow(n int) func() reply { return c.withPauses(n, 0) }

// withPauses is inARow, with a pause of up to longest after each.
func (c *instance) withPauses(n int, longest time.Duration) func() reply {
	return func() (r reply) {
		for range n {
			if r = c.get("/"); r.status != 200 {
				break
			}
			time.Sleep(rand.N(longest + 1)) // the load under test
		}
		return r
	}
}

// withHandshakesOf is an upstream that takes delay over each, and finishes none once it is frozen.
func (tr transport) withHandshakesOf(t *testing.T, delay time.Duration) (u *upstream, frozen *atomic.Bool) {
	u, frozen = tr.dead(t, "A"), new(atomic.Bool)
	u.configure = func(s *http.Server) {
		s.TLSConfig.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
			time.Sleep(delay) // the load under test
			if frozen.Load() {
				<-t.Context().Done()
			}
			return nil, nil
		}
	}
	return u.start(), frozen
}

func TestSlowHandshakesAreNotWasted(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		const clients = 8
		a, _ := overTLS.withHandshakesOf(t, 200*time.Millisecond)
		c := startCaddy(t, "%s %s {\n%s\n}", proxy, a.does(after(10*time.Millisecond, answers(200, ""))), overTLS)
		c.get("/").expect(t, 200)
		eventually(t, "the pool has grown", func() bool { return atOnce(clients, c.inARow(60)) == 0 && a.open.Load() >= clients/2 })
		between(t, "connections that were closed", int(a.conns.Load()-a.open.Load()), 0, clients) // once, if the clients stall for 20 ms
	})
}

func TestBurstsAddToThePoolThoughEachHandshakeOutlastsThem(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		const clients = 6
		a, _ := overTLS.withHandshakesOf(t, 200*time.Millisecond)
		c := startCaddy(t, "%s %s {\n%s\n}", proxy, a.does(after(10*time.Millisecond, answers(200, ""))), overTLS)
		c.get("/").expect(t, 200)
		eventually(t, "the pool has grown", func() bool {
			equal(t, "failed", atOnce(clients, c.inARow(1)), 0)
			time.Sleep(400 * time.Millisecond) // the gap between bursts
			return a.open.Load() >= clients/2
		})
	})
}

// withThreads is gunicorn's gthread worker, where a new connection holds a thread from its handshake to its first response.
func (tr transport) withThreads(t *testing.T, n int, ready <-chan struct{}) *upstream {
	u, threads := tr.dead(t, "A"), make(chan struct{}, n)
	var holders sync.Map
	hold := func(client string) {
		if _, held := holders.LoadOrStore(client, true); !held {
			<-ready
			threads <- struct{}{}
		}
	}
	free := func(client string) {
		if _, held := holders.LoadAndDelete(client); held {
			<-threads
		}
	}
	u.configure = func(s *http.Server) {
		s.TLSConfig.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			hold(hello.Conn.RemoteAddr().String())
			return nil, nil
		}
		count := s.ConnState
		s.ConnState = func(conn net.Conn, state http.ConnState) {
			if count(conn, state); state == http.StateClosed {
				free(conn.RemoteAddr().String())
			}
		}
	}
	return u.does(func(w http.ResponseWriter, r *http.Request) {
		hold(r.RemoteAddr)
		defer free(r.RemoteAddr)
		after(20*time.Millisecond, answers(200, ""))(w, r)
	}).start()
}

// Stock leaves the last of such a burst waiting for as long as it keeps its unused connections.
func TestUnusedConnectionsLeaveThreadsForRequests(t *testing.T) {
	t.Parallel()
	ready := make(chan struct{})
	a := overTLS.withThreads(t, 2, ready)
	c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, overTLS)
	time.AfterFunc(200*time.Millisecond, func() { close(ready) }) // its start makes every handshake slow
	equal(t, "failed", atOnce(30, c.post), 0)
}

func TestABurstSharesTheFirstHTTP2Connection(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		const clients = 12
		for _, limit := range []string{"", "max_conns_per_host 1", "max_conns_per_host 4"} {
			a := overH2.dead(t, "A").does(together(clients))
			var handshakes atomic.Int64
			a.configure = func(s *http.Server) {
				s.TLSConfig.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
					if handshakes.Add(1) > 1 {
						<-t.Context().Done()
					}
					time.Sleep(200 * time.Millisecond) // while the rest of the burst comes
					return nil, nil
				}
			}
			c := startCaddy(t, "%s %s {\n%s\n}", proxy, a.start(), overH2.with(limit))
			equal(t, "failed with "+limit, atOnce(clients, c.inARow(1)), 0)
			equal(t, "requests", a.count(), clients)
		}
	})
}

func TestOnlyAHandshakeThatIsSlowerThanUsualIsRaced(t *testing.T) {
	forAll(t, []transport{overTLS, netHTTPS, overH2}, func(t *testing.T, tr transport) {
		a, frozen := tr.withHandshakesOf(t, 200*time.Millisecond)
		b := tr.upstream(t, "B")
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy round_robin\n%s\n}", a, b, tr.with("keepalive off"))
		eventually(t, "A has served", func() bool { return c.get("/").body == "A" })
		before := a.conns.Load() + b.conns.Load()
		c.tally(6)
		between(t, "connections", int(a.conns.Load()+b.conns.Load()-before), 5, 6) // an earlier race may have left one
		frozen.Store(true)
		for range 4 {
			c.post().expect(t, 200, "B")
		}
	})
}

// withLostRaces serves A and B in turn, with a history. While stalled is set, A finishes no handshake, and so loses each race to B.
func withLostRaces(t *testing.T, tr transport) (c *instance, a, b *upstream, stalled *atomic.Bool) {
	a, stalled = tr.withHandshakesOf(t, 0)
	b = tr.upstream(t, "B")
	c = startCaddy(t, "resilient_proxy %s %s {\nlb_policy round_robin\n%s\n}", a, b, tr.with("keepalive off"))
	c.tally(10)
	stalled.Store(true)
	return c, a, b, stalled
}

func TestLoserOfARaceIsFreedBeforeTheWinnerAnswers(t *testing.T) {
	forAll(t, []transport{overTLS, netHTTPS, overH2}, func(t *testing.T, tr transport) {
		c, a, b, _ := withLostRaces(t, tr)
		released, before, failed := make(chan struct{}), b.count(), make(chan int, 1)
		b.does(until(released))
		go func() { failed <- atOnce(2, c.post) }()
		eventually(t, "both are at B, and none at A", func() bool { return b.count() == before+2 && c.state(a).InFlight == 0 })
		close(released)
		equal(t, "failed", receive(t, failed), 0)
	})
}

func TestStuckRequestIsRescuedByThePeerThatLostItsRace(t *testing.T) {
	forAll(t, []transport{overTLS, netHTTPS, overH2}, func(t *testing.T, tr transport) {
		c, _, b, stalled := withLostRaces(t, tr)
		before, failed := b.does(hangs).count(), make(chan int, 1)
		go func() { failed <- atOnce(4, c.inARow(1)) }()
		eventually(t, "all are at B", func() bool { return b.count() == before+4 })
		stalled.Store(false)
		equal(t, "failed", receive(t, failed), 0)
	})
}
