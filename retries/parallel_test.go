package retries

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"net/url"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

type fate string

const (
	refusesConnect fate = "refuses the connect"
	refusesStream  fate = "refuses the stream" // once the attempt has its send permit
	answers503     fate = "answers 503"
)

// step is what happens to one attempt.
type step struct {
	connect, answer time.Duration
	fate            fate
}

// script is a Sender whose attempts take its steps in turn. Later ones get a 503 at once.
type script struct {
	steps     []step
	attempts  int
	delivered atomic.Int32
}

func (*script) Describe(a *Attempt) *http.Request { return a.Request }
func (*script) HasFallback() bool                 { return false }
func (*script) Log(*Attempt)                      {}

func (s *script) Prepare(a *Attempt) (Trip, *outcome.Error) {
	a.Request = &http.Request{Method: http.MethodGet, URL: new(url.URL)}
	trip := scriptedTrip{s, step{fate: answers503}}
	if s.attempts < len(s.steps) {
		trip.step = s.steps[s.attempts]
	}
	s.attempts++
	return trip, nil
}

type scriptedTrip struct {
	*script
	step
}

func (scriptedTrip) CheckTime() time.Duration { return 0 }
func (scriptedTrip) Reserve() bool            { return false }

// Do ignores a cancellation, as if that came just too late.
func (s scriptedTrip) Do(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error) {
	time.Sleep(s.connect)
	switch {
	case s.fate == refusesConnect:
		return nil, outcome.Dial(errors.New("refused"))
	case gate != nil && !gate():
		return nil, outcome.Interrupted(ctx)
	}
	if time.Sleep(s.answer); s.fate == refusesStream {
		return nil, outcome.Refused(errors.New("refused"))
	}
	s.delivered.Add(1)
	return &http.Response{StatusCode: http.StatusServiceUnavailable, Body: http.NoBody}, nil
}

// deliveries runs a GET that is hedged after delay, and returns how many upstreams had it.
func deliveries(t *testing.T, delay time.Duration, steps ...step) (n int32) {
	synctest.Test(t, func(t *testing.T) {
		policy := &Policy{Hedge: &Hedge{Delay: caddy.Duration(delay)}, CanRace: true, CanHedge: true}
		if err := policy.Provision(); err != nil {
			t.Fatal(err)
		}
		s := &script{steps: steps}
		run := Run{Policy: policy, History: history.New(), Pool: newPool(t, upstreams.Config{}, 8), Sender: s, Request: &http.Request{Method: http.MethodGet, URL: new(url.URL)}}
		defer run.Close()
		_, _ = run.Do(t.Context(), time.Now())
		n = s.delivered.Load()
	})
	return n
}

func TestHedgeThatWasNeverSentLeavesTheOneRepeat(t *testing.T) {
	const ms = time.Millisecond
	for _, first := range []step{{0, 100 * ms, answers503}, {100 * ms, 0, answers503}} {
		for _, hedge := range []step{{0, 0, refusesConnect}, {0, 0, refusesStream}} {
			if n := deliveries(t, 20*ms, first, hedge); n != 2 {
				t.Errorf("%v, hedged by %v: delivered %d times, want 2", first, hedge, n)
			}
		}
	}
}

// A connect race starts at 250 ms, and one of its attempts may take the hedge's send permit.
func TestHedgeBesideAConnectRaceDeliversTwiceAtMost(t *testing.T) {
	const ms = time.Millisecond
	random := rand.New(rand.NewPCG(1, 0))
	for range 3000 {
		steps := make([]step, 4)
		for i := range steps {
			steps[i] = step{oneOf(random, 0, 30*ms, 110*ms, 320*ms, 400*ms), oneOf(random, 0, 70*ms, 500*ms), oneOf(random, refusesConnect, refusesStream, answers503, answers503)}
		}
		delay := oneOf(random, 20*ms, 300*ms)
		if n := deliveries(t, delay, steps...); n < 1 || n > 2 {
			t.Fatalf("%v, hedged after %v: delivered %d times", steps, delay, n)
		}
	}
}
