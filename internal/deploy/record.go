// Package deploy keeps an operator's drains and switches: it applies them to the running pools,
// saves them through Caddy's storage, and shares them with the other instances of a fleet.
package deploy

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// formatVersion is that of a record and of a heartbeat.
const formatVersion = 1

var errNewerFormat = errors.New("it was saved by a later release")

// record is what is stored for one instance, or for a fleet.
type record struct {
	Version int `json:"version"`
	// Revision rises with each change.
	Revision int64   `json:"revision"`
	Entries  []Entry `json:"entries"`
}

type kind string

const (
	drainKind  kind = "drain"
	switchKind kind = "switch"
	checkKind  kind = "check" // asks each instance to run the target's checks, before a switch or a resume
)

// Target is what a command is about.
type Target struct {
	// Pool is a Pool's Key, or "" for every one.
	Pool string `json:"pool,omitempty"`
	upstreams.Target
}

// Entry is one command that still has effect.
type Entry struct {
	ID   string    `json:"id"`
	Kind kind      `json:"kind"`
	At   time.Time `json:"at"`
	Target
	// Except lists the pools where a drain of every pool has been undone.
	Except []string `json:"except,omitempty"`

	// Layout is the pool's, for a switch or its check. Neither applies to another.
	Layout string `json:"layout,omitempty"`
	// From is the backend that an earlier switch had chosen, if any.
	From   string        `json:"from,omitempty"`
	Over   time.Duration `json:"over,omitempty"`
	State  hosts.State   `json:"state,omitempty"` // Switching, Switched or RolledBack
	Reason string        `json:"reason,omitempty"`

	// Until is when a check is given up.
	Until time.Time `json:"until,omitzero"`
}

func newEntry(k kind, t Target) Entry {
	return Entry{ID: rand.Text(), Kind: k, At: time.Now(), Target: t}
}

func decodeRecord(encoded []byte) (r record, err error) {
	var head struct{ Version int }
	if json.Unmarshal(encoded, &head) == nil && head.Version > formatVersion {
		return r, errNewerFormat
	}
	if err := json.Unmarshal(encoded, &r); err != nil {
		return r, err
	}
	if r.Version != formatVersion || slices.ContainsFunc(r.Entries, Entry.malformed) {
		return r, errors.New("it is not a record of drains and switches")
	}
	_, err = json.Marshal(r) // Go reads some times that it will not write
	return r, err
}

func (e Entry) malformed() bool {
	if e.Kind != switchKind {
		return e.State != ""
	}
	return e.Pool == "" || e.Layout == "" || e.State != hosts.Switched && e.State != hosts.RolledBack && (e.State != hosts.Switching || e.Over <= 0)
}

// serving is the backend that a switch gives all traffic to, apart from its trial, or "".
func (e Entry) serving() string {
	if e.State == hosts.Switched {
		return e.Backend
	}
	return e.From
}

// An edit changes a list that is its own. It is made again on the stored list, and may then be made twice.
type edit func([]Entry) []Entry

// An edit that waited for storage spares the entries that came this long after it. Clocks may differ by less.
const clockSkew = 10 * time.Second

func notAfter(e Entry, at time.Time) bool { return e.At.Before(at.Add(clockSkew)) }

func byID(id string) func(Entry) bool { return func(e Entry) bool { return e.ID == id } }

func remove(matches func(Entry) bool) edit {
	return func(entries []Entry) []Entry { return slices.DeleteFunc(entries, matches) }
}

func add(added Entry) edit {
	return func(entries []Entry) []Entry { return append(slices.DeleteFunc(entries, byID(added.ID)), added) }
}

// addDrain replaces the drains that it covers, and ends any check for a resume of its target.
func addDrain(drain Entry) edit {
	return func(entries []Entry) []Entry {
		return append(slices.DeleteFunc(entries, func(e Entry) bool {
			covered := drain.Pool == "" || e.Pool == drain.Pool || e.Pool == "" && e.Kind == checkKind
			return e.Target.Target == drain.Target.Target && covered && e.Layout == "" && notAfter(e, drain.At)
		}), drain)
	}
}

func resume(t Target, at time.Time) edit {
	return func(entries []Entry) []Entry {
		undone := func(e Entry) bool { return e.Kind == drainKind && e.Target.Target == t.Target && notAfter(e, at) }
		entries = slices.DeleteFunc(entries, func(e Entry) bool { return undone(e) && (t.Pool == "" || e.Pool == t.Pool) })
		for i, e := range entries {
			if undone(e) && e.Pool == "" && !slices.Contains(e.Except, t.Pool) {
				entries[i].Except = append(slices.Clip(e.Except), t.Pool)
			}
		}
		return entries
	}
}

// reset ends a pool's switch, and the checks for any other.
func reset(pool string, at time.Time) edit {
	return remove(func(e Entry) bool { return e.Pool == pool && e.Layout != "" && notAfter(e, at) })
}

func addSwitch(added Entry) edit {
	return func(entries []Entry) []Entry {
		for _, e := range entries {
			if e.Kind != switchKind || e.Pool != added.Pool {
				continue
			}
			if e.ID == added.ID || !notAfter(e, added.At) {
				return entries
			}
			if e.Layout == added.Layout {
				added.From = e.serving()
			}
		}
		return append(reset(added.Pool, added.At)(entries), added)
	}
}

// endTrial gives a gradual switch its last state. One instance's rollback stands over another's finish.
func endTrial(id string, state hosts.State, reason string) edit {
	return func(entries []Entry) []Entry {
		for i, e := range entries {
			if e.ID == id && e.State != hosts.RolledBack && e.State != state {
				entries[i].State, entries[i].Reason = state, reason
			}
		}
		return entries
	}
}

// after makes next only if the check still stands, and takes that away.
func after(check string, next edit) edit {
	return func(entries []Entry) []Entry {
		if !slices.ContainsFunc(entries, byID(check)) {
			return entries
		}
		return next(remove(byID(check))(entries))
	}
}

// rename follows pools whose keys a reload has changed. With keep, the entries under the old keys stay, for instances that have the old config.
func rename(newKeys map[string]string, keep bool) edit {
	return func(entries []Entry) (renamed []Entry) {
		for _, e := range entries {
			except := e.Except
			if !keep {
				e.Except = nil
			}
			for _, pool := range except {
				if key := cmp.Or(newKeys[pool], pool); !slices.Contains(e.Except, key) {
					e.Except = append(slices.Clip(e.Except), key)
				}
			}
			key := newKeys[e.Pool]
			if key == "" || keep {
				renamed = append(renamed, e)
			}
			if e.Pool = key; key != "" && !slices.ContainsFunc(entries, func(other Entry) bool { return other.ID == e.ID && other.Pool == key }) {
				renamed = append(renamed, e)
			}
		}
		return renamed
	}
}
