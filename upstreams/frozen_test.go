package upstreams

import (
	"net/http"
	"net/url"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// stuckOnce is a request without a body, whose first rescue works.
type stuckOnce struct {
	rescues *atomic.Int64
	rescued bool
}

func (*stuckOnce) UploadedAt() (time.Time, bool) { return time.Time{}, true }
func (*stuckOnce) HasFallback() bool             { return false }

func (s *stuckOnce) Stuck() bool {
	if s.rescued {
		return false
	}
	s.rescued = true
	s.rescues.Add(1)
	return true
}

// frozen is a pool whose first upstream has just stopped answering n requests, and a way to send it more.
func frozen(t *testing.T, n int) (send func(rescuable bool) *Lease, rescues *atomic.Int64) {
	rules := hosts.Rules{EjectUnreachable: true, HidesFaults: true}
	p := newTestPool(t, Config{Backends: []*Backend{staticBackend(0, 2)}, Policy: policy(t, "round_robin"), Rules: rules})
	rescues = new(atomic.Int64)
	send = func(rescuable bool) *Lease {
		s := selectFrom(p, &http.Request{Method: http.MethodGet, URL: &url.URL{Path: "/"}})
		s.Owner = &stuckOnce{rescues: rescues}
		s.SetRescuable(rescuable)
		lease, _ := s.Acquire(t.Context(), time.Now(), time.Time{}, nil)
		t.Cleanup(lease.Release)
		return lease
	}
	for i := range 20 + 2*n {
		if lease := send(true); i < 20 || !isFirst(lease) {
			answer(lease)
		}
	}
	return send, rescues
}

func isFirst(l *Lease) bool { return l.Host.Address == "127.0.0.1:1" }

func TestStuckRequestsAreRescuedAFewAtATime(t *testing.T) {
	for stuck, each := range map[int]int64{100: 32, 2000: 100} {
		synctest.Test(t, func(t *testing.T) {
			_, rescues := frozen(t, stuck)
			time.Sleep(950 * time.Millisecond)
			for step := range int64(4) {
				if got := rescues.Load(); got != step*each {
					t.Errorf("of %d, %d were rescued in %d steps, want %d in each", stuck, got, step, each)
				}
				time.Sleep(100 * time.Millisecond)
			}
		})
	}
}

func TestRequestThatAwaitsItsBodyIsStuckOnlyWhileItsUpstreamIsNotAnswering(t *testing.T) {
	for name, c := range map[string]struct {
		awaits, released bool
		others           int // that get no header, and are then given up
		want             int64
	}{
		"frozen":               {awaits: true, others: 3, want: 1},
		"too few others":       {awaits: true, others: 2},
		"released":             {awaits: true, released: true, others: 3},
		"it cannot be rescued": {others: 3},
	} {
		synctest.Test(t, func(t *testing.T) {
			send, rescues := frozen(t, 0)
			sendFirst := func() *Lease {
				lease := send(true)
				for ; !isFirst(lease); lease = send(true) {
					answer(lease)
				}
				return lease
			}
			lease := sendFirst()
			lease.Report(hosts.Report{Status: http.StatusOK, AwaitsBody: c.awaits}, time.Now())
			if c.released {
				lease.Release()
			}
			time.Sleep(50 * time.Millisecond)
			var others []*Lease
			for range c.others {
				others = append(others, sendFirst())
			}
			time.Sleep(1010 * time.Millisecond) // they are overdue, and leave before the next look
			for _, other := range others {
				other.Report(hosts.Report{Err: &outcome.Error{Class: outcome.Canceled, Sent: true}}, time.Now())
			}
			time.Sleep(time.Second)
			if got := rescues.Load(); got != c.want {
				t.Errorf("%s: %d were stuck, want %d", name, got, c.want)
			}
		})
	}
}

func TestFrozenUpstreamWaitsHalfAMinuteForATrialThatCouldBeRescued(t *testing.T) {
	for rescuable, want := range map[bool]time.Duration{true: 2 * time.Second, false: 32 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			send, _ := frozen(t, 3)
			start := time.Now()
			time.Sleep(1050 * time.Millisecond)
			for lease := send(rescuable); !isFirst(lease) && time.Since(start) < time.Minute; lease = send(rescuable) {
				answer(lease)
				time.Sleep(100 * time.Millisecond)
			}
			if got := time.Since(start).Round(time.Second); got != want {
				t.Errorf("rescuable %v: its trial came after %v, want %v", rescuable, got, want)
			}
		})
	}
}

func TestUpstreamWithTooFewStuckRequestsToBeEjectedWaitsAsLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newTestPool(t, Config{Backends: []*Backend{staticBackend(0, 2)}, Policy: policy(t, "adaptive")})
		// untilFirst answers in 5 ms, up to a request that goes to the first upstream.
		untilFirst := func() *Lease {
			for {
				s := new(Selection)
				s.Start(p, &http.Request{Method: http.MethodPost, URL: &url.URL{Path: "/"}}, false, uint64(time.Now().UnixNano()), time.Now())
				lease, _ := s.Acquire(t.Context(), time.Now(), time.Time{}, nil)
				if time.Sleep(5 * time.Millisecond); isFirst(lease) {
					return lease
				}
				answer(lease)
			}
		}
		for range 20 {
			answer(untilFirst())
		}
		defer untilFirst().Release()
		time.Sleep(time.Second)
		start := time.Now()
		defer untilFirst().Release()
		if got := time.Since(start).Round(time.Second); got != 29*time.Second {
			t.Errorf("the next POST went there after %v more, want 29s", got)
		}
	})
}
