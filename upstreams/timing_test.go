package upstreams

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

func acquire(t *testing.T, p *Pool) *Lease {
	s := p.Select(new(http.Request), true)
	lease, _ := s.Acquire(t.Context(), time.Now(), time.Time{}, nil)
	return lease
}

func TestEjectionDoublesAndGivesOneTrial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, start := newTestPool(t, Config{Backends: []*Backend{staticBackend(0, 2)}, Policy: &Policy{kind: first}, Ejection: true}), time.Now()
		var trials []time.Duration
		for time.Since(start) < 36*time.Second {
			lease, other := acquire(t, p), acquire(t, p)
			if lease.Host.Address == "127.0.0.1:1" {
				if trials = append(trials, time.Since(start)); len(trials) > 1 && other.Host == lease.Host {
					t.Error("a second request went with the trial")
				}
				lease.Report(Report{Err: outcome.Dial(errors.New("refused"))}, time.Now())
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

func TestUpstreamReturnsAfterAskingForAPause(t *testing.T) {
	for retryAfter, want := range map[time.Duration]time.Duration{-1: 5 * time.Second, 2 * time.Second: 2 * time.Second, time.Hour: 30 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			p, start := newTestPool(t, Config{Backends: []*Backend{staticBackend(0, 1)}, Policy: &Policy{}}), time.Now()
			acquire(t, p).BackOff("test", retryAfter)
			s := p.Select(new(http.Request), true)
			if lease, _ := s.Acquire(t.Context(), start, start.Add(time.Minute), nil); lease == nil || time.Since(start) != want {
				t.Errorf("Retry-After %v: waited %v, want %v", retryAfter, time.Since(start), want)
			}
		})
	}
}

func TestSlowStartRisesFromATenth(t *testing.T) {
	start := time.Now()
	h := Host{warmingSince: start}
	if got := fmt.Sprintf("%.2f %.2f %.2f", h.warmth(time.Minute, start), h.warmth(time.Minute, start.Add(30*time.Second)), h.warmth(time.Minute, start.Add(time.Hour))); got != "0.10 0.55 1.00" {
		t.Error(got)
	}
}

func TestQueueIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newTestPool(t, Config{Backends: []*Backend{staticBackend(0, 1)}, Policy: &Policy{}})
		p.Drain("127.0.0.1:1", false)
		for n := range MaxHeld + 1 {
			s := p.Select(new(http.Request), true)
			_, w, err := s.pickOrQueue(nil, time.Now(), time.Now().Add(time.Hour))
			if full := n == MaxHeld; full != (w == nil) || full && err.Type != outcome.ConnectionLimit {
				t.Fatalf("request %d: got %v", n, err)
			}
		}
	})
}

func TestAddressesFromRequestsTakeBoundedState(t *testing.T) {
	b := &Backend{Name: "default", Implicit: true, static: []record{{address: "{host}:1", weight: 1}}}
	p := newTestPool(t, Config{Backends: []*Backend{b}, Policy: &Policy{}})
	for n := range 3 * maxViews {
		repl := caddy.NewEmptyReplacer()
		repl.Set("host", fmt.Sprint("tenant", n))
		s := p.Select(new(http.Request).WithContext(context.WithValue(t.Context(), caddy.ReplacerCtxKey, repl)), true)
		lease, _ := s.Acquire(t.Context(), time.Now(), time.Time{}, nil)
		if want := fmt.Sprint("tenant", n, ":1"); lease.Host.Address != want {
			t.Fatalf("got %s, want %s", lease.Host.Address, want)
		}
		lease.Release()
	}
	if len(p.hosts) != maxViews || len(p.Status().Backends[0].Upstreams) != 1 {
		t.Errorf("%d hosts are kept", len(p.hosts))
	}
}
