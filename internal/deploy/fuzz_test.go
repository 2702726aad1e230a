package deploy

import (
	"bytes"
	"encoding/json"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/balance"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/rollout"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newShop(t testing.TB) Pool {
	config := upstreams.Config{Policy: must(balance.Load(caddy.Context{}, nil)), Notify: func(hosts.Change) {}}
	for _, b := range []*upstreams.Backend{
		{Name: "blue", Upstreams: reverseproxy.UpstreamPool{{Dial: "127.0.0.1:1"}}},
		{Name: "green", Upstreams: reverseproxy.UpstreamPool{{Dial: "127.0.0.1:3"}}, Weight: new(0)},
		{Name: "backup", Upstreams: reverseproxy.UpstreamPool{{Dial: "127.0.0.1:4"}}, Priority: 1},
	} {
		if err := b.Provision(caddy.Context{}, new(transport.Client)); err != nil {
			t.Fatal(err)
		}
		config.Backends = append(config.Backends, b)
	}
	pool := upstreams.NewPool(config, nil, nil)
	pool.Activate()
	t.Cleanup(func() { pool.Close(new(sync.WaitGroup)) })
	return Pool{Pool: pool, Key: "shop"}
}

// Whatever a fleet's storage holds is refused, or can be applied, shown, undone and saved again.
func FuzzStoredState(f *testing.F) {
	const stored = "../../caddytest/testdata/fleet_v1/"
	saved, peer := must(os.ReadFile(stored+"record.json")), must(os.ReadFile(stored+"instances/peer.json"))
	saved = bytes.ReplaceAll(saved, []byte(must(decodeRecord(saved)).Entries[2].Layout), []byte(newShop(f).Layout()))
	f.Add(saved, peer)
	for _, change := range [][2]string{{"switched", "switching"}, {"switched", "healthy"}, {"713361527Z", "7+24:00"}, {`"layout"`, `"unknown"`}} {
		f.Add(bytes.ReplaceAll(saved, []byte(change[0]), []byte(change[1])), peer)
	}
	f.Fuzz(func(t *testing.T, encoded, beat []byte) {
		r, err := decodeRecord(encoded)
		if err != nil {
			return
		}
		shop := newShop(t)
		m := &Manager{own: newStore(nil, ""), fleet: newFleet(nil, "web"), trials: make(map[string]*rollout.Trial)}
		m.setPools([]Pool{shop})
		m.fleet.take(r)
		m.fleet.inherited, m.fleet.peers, m.fleet.seenAt = nil, make([]heartbeat, 1), time.Now()
		_ = json.Unmarshal(beat, &m.fleet.peers[0])
		m.fleet.peers[0].At = m.fleet.seenAt
		m.checks = make(map[string]*check)
		for _, e := range r.Entries { // so that nothing is dialled
			m.checks[e.ID] = &check{cancel: func() {}}
		}
		m.mu.Lock()
		m.apply()
		m.mu.Unlock()
		if s := m.SwitchOf(shop); s != nil && (s.Share < 0 || s.Share > 1 || s.State != hosts.Switching && s.State != hosts.Switched && s.State != hosts.RolledBack) {
			t.Errorf("the switch is %+v", s)
		}
		entries, _ := m.entries()
		again, err := json.Marshal(record{formatVersion, r.Revision, entries})
		if err == nil {
			r, err = decodeRecord(again)
		}
		if err != nil || len(r.Entries) != len(entries) {
			t.Fatalf("saved %d entries of %d: %v", len(r.Entries), len(entries), err)
		}
		m.fleet.edit(reset(shop.Key, time.Now().AddDate(10_000, 0, 0)))
		if s := m.SwitchOf(shop); s != nil {
			t.Errorf("after a reset, the switch is %+v", s)
		}
	})
}
