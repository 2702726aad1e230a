package caddytest

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// A vanished connection is noticed within 3 s. The rest is for a busy machine.
const noticeWithin = 6 * time.Second

// lossy is an upstream with a way to drop the packets of the connections that it has so far.
func (tr transport) lossy(t *testing.T) (u *upstream, drop func(bool)) {
	var conns sync.Map
	u = tr.dead(t, "A")
	u.configure = func(s *http.Server) {
		s.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
			if secure, ok := conn.(*tls.Conn); ok {
				conn = secure.NetConn()
			}
			conns.Store(conn, true)
			return ctx
		}
	}
	return u.start(), func(drop bool) {
		for conn := range conns.Range {
			_ = mock.DropPackets(conn.(*net.TCPConn), drop) // it may have closed
		}
	}
}

func TestIdleConnectionsThatVanishAreAllReplaced(t *testing.T) {
	forAll(t, transports, func(t *testing.T, tr transport) {
		a, drop := tr.lossy(t)
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a.does(together(10)), tr)
		equal(t, "failed", atOnce(10, func() reply { return c.get("/") }), 0)
		drop(true)
		start := time.Now()
		for range 20 {
			c.get("/").expect(t, 200)
		}
		c.post().expect(t, 200)
		between(t, "time", time.Since(start), 0, 2*noticeWithin) // one by one, they would take 30 s
	})
}

func TestConnectionThatVanishesUnderARequestEndsIt(t *testing.T) {
	forAll(t, transports, func(t *testing.T, tr transport) {
		a, drop := tr.lossy(t)
		c := startCaddy(t, "resilient_proxy %s {\nfail_duration 1h\n%s\n}", a, tr)
		c.get("/").expect(t, 200)
		a.does(times(2, hangs))
		get, post := later(func() reply { return c.get("/") }), later(c.post)
		eventually(t, "both are at A", func() bool { return a.count() == 3 })
		drop(true)
		start := time.Now()
		receive(t, get).expect(t, 200, "ok")
		receive(t, post).expectError(t, 502, "connection_terminated")
		between(t, "time", time.Since(start), 0, noticeWithin)
		equal(t, "requests at A", a.count(), 4)
		c.post().expect(t, 200, "ok") // the upstream was not at fault
	})
}

func TestRequestOutlastsAFaultOfTheWholeNetwork(t *testing.T) {
	forAll(t, []transport{inline, overH2}, func(t *testing.T, tr transport) {
		a, drop := tr.lossy(t)
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		dropAll := func(all bool) {
			drop(all)
			check(mock.DropPackets(a.listener.(*net.TCPListener), all))
		}
		a.does(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			dropAll(true)
			time.Sleep(4 * time.Second)
			dropAll(false)
			after(2*time.Second, answers(200, "paid"))(w, r)
		})
		c.post().expect(t, 200, "paid")
	})
}

func TestSlowReadersAndSlowAnswersAreLeftAlone(t *testing.T) {
	forAll(t, transports, func(t *testing.T, tr transport) {
		const pause = 4 * time.Second
		body := noise(12 << 20)
		a := tr.upstream(t, "A").on("/upload", after(pause, digests)).on("/report", after(pause, answers(200, "done"))).on("/download", answers(200, body))
		a.on("/stream", func(w http.ResponseWriter, r *http.Request) {
			check(http.NewResponseController(w).Flush())
			after(pause, answers(200, "event"))(w, r)
		})
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		upload, report := later(func() reply { return c.do("POST", "/upload", body) }), later(func() reply { return c.get("/report") })
		_, download := c.dial(request("GET /download", "", ""))
		c.get("/stream").expect(t, 200, "event")
		equal(t, "download", digest(readReply(download).expect(t, 200).body), digest(body))
		receive(t, upload).expect(t, 200, digest(body))
		receive(t, report).expect(t, 200, "done")
		equal(t, "requests at A", a.count(), 4)
	})
}

// By default a gRPC server ends a connection at its third ping.
func TestQuietGRPCStreamIsLeftAlone(t *testing.T) {
	t.Parallel()
	address, server, checks := mock.FreeAddress(), grpc.NewServer(), health.NewServer()
	grpc_health_v1.RegisterHealthServer(server, checks)
	listener := must(net.Listen("tcp", address))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	c := newCaddy(t).secure().start("resilient_proxy h2c://%s", address)
	conn := must(grpc.NewClient("passthrough:///"+c.address, grpc.WithTransportCredentials(credentials.NewTLS(trustMock()))))
	defer conn.Close()
	watch := must(grpc_health_v1.NewHealthClient(conn).Watch(t.Context(), new(grpc_health_v1.HealthCheckRequest)))
	must(watch.Recv())
	defer time.AfterFunc(6*time.Second, checks.Shutdown).Stop()
	equal(t, "event", must(watch.Recv()).GetStatus(), grpc_health_v1.HealthCheckResponse_NOT_SERVING)
}

func TestRequestsWaitForRoomInAUnixSocketsBacklog(t *testing.T) {
	t.Parallel()
	released := make(chan struct{})
	a := inline.dead(t, "A")
	a.address, a.slots = "unix/"+socketPath(t), 1
	a.listening = func(l net.Listener) {
		check(must(l.(syscall.Conn).SyscallConn()).Control(func(fd uintptr) { check(syscall.Listen(int(fd), 1)) }))
	}
	a.configure = func(s *http.Server) { s.SetKeepAlivesEnabled(false) }
	c := startCaddy(t, "resilient_proxy %s", a.start())
	c.get("/").expect(t, 200)
	a.does(until(released))
	failed := make(chan int)
	go func() { failed <- atOnce(50, c.post) }()
	eventually(t, "most are held", func() bool { return c.pools()[0].Held >= 47 })
	close(released)
	equal(t, "failed", receive(t, failed), 0)
	equal(t, "requests at A", a.count(), 51)
}
