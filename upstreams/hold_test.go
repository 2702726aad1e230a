package upstreams

import (
	"net/http"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outage"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// restarting is a pool whose one upstream has answered in usual, and is now away for the given time.
func restarting(t *testing.T, usual, away time.Duration) *Pool {
	var backAt atomic.Int64
	rules := hosts.Rules{EjectUnreachable: true, HidesFaults: true}
	probing := hosts.Probing{Ping: func(*hosts.Host) bool { return time.Now().UnixNano() >= backAt.Load() }}
	p := newTestPool(t, Config{Backends: []*Backend{staticBackend(0, 1)}, Policy: policy(t, "adaptive"), Hold: outage.DefaultHold, Rules: rules, Probing: probing})
	for range 20 {
		lease := acquire(t, p)
		time.Sleep(usual)
		answer(lease)
	}
	backAt.Store(time.Now().Add(away).UnixNano())
	lease := acquire(t, p)
	lease.Report(hosts.Report{Err: outcome.Dial(syscall.ECONNREFUSED)}, time.Now())
	lease.Release()
	return p
}

func answer(l *Lease) {
	l.Report(hosts.Report{Status: http.StatusOK, Waited: time.Since(l.Start)}, time.Now())
	l.Release()
}

func TestHeldRequestGoesOnSoonAfterTheReturn(t *testing.T) {
	for _, away := range []time.Duration{time.Millisecond, 1234 * time.Millisecond, 9900 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			p := restarting(t, time.Millisecond, away)
			start := time.Now()
			lease := acquire(t, p)
			if late := time.Since(start) - away; lease == nil || late < 0 || late > 2*outage.Step {
				t.Fatalf("away for %v: got %v after %v", away, lease, time.Since(start))
			}
			answer(lease)
		})
	}
}

func TestHoldEndsTenSecondsIntoTheOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := restarting(t, time.Millisecond, time.Hour)
		start := time.Now()
		var requests sync.WaitGroup
		for _, at := range []time.Duration{3 * time.Second, 9 * time.Second, 11 * time.Second} {
			requests.Go(func() {
				time.Sleep(at)
				if lease := acquire(t, p); lease != nil { // the last resort, as without a hold
					lease.Release()
				}
				if want := max(at, 10*time.Second); time.Since(start) != want {
					t.Errorf("a request at %v waited until %v, want %v", at, time.Since(start), want)
				}
			})
		}
		requests.Wait()
	})
}

func TestCatchingUpFollowsTheUpstreamsCapacity(t *testing.T) {
	const held, work = 1000, 20 * time.Millisecond
	for workers, limits := range map[int]struct {
		inFlight int64
		time     time.Duration
	}{4: {40, held * work / 4 * 11 / 10}, held: {held, time.Second}} {
		synctest.Test(t, func(t *testing.T) {
			p := restarting(t, work, time.Second)
			start, free := time.Now(), make(chan struct{}, workers)
			var inFlight atomic.Int64
			var swamped atomic.Bool
			var requests sync.WaitGroup
			for range held {
				requests.Go(func() {
					lease := acquire(t, p)
					if inFlight.Add(1) > limits.inFlight {
						swamped.Store(true)
					}
					free <- struct{}{}
					time.Sleep(work)
					<-free
					inFlight.Add(-1)
					answer(lease)
				})
			}
			requests.Wait()
			if took := time.Since(start) - time.Second; swamped.Load() || took > limits.time {
				t.Errorf("%d workers: swamped %v, and took %v", workers, swamped.Load(), took)
			}
		})
	}
}

func TestNoRequestIsHeldForMoreThanTwiceTheHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const held, work = 1000, 200 * time.Millisecond // so catching up would take 200 s
		p := restarting(t, time.Millisecond, time.Second)
		start, worker := time.Now(), make(chan struct{}, 1)
		var requests sync.WaitGroup
		var longest atomic.Int64
		for range held {
			requests.Go(func() {
				lease := acquire(t, p)
				longest.Store(int64(time.Since(start)))
				worker <- struct{}{}
				time.Sleep(work)
				<-worker
				answer(lease)
			})
		}
		requests.Wait()
		if got := time.Duration(longest.Load()); got < 2*outage.DefaultHold || got > 2*outage.DefaultHold+time.Second {
			t.Errorf("the last was held for %v", got)
		}
	})
}
