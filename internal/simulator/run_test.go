package simulator

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/healthcheck"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outage"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/overload"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// run is one proxy's turn at a draw.
type run struct {
	*draw
	asStock bool
	replica uint64 // varies the proxy's and the network's randomness, and not the traffic
	start   time.Time

	pools   []*upstreams.Pool // one for each proxy
	policy  *retries.Policy
	history *history.History
	servers map[string]*upstream
	clients []client

	crasherRepeated atomic.Bool

	mu                      sync.Mutex
	crashes, failedConnects int
}

// client is one request, the Sender of its attempts, and how it ended.
type client struct {
	*request
	run          *run
	random       *rand.Rand
	http         *http.Request
	deliveries   int
	lost, served bool
	refused      bool // by one upstream, so another may serve
	took         time.Duration
	endedAt      time.Duration

	trips  int           // under way
	idleAt time.Time     // when there last came to be none
	held   time.Duration // in the proxy, with none
}

func (c *client) streams() bool { return c.route >= 0 && c.run.routes[c.route].kind == "stream" }

func (*client) Describe(a *retries.Attempt) *http.Request { return a.Request }
func (*client) HasFallback() bool                         { return false }
func (*client) Log(*retries.Attempt)                      {}

func (c *client) Prepare(a *retries.Attempt) (retries.Trip, *outcome.Error) {
	a.Request = c.http
	return &trip{upstream: c.run.servers[a.Lease.Host.Address], client: c, random: rand.New(rand.NewPCG(c.random.Uint64(), 0)), fresh: a.Fresh}, nil
}

// finish makes the request. Stock is also charged the load that we are allowed to add, though its request has still failed:
// a GET that was lost when its upstream died, or after a second's work, is made once more, but only the first that caused a crash. And an
// outage that we would have hidden does not spare it a request that crashes upstreams, or keeps a worker for longer than clients wait.
func (c *client) finish() {
	if c.run.asStock && c.method == http.MethodGet && c.work > c.run.patience && c.run.workers == 1 && c.run.upstreams > 1 {
		time.AfterFunc(outlier.MinPatience, func() { c.again(1 << 14) }) // it freezes its upstream, so we would rescue it
	}
	c.do(0)
	for try := 0; try < c.run.retries && !c.served; try++ {
		c.do(uint64(1 + try))
	}
	if !c.run.asStock {
		return
	}
	crashes, lost := c.effect == "crash", c.lost
	if (crashes || c.work > c.run.patience) && c.deliveries == 0 {
		lost = c.again(1)
	}
	if lost && c.method == http.MethodGet && (!crashes || !c.run.crasherRepeated.Swap(true)) {
		c.again(1 << 15)
	}
}

// again delivers a copy of the request once some upstream is there, and reports whether that was lost too.
func (c *client) again(try uint64) (lost bool) {
	repeat := client{request: c.request, run: c.run}
	for end := time.Now().Add(min(outage.DefaultHold, c.patience)); repeat.deliveries == 0 && time.Now().Before(end); try++ {
		if !c.run.allAway() {
			repeat.do(try)
		}
		if !repeat.refused {
			time.Sleep(4*outage.Step + time.Duration(c.id))
		}
		repeat.refused = false
	}
	return repeat.lost
}

func (r *run) allAway() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return !slices.ContainsFunc(slices.Collect(maps.Values(r.servers)), func(u *upstream) bool { return !unreachable(u.effect()) })
}

func (c *client) do(try uint64) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	leave, start := time.AfterFunc(c.patience, cancel), time.Now()
	c.random = rand.New(rand.NewPCG(c.run.seed<<8|c.run.replica, uint64(c.id)<<16|try))
	vars := context.WithValue(ctx, caddyhttp.VarsCtxKey, map[string]any{caddyhttp.ClientIPVarKey: c.from})
	c.http = (&http.Request{Method: c.method, URL: &url.URL{Path: c.path}}).WithContext(vars)
	attempts := retries.Run{Policy: c.run.policy, History: c.run.history, Pool: c.run.pools[c.id%len(c.run.pools)], Sender: c, Request: c.http, Seed: c.random.Uint64()}
	if c.run.asStock { // it counts a passive failure even for a request that makes every upstream hang up
		attempts.History = history.New()
	}
	defer attempts.Close()
	c.idleAt = start
	a, err := attempts.Do(ctx, start)
	c.refused = err != nil && err.Unreachable()
	for a != nil && isCut(a.Response) && !c.run.asStock { // it is cut before the client has any
		attempts.Broke(a, io.ErrUnexpectedEOF)
		a, _ = attempts.Redo(ctx, a, io.ErrUnexpectedEOF)
	}
	leave.Stop()
	c.countTrip(0)
	c.served, c.took = a != nil && a.Response.StatusCode == http.StatusOK && !isCut(a.Response), time.Since(start)
	c.endedAt = time.Since(c.run.start)
	if c.served && c.streams() {
		time.Sleep(c.idle)
	}
}

func (c *client) countTrip(change int) {
	c.run.mu.Lock()
	defer c.run.mu.Unlock()
	if c.trips == 0 {
		c.held += time.Since(c.idleAt)
	}
	c.trips, c.idleAt = c.trips+change, time.Now()
}

// simulate runs a draw with our defaults, or with the options that give stock's behaviour.
func simulate(t *testing.T, d *draw, asStock bool, replica uint64) *run {
	r := &run{draw: d, asStock: asStock, replica: replica, servers: make(map[string]*upstream), clients: make([]client, len(d.requests))}
	synctest.Test(t, func(t *testing.T) {
		r.start = time.Now()
		for range max(d.proxies, 1) {
			defer r.provision(t).Close(new(sync.WaitGroup))
		}
		if d.checks == "active" {
			go healthcheck.Run(t.Context(), t.Context(), r.pools[0].Probed(nil), hosts.Liveness, 2*time.Second, time.Second, r.probe)
		}
		time.AfterFunc(d.fault.from+1, r.beginFault)
		for i := range d.requests {
			r.clients[i] = client{request: &d.requests[i], run: r}
		}
		slices.SortFunc(r.clients, func(a, b client) int { return int(a.at - b.at) })
		var clients sync.WaitGroup
		for i := range r.clients {
			time.Sleep(r.clients[i].at - time.Since(r.start))
			clients.Go(r.clients[i].finish)
		}
		clients.Wait()
		t.Cleanup(func() { time.Sleep(time.Minute) }) // for probes to end
	})
	return r
}

func (r *run) beginFault() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, u := range r.servers {
		if u.index < r.fault.upstreams {
			u.beginFault()
		}
	}
}

func (r *run) probe(h *hosts.Host) hosts.Result {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	result := hosts.Result{Host: h, Started: time.Now()}
	if !r.servers[h.Address].ping(ctx, 0) {
		result.Failure, result.Away = "no connection", true
	}
	return result
}

func (r *run) provision(t *testing.T) *upstreams.Pool {
	backend := &upstreams.Backend{Name: upstreams.DefaultBackend, Implicit: true}
	for i := range r.upstreams {
		address := fmt.Sprint("127.0.0.1:", i+1) // never dialled
		backend.Upstreams = append(backend.Upstreams, &reverseproxy.Upstream{Dial: address})
		r.servers[address] = &upstream{run: r, index: i, jobs: make(map[*job]bool)}
	}
	config := upstreams.Config{
		Backends:         []*upstreams.Backend{backend},
		Notify:           func(hosts.Change) {},
		Ping:             func(h *hosts.Host) bool { return r.servers[h.Address].ping(context.Background(), 1) },
		EjectUnreachable: !r.asStock,
		EjectFaulty:      !r.asStock,
	}
	if !r.asStock {
		config.HidesFaults, config.Hold = true, outage.DefaultHold
	}
	if r.learnsLimit && !r.asStock {
		config.LearnsLimit, config.Overload = true, new(overload.Policy)
	}
	switch r.checks {
	case "passive":
		config.Passive = reverseproxy.PassiveHealthChecks{FailDuration: caddy.Duration(5 * time.Second), MaxFails: 3}
	case "active":
		config.Checks[hosts.Liveness] = hosts.CheckConfig{Fingerprint: "connect", Fails: 1, Passes: 1}
	}
	r.policy, r.history = &retries.Policy{CanRace: true}, history.New()
	var lbPolicy []byte
	if r.asStock {
		lbPolicy, r.policy.MaxRetries = []byte(`{"policy": "random"}`), new(0)
	}
	ctx, cancel := caddy.NewContext(caddy.Context{Context: t.Context()})
	defer cancel()
	var err error
	config.Policy, err = balance.Load(ctx, lbPolicy)
	if err = errors.Join(err, backend.Provision(ctx, new(transport.Client)), r.policy.Provision()); err != nil {
		t.Fatal(err)
	}
	pool := upstreams.NewPool(config, nil, nil)
	pool.Activate()
	r.pools = append(r.pools, pool)
	return pool
}
