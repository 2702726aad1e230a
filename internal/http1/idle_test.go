package http1

import (
	"math"
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"
)

func newTestPool() (*Pool, *Options) {
	pool := new(Pool)
	pool.lostUntil.Store(math.MinInt64) // the test's clock is before the epoch
	return pool, &Options{Transport: &http.Transport{MaxIdleConnsPerHost: 32, IdleConnTimeout: time.Minute}, Yield: func() {}}
}

// pipe makes a connection that stays open and quiet.
func (p *Pool) pipe(options *Options, used bool) *Conn {
	socket, _ := net.Pipe()
	c := p.NewConn(socket, nil, options)
	c.wrote, c.quiet = used, func() bool { return true }
	return c
}

func (p *Pool) idle() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.conns)
}

func TestSurplusLastsOnlyWhileTheLoadNeedsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool, options := newTestPool()
		options.KeepSurplus = true
		// waves sends so many requests at once, ten times a second.
		waves := func(size int, length time.Duration) (dials int) {
			for range length / (100 * time.Millisecond) {
				conns := make([]*Conn, size)
				for i := range conns {
					if conns[i] = pool.Take(options, false); conns[i] == nil {
						conns[i] = pool.pipe(options, true)
						dials++
					}
				}
				for _, c := range conns {
					c.Release()
				}
				time.Sleep(100 * time.Millisecond)
			}
			return dials
		}
		if dials := waves(200, time.Second) + waves(120, 2*time.Second) + waves(200, time.Second); dials != 200 {
			t.Errorf("a load that swings made %d connections, want 200", dials)
		}
		if waves(120, 4*time.Second); pool.idle() != 120 {
			t.Errorf("%d are idle once the load has been lower for long, want 120", pool.idle())
		}
		if waves(5, 600*time.Millisecond); pool.idle() != 32 {
			t.Errorf("%d are idle just after a heavy load, want 32", pool.idle())
		}
		pool.CloseIdle()
		time.Sleep(sweepInterval)
	})
}

// The check that a connection is still open is left out, since it holds no lock.
func BenchmarkIdleLock(b *testing.B) {
	var pool Pool
	defer pool.CloseIdle()
	options := &Options{Transport: &http.Transport{MaxIdleConnsPerHost: 1000, IdleConnTimeout: time.Minute}}
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			c := pool.Take(options, false)
			if c == nil {
				c = pool.pipe(options, true)
			}
			c.Release()
		}
	})
}

func TestHandshakeClosesOnlyAConnectionThatItsRequestWillNotTake(t *testing.T) {
	const delay = 250 * time.Millisecond
	for _, c := range []struct {
		reuses bool
		idle   time.Duration
		kept   bool
	}{{true, spareAfter / 2, true}, {true, 2 * spareAfter, false}, {false, spareAfter / 2, false}} {
		synctest.Test(t, func(t *testing.T) {
			pool, options := newTestPool()
			done := pool.AwaitHandshake(delay, c.reuses)
			time.Sleep(delay - c.idle)
			pool.pipe(options, true).Release()
			time.Sleep(c.idle)
			synctest.Wait()
			done(false)
			if kept := pool.Take(options, false) != nil; kept != c.kept {
				t.Errorf("%+v: kept is %v", c, kept)
			}
			time.Sleep(sweepInterval)
		})
	}
}
