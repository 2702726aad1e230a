package http1

import (
	"cmp"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const ms = time.Millisecond

// site is an upstream and its load. Each of its times varies at random.
type site struct {
	slots  int           // for connections, or 0 for plenty
	puma   bool          // its slots are threads, which leave a connection that is idle for 200 ms or has had ten turns
	accept time.Duration // for each new connection, one at a time
	setup  time.Duration // for each new connection, side by side
	work   time.Duration
	boot   time.Duration // it accepts nothing for so long
	cold   bool          // it has had no request before

	clients int // that send in turn
	pause   time.Duration
	rate    int // of requests a second from others
	burst   int
}

// slotted is the upstream's end of a connection.
type slotted struct {
	net.Conn
	slots chan struct{}
	held  atomic.Bool
	turns int
	leave *time.Timer
}

func (s *slotted) take() {
	s.slots <- struct{}{}
	s.held.Store(true)
	s.turns = 0
}

func (s *slotted) Close() error {
	if s.held.Swap(false) {
		<-s.slots
	}
	return nil
}

// siteRun is one run of a site, through our pool or through one that only keeps 32, as stock's does.
type siteRun struct {
	site
	pool    *Pool
	options *Options
	stock   bool

	free, acceptor                           chan struct{}
	dials, closes, backlog, requests, waited atomic.Int64

	mu     sync.Mutex
	random *rand.Rand
}

// sleep takes mean, give or take a share of it.
func (r *siteRun) sleep(mean time.Duration, spread float64) {
	r.mu.Lock()
	factor := 1 + spread*(2*r.random.Float64()-1)
	r.mu.Unlock()
	time.Sleep(time.Duration(float64(mean) * factor))
}

func (r *siteRun) dial() *Conn {
	r.dials.Add(1)
	r.backlog.Add(1)
	c, end := r.pool.pipe(r.options, true), &slotted{slots: r.free}
	c.socket = end
	r.acceptor <- struct{}{}
	end.take()
	r.sleep(r.accept, 0.3)
	<-r.acceptor
	r.backlog.Add(-1)
	r.sleep(r.setup, 0.3)
	return c
}

func (r *siteRun) request() {
	start, done := time.Now(), func(bool) {}
	c := r.pool.Take(r.options, false)
	if c == nil {
		if !r.stock {
			done = r.pool.AwaitAccept()
		}
		c = r.dial()
	}
	end := c.socket.(*slotted)
	if end.leave != nil && !end.leave.Stop() {
		end.take()
	}
	r.sleep(r.work, 0.5)
	done(true)
	r.requests.Add(1)
	r.waited.Add(int64(time.Since(start)))
	if end.turns++; r.puma && end.turns >= 10 && r.backlog.Load() > 0 {
		if r.closes.Add(1)%3 == 0 {
			c.close() // the next accept may be seen first
		} else {
			c.discard()
		}
		return
	}
	if r.puma {
		end.leave = time.AfterFunc(200*ms, func() { _ = end.Close() })
	}
	c.Release()
}

func (r *siteRun) load() {
	if !r.cold {
		r.request()
		r.request()
	}
	if r.boot > 0 {
		r.pool.CloseIdle()
		r.acceptor <- struct{}{}
		time.AfterFunc(r.boot, func() { <-r.acceptor })
	}
	var running sync.WaitGroup
	end := time.Now().Add(6 * time.Second)
	for range r.clients {
		running.Go(func() {
			for time.Now().Before(end) {
				r.request()
				r.sleep(r.pause, 1)
			}
		})
	}
	for range r.burst {
		running.Go(r.request)
	}
	for r.rate > 0 && time.Now().Before(end) {
		running.Go(r.request)
		r.sleep(time.Second/time.Duration(r.rate), 1)
	}
	running.Wait()
}

// run gives the connections made, and the mean time for a request.
func (s site) run(t *testing.T, stock bool, seed uint64) (dials, wait float64) {
	r := &siteRun{site: s, stock: stock, random: rand.New(rand.NewPCG(seed, 0))}
	synctest.Test(t, func(*testing.T) {
		r.free, r.acceptor = make(chan struct{}, cmp.Or(s.slots, 10_000)), make(chan struct{}, 1)
		r.pool, r.options = newTestPool()
		r.options.KeepSurplus, r.options.IdleConnTimeout = !stock, 3*time.Second
		r.load()
		r.pool.CloseIdle()
		time.Sleep(sweepInterval)
	})
	return float64(r.dials.Load()), float64(r.waited.Load()) / float64(r.requests.Load())
}

// overStock gives our figures as multiples of stock's. They are medians, since no seed fixes the order of goroutines.
func (s site) overStock(t *testing.T) (connections, wait float64) {
	const runs = 5
	var dials, waits []float64
	for seed := range uint64(runs) {
		ourDials, ourWait := s.run(t, false, seed)
		stockDials, stockWait := s.run(t, true, seed)
		dials, waits = append(dials, ourDials/stockDials), append(waits, ourWait/stockWait)
	}
	slices.Sort(dials)
	slices.Sort(waits)
	t.Logf("%.2f times stock's connections, and %.2f times its wait", dials[runs/2], waits[runs/2])
	return dials[runs/2], waits[runs/2]
}

func TestSlowNewConnectionsDoNotCallForMore(t *testing.T) {
	for name, s := range map[string]site{
		"no pauses":             {accept: 40 * ms, work: 10 * ms, clients: 24},
		"short pauses":          {accept: 20 * ms, work: 5 * ms, clients: 40, pause: 20 * ms},
		"long pauses":           {accept: 20 * ms, work: 10 * ms, clients: 100, pause: 150 * ms},
		"a heavy load":          {accept: 20 * ms, work: 50 * ms, rate: 500, burst: 50},
		"slow work":             {accept: 20 * ms, work: 150 * ms, clients: 100, pause: 300 * ms},
		"a restart":             {accept: 20 * ms, work: 10 * ms, boot: time.Second, clients: 40, pause: 50 * ms},
		"very slow accepts":     {accept: 150 * ms, work: 10 * ms, clients: 12, pause: 100 * ms},
		"slow setup":            {setup: 300 * ms, work: 10 * ms, rate: 30},
		"slow setup under load": {setup: time.Second, work: 20 * ms, rate: 100},
	} {
		t.Run(name, func(t *testing.T) {
			if connections, wait := s.overStock(t); connections > 1.4 || wait > 1.25 {
				t.Error("want about as many and as long")
			}
		})
	}
}

func TestIdleConnectionsMakeWayForABacklog(t *testing.T) {
	for name, c := range map[string]struct {
		site
		wait float64
	}{
		"Puma after a burst":       {site{slots: 8, puma: true, work: 6 * ms, rate: 50, burst: 100}, 0.5},
		"a busy Puma":              {site{slots: 4, puma: true, work: 15 * ms, rate: 100, burst: 100}, 0.4},
		"a Puma with slow work":    {site{slots: 32, puma: true, work: 80 * ms, rate: 200, boot: time.Second}, 1.05},
		"Puma after a restart":     {site{slots: 8, puma: true, work: 6 * ms, rate: 200, boot: time.Second}, 0.75},
		"Puma first met in a boot": {site{slots: 8, puma: true, work: 6 * ms, rate: 200, boot: time.Second, cold: true}, 0.75},
		"few slots and a burst":    {site{slots: 4, work: 10 * ms, burst: 40}, 0.02},
		"few slots and pauses":     {site{slots: 8, work: 15 * ms, clients: 40, pause: 100 * ms}, 0.05},
		"one slot":                 {site{slots: 1, work: 6 * ms, clients: 3, pause: 5 * ms}, 0.8},
	} {
		t.Run(name, func(t *testing.T) {
			if _, wait := c.overStock(t); wait > c.wait {
				t.Errorf("want at most %v times its wait", c.wait)
			}
		})
	}
}

// withWaiter runs a pool where a new connection has no answer, and an older one is released just before that is noticed.
func withWaiter(t *testing.T, history func(*accepts), run func(t *testing.T, pool *Pool, made time.Time)) {
	synctest.Test(t, func(t *testing.T) {
		pool, options := newTestPool()
		history(&pool.accepts)
		made, done := time.Now(), pool.AwaitAccept()
		time.Sleep(acceptDelay - ms)
		pool.pipe(options, true).Release()
		run(t, pool, made)
		done(false)
		pool.CloseIdle()
		time.Sleep(sweepInterval)
	})
}

func TestIdleConnectionMakesWayOnTimeThoughNoOtherRequestComes(t *testing.T) {
	for want, history := range map[time.Duration]func(*accepts){
		100 * ms:  func(a *accepts) { a.longest = ms },
		120 * ms:  func(a *accepts) { a.longest, a.acceptedAt = ms, time.Now().Add(50*ms) }, // it must be idle for 20 ms
		520 * ms:  func(a *accepts) { a.longest = 170 * ms },
		5139 * ms: func(a *accepts) { a.longest = 1710 * ms }, // after two sweeps
	} {
		withWaiter(t, history, func(t *testing.T, pool *Pool, made time.Time) {
			for pool.idle() > 0 {
				time.Sleep(ms)
				synctest.Wait()
			}
			if took := time.Since(made); took != want {
				t.Errorf("closed after %v, want %v", took, want)
			}
		})
	}
}

func TestLongPollOnANewConnectionKeepsNoTimerGoing(t *testing.T) {
	for _, longest := range []time.Duration{0, 30 * time.Second} {
		withWaiter(t, func(a *accepts) { a.longest = longest }, func(t *testing.T, pool *Pool, _ time.Time) {
			time.Sleep(30 * time.Second)
			synctest.Wait()
			if pool.idle() != 1 || pool.rechecking {
				t.Errorf("with a longest request of %v, %d are idle and rechecking is %v", longest, pool.idle(), pool.rechecking)
			}
		})
	}
}
