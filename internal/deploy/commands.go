package deploy

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
)

const (
	pollInterval = 20 * time.Millisecond
	// A command waits this long to be saved. After that, saving goes on without it.
	saveWait = 5 * time.Second
)

// ErrOvertaken says that a later command, or a reload, has ended the one that was waiting.
var ErrOvertaken = errors.New("another command or a reload has overtaken it")

// Command is one that has taken effect on this instance.
type Command struct {
	Receipt
	manager *Manager
	fleet   *fleet
	id      string // of its entry, if it has one
}

// Fleet is the name of the fleet that the command is for, or "".
func (c Command) Fleet() string { return c.store.fleet }

// command makes an edit where commands go. In a fleet, undo is also made on what the instance had before it joined.
func (m *Manager) command(id string, e, undo edit) Command {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.fleet != nil && undo != nil {
		m.own.edit(undo)
	}
	stores := m.stores()
	s := stores[len(stores)-1]
	s.edit(e)
	c := Command{s.receipt(), m, m.fleet, id}
	m.apply()
	return c
}

// Drain stops new requests to the target.
func (m *Manager) Drain(t Target) Command {
	e := newEntry(drainKind, t)
	m.mu.Lock()
	pools, _ := m.poolsOf(e)
	m.mu.Unlock()
	if pools == nil { // a reload has removed it, and it should not come back drained
		return m.command("", remove(byID(e.ID)), nil)
	}
	return m.command(e.ID, addDrain(e), nil)
}

// HasDrain reports whether a drain names just that target.
func (m *Manager) HasDrain(t Target) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	entries, _ := m.entries()
	return slices.ContainsFunc(entries, func(e Entry) bool { return e.Kind == drainKind && e.Target == t })
}

// Check has every instance run the target's checks, for Resume, or for Switch if it has the pool's layout.
func (m *Manager) Check(t Target, layout string, wait time.Duration) Command {
	e := newEntry(checkKind, t)
	e.Layout, e.Until = layout, e.At.Add(wait)
	return m.command(e.ID, add(e), nil)
}

// Abandon takes away a check that no Resume or Switch will follow.
func (c Command) Abandon() {
	c.manager.command("", remove(byID(c.id)), nil)
}

// Resume undoes a drain, if the check, which may be nil, still stands.
func (m *Manager) Resume(t Target, check *Command) Command {
	undo := resume(t, time.Now())
	if check == nil {
		return m.command("", undo, undo)
	}
	return m.command("", after(check.id, undo), undo)
}

// Switch moves its priority's traffic to a backend, if the check still stands.
func (m *Manager) Switch(t Target, layout string, over time.Duration, check Command) Command {
	e := newEntry(switchKind, t)
	e.Layout, e.Over, e.State = layout, over, hosts.Switching
	if over == 0 {
		e.State = hosts.Switched
	}
	own, _ := m.own.entries()
	for _, earlier := range own { // the fleet's record lacks one from before this instance joined
		if check.fleet != nil && earlier.Kind == switchKind && earlier.Pool == t.Pool && earlier.Layout == layout {
			e.From = earlier.serving()
		}
	}
	return m.command(e.ID, after(check.id, addSwitch(e)), nil)
}

// Reset ends a pool's switch.
func (m *Manager) Reset(pool string) Command {
	undo := reset(pool, time.Now())
	return m.command("", undo, undo)
}

// Saved waits a moment for storage, and says why the edit is not there.
func (r Receipt) Saved(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, saveWait)
	defer cancel()
	for {
		if _, saved, err := r.state(); saved || err != nil {
			return err
		}
		if !wake.After(ctx, pollInterval/10) {
			return errors.New("the storage is slow to answer")
		}
	}
}

// entry returns the command's, for as long as it applies here.
func (c Command) entry() (Entry, report, error) {
	c.manager.mu.Lock()
	defer c.manager.mu.Unlock()
	entries, _ := c.manager.entries()
	r, applies := c.manager.reports[c.id]
	if at := slices.IndexFunc(entries, byID(c.id)); at >= 0 && applies {
		return entries[at], r, nil
	}
	return Entry{}, r, ErrOvertaken
}

// Progress is how far the other instances are with a command. Each is named, with its reason.
type Progress struct {
	Lagging []string `json:"lagging,omitempty"`
	// Silent has those that have lately stopped, or lost the storage. Nothing waits for them.
	Silent []string `json:"silent,omitempty"`
}

// Progress counts an instance as lagging until it has the command, has passed its checks, and has finished the work that it waits for.
func (c Command) Progress() (p Progress) {
	if c.fleet == nil {
		return p
	}
	live, silent, known := c.fleet.others()
	revision, saved, _ := c.state()
	for _, peer := range live {
		switch r := peer.Reports[c.id]; {
		case !saved || peer.Revision < revision:
			p.Lagging = append(p.Lagging, peer.Name+" does not have the command")
		case r.Failure != "":
			p.Lagging = append(p.Lagging, peer.Name+": "+r.Failure)
		case r.Trying:
			p.Lagging = append(p.Lagging, peer.Name+" is still switching")
		case !r.Idle():
			p.Lagging = append(p.Lagging, peer.Name+" has "+r.Describe())
		}
	}
	if !known || !saved {
		p.Lagging = append(p.Lagging, "the fleet's storage has not answered")
	}
	for _, peer := range silent {
		p.Silent = append(p.Silent, peer.Name)
	}
	return p
}

// Await returns nil once here and every other instance have nothing more to wait for. Otherwise it says what they were waiting for when ctx ended.
func (c Command) Await(ctx context.Context, here func() (waitingFor string, err error)) (Progress, error) {
	for {
		waitingFor, err := here()
		if err != nil {
			return Progress{}, err
		}
		p := c.Progress()
		reasons := slices.DeleteFunc(append([]string{waitingFor}, p.Lagging...), func(reason string) bool { return reason == "" })
		if len(reasons) == 0 {
			return p, nil
		}
		if !wake.After(ctx, pollInterval) {
			return p, errors.New(strings.Join(reasons, "; "))
		}
	}
}

// Passed is for Await on a check.
func (c Command) Passed() (waitingFor string, err error) {
	_, r, err := c.entry()
	return r.Failure, err
}

// Finished waits for a gradual switch to end, and returns its entry.
func (c Command) Finished(ctx context.Context) (Entry, error) {
	for {
		e, _, err := c.entry()
		if err != nil || e.State != hosts.Switching {
			return e, err
		}
		if !wake.After(ctx, pollInterval) {
			return e, ctx.Err()
		}
	}
}
