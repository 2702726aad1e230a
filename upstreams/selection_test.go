package upstreams

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/failopen"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
)

func newTestPool(t testing.TB, config Config) *Pool {
	config.Notify = func(hosts.Change) {}
	for _, b := range config.Backends {
		if err := b.Provision(caddy.Context{}, new(transport.Client)); err != nil {
			t.Fatal(err)
		}
	}
	p := NewPool(config, nil, nil)
	p.Activate()
	t.Cleanup(func() { p.Close(new(sync.WaitGroup)) })
	return p
}

func policy(t testing.TB, name string) *balance.Policy {
	ctx, cancel := caddy.NewContext(caddy.Context{Context: t.Context()})
	defer cancel()
	p, err := balance.Load(ctx, fmt.Appendf(nil, `{"policy": %q}`, name))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func selectFrom(p *Pool, r *http.Request) *Selection {
	s := new(Selection)
	s.Start(p, r, true, 0, time.Now())
	return s
}

func staticBackend(id, size int) *Backend {
	b := &Backend{Name: fmt.Sprint(id)}
	for n := range size {
		address := fmt.Sprintf("127.0.0.%d:%d", id+1, n+1)
		b.Upstreams = append(b.Upstreams, &reverseproxy.Upstream{Dial: address})
	}
	return b
}

// model is the rules of selection, written as plainly as they can be.
type model struct {
	Config
	conditions map[string]string // by address: "", ejected, unreachable, failed, drained, full, or failedMe
}

func (m model) with(b *Backend, wanted ...string) (addresses []string) {
	count := func(conditions ...string) (n int) {
		for _, r := range b.Upstreams {
			if slices.Contains(conditions, m.conditions[r.Dial]) {
				n++
			}
		}
		return n
	}
	failed := count("failed")
	spreads := m.FailOpen.Spreads(len(b.Upstreams)-failed-count("drained"), failed)
	for _, r := range b.Upstreams {
		condition := m.conditions[r.Dial]
		if condition == "failed" && spreads {
			condition = ""
		}
		if slices.Contains(wanted, condition) {
			addresses = append(addresses, r.Dial)
		}
	}
	return addresses
}

// choices returns where a request may go, given its order of each priority's backends.
func (m model) choices(orders [][]*Backend) []string {
	var reached []*Backend
	for _, order := range orders {
		for _, b := range order {
			reached = append(reached, b)
			if found := m.with(b, ""); found != nil {
				return found
			} else if found := m.with(b, "ejected"); found != nil {
				return found
			}
			if invalid := len(b.Upstreams) == 0; invalid && !m.Failover.Invalid || !invalid && !m.Failover.Unavailable {
				break
			}
		}
		if slices.ContainsFunc(order, func(b *Backend) bool { return m.with(b, "", "ejected", "full") != nil }) {
			break // the priority is not down
		}
	}
	if slices.ContainsFunc(reached, func(b *Backend) bool { return m.with(b, "full") != nil }) {
		return nil
	}
	for _, resort := range []string{"unreachable", "failed"} {
		for _, b := range reached {
			if found := m.with(b, resort); found != nil && (resort != "failed" || m.FailOpen != nil) {
				return found
			}
		}
	}
	return nil
}

func TestSelectionFollowsTheModel(t *testing.T) {
	for seed := range uint64(1500) {
		synctest.Test(t, func(t *testing.T) { checkAgainstModel(t, seed) })
	}
}

func checkAgainstModel(t *testing.T, seed uint64) {
	dice := rand.New(rand.NewPCG(seed, 0))
	m := model{
		conditions:       make(map[string]string),
		Failover:         Failover{dice.IntN(2) == 0, dice.IntN(2) == 0},
		FailOpen:         []*failopen.Policy{nil, {}, {Percent: 60}}[dice.IntN(3)],
		Policy:           policy(t, []string{"adaptive", "random", "round_robin", "least_conn", "first"}[dice.IntN(5)]),
		EjectUnreachable: true, EjectFaulty: true,
	}
	m.Checks[hosts.Liveness].Fingerprint = "test"
	for id := range 1 + dice.IntN(4) {
		b := staticBackend(id, dice.IntN(4))
		b.Weight, b.Priority, b.MaxRequests = new(max(dice.IntN(3), 1-id)), dice.IntN(3), 1
		m.Backends = append(m.Backends, b)
	}
	p, tried, now := newTestPool(t, m.Config), make(map[*hosts.Host]bool), time.Now()
	synctest.Wait()
	for h := range p.listed {
		address := h.Address
		m.conditions[address] = []string{"", "ejected", "unreachable", "failed", "failed", "drained", "full", "failedMe"}[dice.IntN(8)]
		switch m.conditions[address] {
		case "ejected":
			h.Ejection.Begin(outlier.Faulty, "test", now)
		case "unreachable":
			h.Ejection.Begin(outlier.Unreachable, "test", now)
		case "failed":
			p.Hosts.Apply(hosts.Liveness, "test", hosts.Result{Host: h, Failure: "test"})
		case "drained":
			p.Hosts.Lock()
			h.Override(true, false, now)
			p.Hosts.Unlock()
		case "full":
			h.Load = 1
		case "failedMe":
			tried[h] = true
		}
	}
	p.Hosts.Version++

	for range 30 {
		s := &Selection{tried: tried}
		s.Start(p, (&http.Request{URL: new(url.URL)}), true, dice.Uint64(), time.Now())
		var orders [][]*Backend
		for priority := range 3 {
			group := slices.DeleteFunc(slices.Clone(p.backends), func(b *backend) bool { return b.Priority != priority || b.weight() == 0 })
			var order []*Backend
			for _, b := range s.ranked(group) {
				order = append(order, b.Backend)
			}
			orders = append(orders, order)
		}
		want := m.choices(orders)
		lease, err := s.Acquire(t.Context(), now, time.Time{}, nil)
		if lease == nil && want != nil || lease != nil && !slices.Contains(want, lease.Host.Address) {
			t.Fatalf("seed %d: got %+v and %v, want one of %v, with %+v", seed, lease, err, want, m)
		}
		if lease != nil {
			lease.Release()
		}
	}
}

func TestBackendDrawFollowsTheWeights(t *testing.T) {
	weights, backends := []int{1, 9, 90, 900}, []*Backend{}
	for id, weight := range weights {
		backends = append(backends, staticBackend(id, 1))
		backends[id].Weight = &weight
	}
	p, counts := newTestPool(t, Config{Backends: backends, Policy: policy(t, "adaptive")}), make([]int, len(weights))
	for draw := range uint64(200_000) { // even consecutive numbers must come out mixed
		var s Selection
		s.Start(p, (&http.Request{URL: new(url.URL)}), true, draw, time.Now())
		counts[s.ranked(p.backends)[0].index]++
	}
	for id, weight := range weights {
		if want := 200 * weight; counts[id] < want*8/10 || counts[id] > want*12/10 {
			t.Errorf("weight %d: got %d draws, want about %d", weight, counts[id], want)
		}
	}
}
