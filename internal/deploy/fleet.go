package deploy

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"time"

	"github.com/caddyserver/certmagic"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
)

const (
	// An instance reads the fleet's record and writes its heartbeat this often, and more often while it waits for others.
	beatInterval, hurriedBeatInterval = time.Second, 250 * time.Millisecond
	// One that has been silent for the first time is not waited for. It is named until the second, and then forgotten.
	liveFor, namedFor = 10 * time.Second, 5 * time.Minute
)

// heartbeat is what an instance tells its fleet.
type heartbeat struct {
	Version int       `json:"version"`
	Name    string    `json:"name"`
	At      time.Time `json:"at"`
	// Revision is that of the record which it has applied.
	Revision int64 `json:"revision"`
	// Reports has the entries that apply to its pools, by ID.
	Reports map[string]report `json:"reports"`
}

type report struct {
	hosts.Work // that a drain or a switch waits for

	Passed  bool   `json:"passed,omitempty"`
	Failure string `json:"failure,omitempty"`

	Trying  bool `json:"trying,omitempty"`
	Suspect bool `json:"suspect,omitempty"`
}

// fleet is a shared record, and the instances that share it.
type fleet struct {
	*store
	id, name string // of this instance, for as long as it runs

	// The store's lock guards these.
	peers            []heartbeat
	seenAt, wantedAt time.Time
}

func newFleet(storage certmagic.Storage, name string) *fleet {
	host, _ := os.Hostname()
	return &fleet{store: newStore(storage, name), id: rand.Text(), name: fmt.Sprintf("%s (pid %d)", host, os.Getpid())}
}

func (f *fleet) heartbeatKey() string { return path.Join(f.directory(), "instances", f.id+".json") }

// follow keeps up with the record, and calls apply for each heartbeat. It takes the last one away when ctx ends.
func (f *fleet) follow(ctx context.Context, apply func() heartbeat) {
	for interval := time.Duration(0); wake.After(ctx, interval); {
		_ = f.refresh(ctx) // the heartbeat's revision shows a failure
		beat := apply()
		beat.Version, beat.Name, beat.At = formatVersion, f.name, time.Now()
		encoded, _ := json.Marshal(beat) // plain data
		_ = f.use(ctx, "save this instance's heartbeat", func(ctx context.Context, storage certmagic.Storage) error {
			return storage.Store(ctx, f.heartbeatKey(), encoded)
		})
		f.mu.Lock()
		wanted := time.Since(f.wantedAt) < 2*beatInterval
		f.mu.Unlock()
		interval = beatInterval
		if wanted {
			interval = hurriedBeatInterval
			_ = f.use(ctx, "load the fleet's heartbeats", f.loadPeers)
		}
	}
	_ = f.use(context.WithoutCancel(ctx), "remove this instance's heartbeat", func(ctx context.Context, storage certmagic.Storage) error {
		return storage.Delete(ctx, f.heartbeatKey())
	})
}

func (f *fleet) loadPeers(ctx context.Context, storage certmagic.Storage) error {
	began := time.Now()
	keys, err := storage.List(ctx, path.Dir(f.heartbeatKey()), false)
	if err != nil {
		return err
	}
	var peers []heartbeat
	for _, key := range keys {
		if key == f.heartbeatKey() || path.Ext(key) != ".json" { // a write under way has a temporary file
			continue
		}
		var peer heartbeat
		switch encoded, err := storage.Load(ctx, key); {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			return err
		case json.Unmarshal(encoded, &peer) != nil || began.Sub(peer.At) > namedFor:
			_ = storage.Delete(ctx, key) // if it is alive, it writes another
		default:
			peers = append(peers, peer)
		}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.peers, f.seenAt = peers, began
	return nil
}

// others returns the other instances, if they have lately been looked for. Asking has that done. A nil fleet has none.
func (f *fleet) others() (live, silent []heartbeat, known bool) {
	if f == nil {
		return nil, nil, true
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.wantedAt = time.Now()
	for _, peer := range f.peers {
		if f.seenAt.Sub(peer.At) < liveFor {
			live = append(live, peer)
		} else {
			silent = append(silent, peer)
		}
	}
	return live, silent, time.Since(f.seenAt) < liveFor/2
}
