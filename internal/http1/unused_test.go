package http1

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestAnUnusedConnectionIsTakenFirstOrClosed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, options := newTestPool()
		for _, wanted := range []bool{true, false} {
			spare, closed := pool.pipe(options, false), make(chan bool)
			spare.Release()
			go func() { closed <- spare.CloseIfUnwanted() }()
			time.Sleep(spareAfter / 2)
			pool.pipe(options, true).Release()
			if wanted {
				if pool.Take(options, false) != spare {
					t.Fatal("a used connection was taken first")
				}
				spare.wrote = true
				spare.Release()
			}
			if <-closed == wanted {
				t.Errorf("closed is %v, and so is wanted", wanted)
			}
		}
		pool.CloseIdle()
		time.Sleep(sweepInterval)
	})
}

func TestOnlyAUsedConnectionOutlastsARequestThatDeclinesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, options := newTestPool()
		for _, used := range []bool{true, false} {
			pool.pipe(options, used).Decline()
			if kept := pool.Take(options, false) != nil; kept != used {
				t.Errorf("kept is %v where used is %v", kept, used)
			}
		}
		time.Sleep(sweepInterval)
	})
}

// gunicorn waits without end for a first request, and 2 s for each later one.
func TestAnUnusedConnectionShowsNothingOfTheIdleTimeout(t *testing.T) {
	for _, used := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			pool, options := newTestPool()
			c := pool.pipe(options, used)
			c.secure = true
			c.Release()
			time.Sleep(assumedTimeout * 3 / 4)
			if pool.Take(options, true) != nil || (len(pool.conns) == 1) != used {
				t.Errorf("%d are idle after a POST has passed over one whose used is %v", len(pool.conns), used)
			}
			c = pool.pipe(options, used)
			c.secure = true
			c.Release()
			time.Sleep(5 * assumedTimeout)
			c = pool.Take(options, false)
			c.socket = answered{c.socket, strings.NewReader("HTTP/1.1 204 No Content\r\n\r\n")}
			x := Exchange{Request: httptest.NewRequest(http.MethodGet, "/", nil)}
			if _, err := x.Do(context.Background(), c); err != nil {
				t.Fatal(err)
			}
			if pool.Safe(assumedTimeout) != used {
				t.Errorf("safe is %v where used is %v", !used, used)
			}
			pool.CloseIdle()
			time.Sleep(sweepInterval)
		})
	}
}

// answered is a connection that takes any request, and has its response ready.
type answered struct {
	net.Conn
	response io.Reader
}

func (a answered) Read(p []byte) (int, error) { return a.response.Read(p) }

func (answered) Write(p []byte) (int, error) { return len(p), nil }
