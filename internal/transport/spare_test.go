package transport

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// fullUpstream serves one open connection, and accepts another only when told to.
type fullUpstream struct {
	Trip
	open    *http1.Conn
	accept  chan struct{}
	dialing atomic.Int32
}

func withFullUpstream(t *testing.T, test func(*testing.T, *fullUpstream)) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	socket, err := net.Dial("tcp", listener.Addr().String()) // a pool can check only a real socket
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(epoch.Add(time.Hour)))
		transport := &http.Transport{MaxIdleConnsPerHost: 32, IdleConnTimeout: time.Minute, TLSClientConfig: &tls.Config{RootCAs: mock.CertificatePool()}}
		u := &fullUpstream{accept: make(chan struct{})}
		u.Endpoint = &Endpoint{Host: "127.0.0.1"}
		u.Client = &Client{http: &reverseproxy.HTTPTransport{TLS: new(reverseproxy.TLSConfig), Transport: transport}, dial: u.dial, options: http1.Options{Transport: transport}}
		u.open = u.Endpoint.Pool.NewConn(socket, nil, &u.Client.options)
		test(t, u)
		u.Endpoint.Pool.CloseIdle()
		time.Sleep(time.Minute)
	})
}

func (u *fullUpstream) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	u.dialing.Add(1)
	defer u.dialing.Add(-1)
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-u.accept:
		ours, theirs := net.Pipe()
		go func() {
			_, _ = io.Copy(io.Discard, tls.Server(theirs, &tls.Config{Certificates: []tls.Certificate{mock.Certificate()}}))
		}()
		return ours, nil
	}
}

// reuse makes a trip that must get the open connection, which is released after so long.
func (u *fullUpstream) reuse(t *testing.T, after time.Duration) (waited time.Duration) {
	start := time.Now()
	time.AfterFunc(after, u.open.Release)
	if _, released := u.dialOrReuse(t.Context()); released != u.open {
		t.Fatal("the trip did not get the open connection")
	}
	return time.Since(start)
}

func (u *fullUpstream) expectDials(t *testing.T, after time.Duration, want int32) {
	t.Helper()
	time.Sleep(after)
	synctest.Wait()
	if got := u.dialing.Load(); got != want {
		t.Errorf("%d dials are under way, want %d", got, want)
	}
}

func TestOneSpareDialStandsForTheNextTripUntilItsTimeIsUp(t *testing.T) {
	withFullUpstream(t, func(t *testing.T, u *fullUpstream) {
		const soon = time.Millisecond
		if first, next := u.reuse(t, soon), u.reuse(t, soon); first != minRaceDelay || next != soon {
			t.Errorf("the trips waited %v and %v", first, next)
		}
		u.expectDials(t, spareDialTimeout-2*soon, 1)
		u.expectDials(t, soon, 0)
	})
}

func TestASpareDialCountsAgainstMaxConnsPerHost(t *testing.T) {
	withFullUpstream(t, func(t *testing.T, u *fullUpstream) {
		u.permits = u.Endpoint.Pool.Permits(2)
		expectTaken := func(want int) {
			if got := len(u.permits); got != want {
				t.Errorf("%d permits are taken, want %d", got, want)
			}
		}
		u.permits.Try()
		time.AfterFunc(2*minRaceDelay, func() { expectTaken(1) })
		u.reuse(t, 3*minRaceDelay)
		expectTaken(2)
		u.expectDials(t, spareDialTimeout, 0)
		expectTaken(1)
	})
}

func TestASpareThatNoTripWantsEndsTheOthers(t *testing.T) {
	// Where no handshake has been in time, that holds only for the first burst.
	for inTime, dialsLeft := range map[bool][]int32{true: {0, 0}, false: {0, 1}} {
		withFullUpstream(t, func(t *testing.T, u *fullUpstream) {
			if inTime {
				go func() { u.accept <- struct{}{} }()
				d, _ := u.dialOrReuse(t.Context())
				defer d.conn.Close()
			}
			for _, left := range dialsLeft {
				u.reuse(t, 3*minRaceDelay)
				u.reuse(t, 3*minRaceDelay)
				u.expectDials(t, 0, 2)
				u.accept <- struct{}{}
				u.expectDials(t, time.Second, left)
			}
		})
	}
}
