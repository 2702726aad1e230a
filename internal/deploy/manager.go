package deploy

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/caddyserver/certmagic"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/rollout"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

const (
	// Caddy's start, or its stop, waits this long for storage.
	storageWait = 2 * time.Second

	busyInterval = 100 * time.Millisecond
)

// Pool is a running pool.
type Pool struct {
	*upstreams.Pool
	// Key is the name that it would have after a restart. FormerKey is its predecessor's, or "".
	Key, FormerKey string
}

// Manager applies an instance's drains and switches to its pools. It outlives reloads.
type Manager struct {
	own  *store
	wake chan struct{}

	mu      sync.Mutex
	fleet   *fleet // nil unless it is in one
	pools   []Pool
	byKey   map[string][]Pool // with all of them under ""
	closed  bool
	running sync.WaitGroup // its fleet's heartbeats

	applied map[entryKey]Entry // as each last was
	reports map[string]report
	trials  map[string]*rollout.Trial
	checks  map[string]*check
}

type entryKey struct{ id, pool string }

// Config is a Caddy config's part in a Manager. Until Activate it changes nothing, and writes nothing.
type Config struct {
	*Manager
	storage certmagic.Storage
	fleet   *fleet
}

// Open goes on from the running config, if there is one, and gives storage a moment to produce the records that are new to it.
func Open(running *Config, storage certmagic.Storage, fleetName string) *Config {
	c := &Config{storage: storage}
	var loading sync.WaitGroup
	load := func(s *store) { loading.Go(func() { _ = s.refresh(context.Background()) }) } // run tries again
	if running != nil {
		c.Manager = running.Manager
	} else {
		c.Manager = &Manager{own: newStore(storage, ""), wake: make(chan struct{}, 1), trials: make(map[string]*rollout.Trial), checks: make(map[string]*check)}
		load(c.own)
	}
	if running != nil && running.fleet != nil && running.fleet.fleet == fleetName {
		c.fleet = running.fleet
	} else if fleetName != "" {
		c.fleet = newFleet(storage, fleetName)
		load(c.fleet.store)
	}
	waitForStorage(loading.Wait)
	return c
}

func waitForStorage(work func()) {
	ctx, done := context.WithCancel(context.Background())
	go func() {
		defer done()
		work()
	}()
	wake.After(ctx, storageWait)
}

// Prepare applies what is known to pools that may get requests before their config is active.
func (c *Config) Prepare(pools []Pool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	entries, _ := c.own.entries()
	for _, f := range []*fleet{c.Manager.fleet, c.fleet} {
		if f != nil {
			shared, _ := f.entries()
			entries = slices.Concat(entries, shared)
		}
	}
	c.override(pools, edited(entries, rename(newKeys(pools), false)))
}

func (m *Manager) setPools(pools []Pool) {
	m.pools = slices.Clone(pools)
	m.byKey = map[string][]Pool{"": m.pools}
	for _, p := range pools {
		m.byKey[p.Key] = append(m.byKey[p.Key], p)
	}
}

func newKeys(pools []Pool) map[string]string {
	keys := make(map[string]string)
	for _, p := range pools {
		if p.FormerKey != "" && p.FormerKey != p.Key {
			keys[p.FormerKey] = p.Key
		}
	}
	return keys
}

// Activate follows the start of the config.
func (c *Config) Activate(pools []Pool) {
	m := c.Manager
	m.mu.Lock()
	defer m.mu.Unlock()
	m.setPools(pools)
	m.own.setStorage(c.storage)
	if m.own.stop == nil {
		go m.run(m.start(m.own))
	}
	if left := m.fleet; left != nil && left != c.fleet { // what the fleet had said still holds, and is now this instance's own
		left.stop()
		shared, _ := left.entries()
		m.own.edit(func(entries []Entry) []Entry {
			return append(slices.DeleteFunc(entries, func(e Entry) bool { return slices.ContainsFunc(shared, byID(e.ID)) }), shared...)
		})
	}
	joins := c.fleet != nil && c.fleet != m.fleet
	if m.fleet = c.fleet; c.fleet != nil {
		c.fleet.setStorage(c.storage)
	}
	if joins {
		ctx := m.start(c.fleet.store)
		m.running.Go(func() { c.fleet.follow(ctx, m.update) })
	}
	if keys := newKeys(pools); len(keys) > 0 {
		for _, s := range m.stores() {
			s.edit(rename(keys, s.fleet != ""))
		}
	}
	m.apply()
	for i := range m.pools {
		m.pools[i].FormerKey = ""
	}
}

func (m *Manager) start(s *store) (ctx context.Context) {
	ctx, s.stop = context.WithCancel(context.Background())
	go s.run(ctx, func() { wake.Up(m.wake) })
	return ctx
}

// Close follows the end of the last config. Unless Caddy is exiting, its pools have left the config.
func (m *Manager) Close(exiting bool) {
	m.mu.Lock()
	if m.setPools(nil); !exiting {
		m.apply()
	}
	m.closed = true
	stores := m.stores()
	m.mu.Unlock()
	waitForStorage(func() {
		for _, s := range stores {
			_ = s.receipt().Saved(context.Background())
			s.stop()
		}
		m.running.Wait()
	})
	for _, s := range stores { // if the storage has not answered
		s.stop()
	}
}

// stores has the one that commands go to last.
func (m *Manager) stores() []*store {
	if m.fleet == nil {
		return []*store{m.own}
	}
	return []*store{m.own, m.fleet.store}
}

func (m *Manager) run(ctx context.Context) {
	for ctx.Err() == nil {
		m.update()
		m.mu.Lock()
		var tick <-chan time.Time // a fleet's heartbeats also update it
		if len(m.trials)+len(m.checks) > 0 {
			tick = time.After(busyInterval)
		}
		m.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-m.wake:
		case <-tick:
		}
	}
}
