package retries

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/failopen"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/replay"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func newPool(t *testing.T, config upstreams.Config, sizes ...int) *upstreams.Pool {
	config.Notify = func(hosts.Change) {}
	config.Policy, _ = balance.Load(caddy.Context{}, nil)
	for priority, size := range sizes {
		b := &upstreams.Backend{Name: fmt.Sprint(priority), Priority: priority}
		for n := range size {
			b.Upstreams = append(b.Upstreams, &reverseproxy.Upstream{Dial: fmt.Sprintf("127.0.0.%d:%d", priority+1, n+1)})
		}
		if err := b.Provision(caddy.Context{}, new(transport.Client)); err != nil {
			t.Fatal(err)
		}
		config.Backends = append(config.Backends, b)
	}
	pool := upstreams.NewPool(config, nil, nil)
	pool.Activate()
	t.Cleanup(func() { pool.Close(new(sync.WaitGroup)) })
	return pool
}

// world is a random config, and a network in which anything can happen to an attempt.
type world struct {
	t       *testing.T
	policy  *Policy
	history *history.History
	pool    *upstreams.Pool

	mu                     sync.Mutex
	open, repeats, rescued int
	inFlight               map[string]int
}

func newWorld(t *testing.T, random *rand.Rand) *world {
	ms := func(choices ...time.Duration) time.Duration { return oneOf(random, choices...) * time.Millisecond }
	p := &Policy{
		On:         oneOf(random, nil, nil, []string{"5xx", "errors"}, []string{"timeout"}),
		Buffer:     oneOf(random, nil, new(int64(0)), new(int64(5000)), new(int64(100_000))),
		Timeout:    caddy.Duration(ms(0, 0, 400)),
		Hedge:      oneOf(random, nil, &Hedge{}, &Hedge{Delay: caddy.Duration(ms(20))}),
		Budget:     oneOf(random, nil, &Budget{Percent: new(10.0), PerSecond: new(0.2)}),
		MaxRetries: oneOf(random, nil, nil, new(0), new(1), new(4)), TryDuration: ms(0, 0, 700), TryInterval: ms(0, 0, 30),
		Match:   oneOf(random, nil, caddyhttp.MatcherSets{{caddyhttp.MatchMethod{"PUT"}}}),
		CanRace: random.IntN(3) > 0, CanHedge: true, ReadyHeader: true,
	}
	if err := p.Provision(); err != nil {
		t.Fatal(err)
	}
	ejects := random.IntN(2) == 0
	config := upstreams.Config{
		FailOpen:         oneOf(random, nil, &failopen.Policy{}),
		EjectUnreachable: ejects, EjectFaulty: ejects, Passive: reverseproxy.PassiveHealthChecks{UnhealthyRequestCount: oneOf(random, 0, 2), FailDuration: caddy.Duration(ms(0, 100))},
	}
	return &world{t: t, policy: p, history: history.New(), pool: newPool(t, config, 1+random.IntN(4), random.IntN(2)), inFlight: make(map[string]int)}
}

// client is one request, and the Sender of its attempts.
type client struct {
	*world
	random  *rand.Rand
	request *http.Request
	content []byte
	body    *replay.Body

	attempts, actedOn int
}

func (c *client) Describe(a *Attempt) *http.Request { return a.Request }
func (c *client) HasFallback() bool                 { return false }
func (c *client) Log(*Attempt)                      {}

func (c *client) Prepare(a *Attempt) (Trip, *outcome.Error) {
	a.Request = c.request
	c.attempts++
	return &fakeTrip{c, a.Lease.Host.Address, rand.New(rand.NewPCG(c.random.Uint64(), 0))}, nil
}

type fakeTrip struct {
	*client
	address string
	random  *rand.Rand
}

func (*fakeTrip) CheckTime() time.Duration { return 0 }

func (f *fakeTrip) Reserve() bool { return f.random.IntN(2) == 0 }

func (f *fakeTrip) takes(ctx context.Context, choices ...time.Duration) bool {
	select {
	case <-time.After(oneOf(f.random, choices...) * time.Millisecond):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

func (f *fakeTrip) note(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}

func (f *fakeTrip) Do(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error) {
	f.note(func() {
		if f.inFlight[f.address]++; f.pool.Passive.UnhealthyRequestCount > 0 && f.inFlight[f.address] > 2 {
			f.t.Error("max_requests was passed")
		}
	})
	defer f.note(func() { f.inFlight[f.address]-- })
	if !f.takes(ctx, 0, 0, 1, 250, 900) {
		return nil, outcome.Interrupted(ctx)
	}
	if f.random.IntN(5) == 0 {
		return nil, outcome.Dial(errors.New("refused"))
	}
	if gate != nil && !gate() {
		return nil, outcome.Interrupted(ctx)
	}
	fate := f.random.IntN(10)
	if fate != 0 {
		f.note(func() {
			if f.actedOn++; f.actedOn > 1 {
				f.repeats++
			}
		})
	}
	if f.upload(ctx); !f.takes(ctx, 0, 5, 20, 300) {
		err := outcome.Interrupted(ctx)
		err.Sent = true
		return nil, err
	}
	res := &http.Response{StatusCode: oneOf(f.random, 200, 200, 500, 503), Header: http.Header{}, ContentLength: -1}
	switch fate {
	case 0:
		res.StatusCode, res.Header = 503, http.Header{upstreamStateHeader: {"refused"}, "Retry-After": {"0"}}
	case 1, 2:
		return nil, outcome.Response(io.EOF, false, fate == 1)
	case 3:
		return nil, outcome.Response(os.ErrDeadlineExceeded, false, false)
	}
	f.note(func() { f.open++ })
	res.Body = closer{strings.NewReader(fmt.Sprint(res.StatusCode)), sync.OnceFunc(func() { f.note(func() { f.open-- }) })}
	return res, nil
}

// upload reads some or all of the body.
func (f *fakeTrip) upload(ctx context.Context) {
	if f.body == nil {
		return
	}
	source, err := f.body.Open(nil)
	if err != nil {
		f.t.Error("an attempt was made without the start of the body")
		return
	}
	defer source.Close()
	defer context.AfterFunc(ctx, func() { _ = source.Close() })()
	limit := oneOf[int64](f.random, 0, 3000, 90_000, 1<<30, 1<<30)
	got, err := io.ReadAll(io.LimitReader(source, limit))
	if !bytes.HasPrefix(f.content, got) || err == nil && int64(len(got)) < limit && len(got) != len(f.content) {
		f.t.Errorf("an attempt read %d bytes that are not the client's %d", len(got), len(f.content))
	}
}

type closer struct {
	io.Reader
	close func()
}

func (c closer) Close() error {
	c.close()
	return nil
}

// trickle is a client that takes its time.
type trickle struct{ io.Reader }

func (t trickle) Read(p []byte) (int, error) {
	time.Sleep(2 * time.Millisecond)
	return t.Reader.Read(p[:min(len(p), 7000)])
}

func (w *world) request(random *rand.Rand) {
	time.Sleep(time.Duration(random.IntN(2000)) * time.Millisecond)
	ctx, cancel := context.WithTimeout(context.WithValue(w.t.Context(), caddy.ReplacerCtxKey, caddy.NewEmptyReplacer()), oneOf(random, 10*time.Millisecond, 260*time.Millisecond, time.Hour, time.Hour))
	defer cancel()
	c := &client{world: w, random: random, content: make([]byte, oneOf(random, 0, 0, 10, 5000, 5001, 150_000))}
	_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32())}).Read(c.content)
	c.request = (&http.Request{Method: oneOf(random, "GET", "POST", "PUT"), URL: new(url.URL), Body: io.NopCloser(trickle{bytes.NewReader(c.content)})}).WithContext(ctx)
	if len(c.content) > 0 {
		c.body = w.policy.NewBody(c.request, oneOf(random, -1, int64(len(c.content))), new([]byte))
		defer c.body.Release(time.Second)
	}
	run, start := Run{Policy: w.policy, History: w.history, Pool: w.pool, Sender: c, Request: c.request, Body: c.body, Seed: random.Uint64()}, time.Now()
	defer run.Close()
	a, err := run.Do(ctx, start)

	w.mu.Lock()
	if a != nil && a.Response.StatusCode == http.StatusOK && run.repeats > 0 {
		w.rescued++
	}
	w.mu.Unlock()
	p := w.policy
	consented := p.Match == nil && c.request.Method == "GET" || p.Match != nil && c.request.Method == "PUT"
	switch {
	case (a == nil) == (err == nil):
		w.t.Error("expected a response or an error")
	case c.actedOn > 1+run.freeResends && !consented, run.freeResends > 0 && c.request.Method != "GET":
		w.t.Errorf("a %s was acted on %d times: %v", c.request.Method, c.actedOn, &run)
	case p.MaxRetries != nil && c.attempts > *p.MaxRetries+1+run.freeResends, p.MaxRetries != nil && *p.MaxRetries == 0 && c.attempts > 1, c.attempts != run.Retries()+1 && c.attempts > 0:
		w.t.Errorf("%d attempts: %v", c.attempts, &run)
	case p.MaxRetries == nil && p.TryDuration == 0 && c.actedOn > 2:
		w.t.Errorf("acted on %d times by default: %v", c.actedOn, &run)
	case p.Timeout > 0 && time.Since(start) > time.Duration(p.Timeout):
		w.t.Errorf("took %v: %v", time.Since(start), &run)
	case a != nil:
		if body, _ := io.ReadAll(a.Response.Body); string(body) != fmt.Sprint(a.Response.StatusCode) {
			w.t.Errorf("the response's body is %q", body)
		}
	}
}

func TestAttemptLoopKeepsItsPromises(t *testing.T) {
	const requests = 30
	repeats := 0
	for seed := range uint64(400) {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, rand.New(rand.NewPCG(seed, 0)))
			var clients sync.WaitGroup
			for n := range uint64(requests) {
				clients.Go(func() { w.request(rand.New(rand.NewPCG(seed, n+1))) })
			}
			clients.Wait()
			repeats += w.repeats
			// The budget gives back what a repeat that succeeded took, and a repeat after an error may be free.
			counts := w.history.Counts()
			charged := int(counts.Retries["500"]+counts.Retries["503"]+counts.Hedges) - w.rescued
			if allowed := requests*w.policy.percent/100 + w.policy.perSecond*10; float64(charged) > allowed {
				t.Errorf("%d repeats, with a budget of %v", charged, allowed)
			}
			status, busy := w.pool.Status(), 0
			for _, b := range status.Backends {
				for _, u := range b.Upstreams {
					busy += max(u.InFlight, -u.InFlight)
				}
			}
			if busy != 0 || status.Held != 0 || w.open != 0 || replay.Recorded() != 0 {
				t.Errorf("left over: %d slots, %d waiters, %d responses, %d bytes", busy, status.Held, w.open, replay.Recorded())
			}
			if t.Failed() {
				t.Logf("seed %d: %+v", seed, w.policy)
			}
		})
	}
	if repeats < 200 {
		t.Errorf("only %d repeats: the worlds are too kind to test anything", repeats)
	}
}
