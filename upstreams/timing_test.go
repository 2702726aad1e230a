package upstreams

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

func acquire(t *testing.T, p *Pool) *Lease {
	s := selectFrom(p, (&http.Request{URL: new(url.URL)}))
	lease, _ := s.Acquire(t.Context(), time.Now(), time.Time{}, nil)
	return lease
}

func TestEjectionDoublesAndGivesOneTrial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, start := newTestPool(t, Config{Backends: []*Backend{staticBackend(0, 2)}, Policy: policy(t, "first"), EjectUnreachable: true, EjectFaulty: true}), time.Now()
		var trials []time.Duration
		for time.Since(start) < 36*time.Second {
			lease, other := acquire(t, p), acquire(t, p)
			if lease.Host.Address == "127.0.0.1:1" {
				if trials = append(trials, time.Since(start)); len(trials) > 1 && other.Host == lease.Host {
					t.Error("a second request went with the trial")
				}
				lease.Report(hosts.Report{Err: outcome.Dial(errors.New("refused"))}, time.Now())
			}
			lease.Release()
			other.Release()
			time.Sleep(100 * time.Millisecond)
			synctest.Wait()
		}
		if got, want := fmt.Sprint(trials), "[0s 1s 3s 7s 15s 25s 35s]"; got != want {
			t.Errorf("got trials at %s, want %s", got, want)
		}
	})
}

func TestEjectedUpstreamIsPingedSoonerWhileItsPeerHasAQueue(t *testing.T) {
	const ms = time.Millisecond
	for lateBy, want := range map[time.Duration][2]time.Duration{0: {15 * time.Second, 16 * time.Second}, 100 * ms: {8 * time.Second, 9 * time.Second}} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			var pings atomic.Int64
			p := newTestPool(t, Config{
				Backends: []*Backend{staticBackend(0, 2)}, Policy: policy(t, "adaptive"), EjectUnreachable: true,
				Ping: func(*hosts.Host) bool { pings.Add(1); return time.Since(start) > 8*time.Second },
			})
			for seed := range uint64(2000) {
				synctest.Wait()
				s := new(Selection)
				s.Start(p, &http.Request{URL: new(url.URL)}, true, seed, time.Now())
				s.Protect = true
				lease, _ := s.Acquire(t.Context(), time.Now(), time.Time{}, nil)
				report, since := hosts.Report{Status: http.StatusOK, Waited: 10 * ms}, time.Since(start)
				if since > 5*time.Second {
					report.Waited += lateBy
				}
				if lease.Host.Address == "127.0.0.1:1" {
					if since > 8*time.Second {
						break
					}
					report = hosts.Report{Err: outcome.Dial(errors.New("refused"))}
				}
				time.Sleep(max(report.Waited, ms))
				lease.Report(report, time.Now())
				lease.Release()
			}
			if back := time.Since(start); back < want[0] || back > want[1] || pings.Load() > 16 {
				t.Errorf("with answers %v late, it had a request after %v and %d pings", lateBy, back, pings.Load())
			}
		})
	}
}

func TestUpstreamReturnsAfterAskingForAPause(t *testing.T) {
	for retryAfter, want := range map[time.Duration]time.Duration{-1: 5 * time.Second, 2 * time.Second: 2 * time.Second, time.Hour: 30 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			p, start := newTestPool(t, Config{Backends: []*Backend{staticBackend(0, 1)}, Policy: policy(t, "adaptive")}), time.Now()
			acquire(t, p).Pause("test", retryAfter)
			s := selectFrom(p, (&http.Request{URL: new(url.URL)}))
			if lease, _ := s.Acquire(t.Context(), start, start.Add(time.Minute), nil); lease == nil || time.Since(start) != want {
				t.Errorf("Retry-After %v: waited %v, want %v", retryAfter, time.Since(start), want)
			}
		})
	}
}

func TestQueueIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newTestPool(t, Config{Backends: []*Backend{staticBackend(0, 1)}, Policy: policy(t, "adaptive")})
		p.Override(Overrides{Upstreams: map[string]bool{"127.0.0.1:1": true}})
		wait := func() *outcome.Error {
			_, err := selectFrom(p, (&http.Request{URL: new(url.URL)})).Acquire(t.Context(), time.Now(), time.Now().Add(time.Hour), nil)
			return err
		}
		for range admission.MaxWaiters {
			go func() { _ = wait() }()
		}
		synctest.Wait()
		if err := wait(); p.Waiting(admission.Unavailable) != admission.MaxWaiters || err.Type != outcome.ConnectionLimit {
			t.Errorf("with %d waiting, got %v", p.Waiting(admission.Unavailable), err)
		}
	})
}

func TestAddressesFromRequestsTakeBoundedState(t *testing.T) {
	b := &Backend{Name: "default", Implicit: true, Upstreams: reverseproxy.UpstreamPool{{Dial: "{host}:1"}}}
	p := newTestPool(t, Config{Backends: []*Backend{b}, Policy: policy(t, "adaptive")})
	for n := range 3 * maxMemberSets {
		repl := caddy.NewEmptyReplacer()
		repl.Set("host", fmt.Sprint("tenant", n))
		s := selectFrom(p, (&http.Request{URL: new(url.URL)}).WithContext(context.WithValue(t.Context(), caddy.ReplacerCtxKey, repl)))
		lease, _ := s.Acquire(t.Context(), time.Now(), time.Time{}, nil)
		if want := fmt.Sprint("tenant", n, ":1"); lease.Host.Address != want {
			t.Fatalf("got %s, want %s", lease.Host.Address, want)
		}
		lease.Release()
	}
	if len(p.Hosts.All()) != maxMemberSets || len(p.Status().Backends[0].Upstreams) != 1 {
		t.Errorf("%d hosts are kept", len(p.Hosts.All()))
	}
}

func TestSlowConnectsRuleAPeerOutOnlyUntilTheRaceEnds(t *testing.T) {
	p := newTestPool(t, Config{Backends: []*Backend{staticBackend(0, 2)}, Policy: policy(t, "round_robin")})
	s := selectFrom(p, &http.Request{URL: new(url.URL)})
	next := func() *Lease {
		lease, _ := s.Acquire(t.Context(), time.Now(), time.Time{}, nil)
		return lease
	}
	slow := next()
	s.MarkTried(slow, false)
	s.MarkTried(s.Race(slow, slow), true)
	s.Untry(slow)
	slow.Host.Stalls = maxStalls
	during := next()
	s.NoteDelivered()
	if after := next(); during != nil || after == nil {
		t.Errorf("got %v during the race, and %v after it", during, after)
	}
}
