package deploy

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/rollout"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// update brings the pools up to date, and says how far they are.
func (m *Manager) update() heartbeat {
	m.mu.Lock()
	defer m.mu.Unlock()
	revision := m.apply()
	return heartbeat{Revision: revision, Reports: m.reports}
}

// apply returns the revision of the last store that the pools now follow.
func (m *Manager) apply() (revision int64) {
	if m.closed {
		return 0
	}
	for _, s := range m.stores() {
		entries, _ := s.entries()
		for _, e := range entries {
			m.advance(s, e)
		}
	}
	entries, revision := m.entries()
	m.report(entries, m.override(m.pools, entries))
	return revision
}

func (m *Manager) entries() (all []Entry, revision int64) {
	for _, s := range m.stores() {
		var entries []Entry
		entries, revision = s.entries()
		all = append(all, entries...)
	}
	return all, revision
}

func (e Entry) isFor(p Pool) bool {
	return (e.Pool == p.Key || e.Pool == "" && !slices.Contains(e.Except, p.Key)) && (e.Layout == "" || e.Layout == p.Layout())
}

// poolsOf returns those that have the entry's target. unsure is true if a first lookup may show more.
func (m *Manager) poolsOf(e Entry) (pools []Pool, unsure bool) {
	for _, p := range m.byKey[e.Pool] {
		if e.isFor(p) {
			has, may := p.Has(e.Target.Target)
			if unsure = unsure || may; has {
				pools = append(pools, p)
			}
		}
	}
	return pools, unsure
}

// override returns what it has given each pool.
func (m *Manager) override(pools []Pool, entries []Entry) (given []upstreams.Overrides) {
	byPool := make(map[string][]Entry)
	for _, e := range entries {
		byPool[e.Pool] = append(byPool[e.Pool], e)
	}
	for _, p := range pools {
		o := m.overridesFor(p, slices.Concat(byPool[""], byPool[p.Key]))
		p.Override(o)
		given = append(given, o)
	}
	return given
}

func (m *Manager) overridesFor(p Pool, entries []Entry) upstreams.Overrides {
	o := upstreams.Overrides{Upstreams: make(map[string]bool), Backends: make(map[string]bool), Rebuilt: m.wake}
	for _, e := range entries {
		switch {
		case !e.isFor(p), !p.MayHave(e.Target.Target):
		case e.Kind == switchKind:
			o.Switched, o.Serving, o.Trial = true, e.serving(), m.trials[e.ID]
		case e.Kind == drainKind && e.Backend != "":
			o.Backends[e.Backend] = true
		case e.Kind == drainKind:
			o.Upstreams[e.Upstream] = true
		}
	}
	return o
}

// advance does whatever time, traffic or a reload has made due for an entry.
func (m *Manager) advance(s *store, e Entry) {
	var f *fleet
	if s.fleet != "" {
		f = m.fleet
	}
	pools, unsure := m.poolsOf(e)
	if e.State != hosts.Switching {
		delete(m.trials, e.ID)
	}
	switch {
	case e.Kind == checkKind && time.Since(e.Until) > clockSkew, pools == nil && !unsure && m.hasLapsed(f, e), f == nil && m.isSuperseded(e):
		s.edit(remove(func(other Entry) bool { return other.ID == e.ID && other.Pool == e.Pool }))
	case pools == nil:
	case e.Kind == checkKind:
		m.beginCheck(e)
	case e.State == hosts.Switching:
		if state, reason := m.advanceTrial(f, e, s.inherits(e), s.opened); state != hosts.Switching {
			s.edit(endTrial(e.ID, state, reason))
			delete(m.trials, e.ID)
		}
	}
}

// hasLapsed reports whether an entry that applies to none of our pools should go. One that never has applied here stays,
// since Caddy may have started with only part of its config, unless it is a switch of a pool that has changed.
func (m *Manager) hasLapsed(f *fleet, e Entry) bool {
	_, applied := m.applied[entryKey{e.ID, e.Pool}]
	changed := e.Kind == switchKind && m.byKey[e.Pool] != nil
	if e.Kind == checkKind || !applied && !changed || f != nil && time.Since(e.At) < liveFor {
		return false
	}
	live, _, known := f.others()
	return known && !slices.ContainsFunc(live, func(peer heartbeat) bool {
		_, applies := peer.Reports[e.ID]
		return applies
	})
}

// isSuperseded reports whether the instance's own entry is a switch of a pool that its fleet has since switched.
func (m *Manager) isSuperseded(e Entry) bool {
	if m.fleet == nil || e.Kind != switchKind {
		return false
	}
	shared, _ := m.fleet.entries()
	return slices.ContainsFunc(shared, func(other Entry) bool {
		return other.Kind == switchKind && other.Pool == e.Pool && other.Layout == e.Layout
	})
}

// report makes the reports for the fleet, announces what is news, and forgets the entries that have gone.
func (m *Manager) report(entries []Entry, overrides []upstreams.Overrides) {
	applied, reports := make(map[entryKey]Entry), make(map[string]report)
	for _, e := range entries {
		key := entryKey{e.ID, e.Pool}
		was, wasApplied := m.applied[key]
		pools, _ := m.poolsOf(e)
		if pools == nil {
			if wasApplied {
				applied[key] = was
			}
			if e.Kind == checkKind && m.byKey[e.Pool] != nil && e.Layout != "" {
				reports[e.ID] = report{Failure: "its config has other backends or weights"}
			}
			continue
		}
		applied[key], reports[e.ID] = e, m.reportOn(e, pools)
		if _, known := m.reports[e.ID]; !known || wasApplied && was.State != e.State {
			m.announce(e, pools[0])
		}
	}
	wasSwitched := make(map[string]bool)
	for _, e := range m.applied {
		if _, stood := m.reports[e.ID]; stood && e.Kind == switchKind {
			wasSwitched[e.Pool] = true
		}
	}
	for i, p := range m.pools {
		if wasSwitched[cmp.Or(p.FormerKey, p.Key)] && !overrides[i].Switched {
			p.Announce(hosts.SwitchEnded, "the config's weights apply")
		}
	}
	m.applied, m.reports = applied, reports
	maps.DeleteFunc(m.trials, func(id string, _ *rollout.Trial) bool { return !reports[id].Trying })
	maps.DeleteFunc(m.checks, func(id string, c *check) bool {
		_, stands := reports[id]
		if !stands {
			c.cancel()
		}
		return !stands
	})
}

func (m *Manager) reportOn(e Entry, pools []Pool) (r report) {
	if c := m.checks[e.ID]; c != nil {
		return c.report
	}
	if trial := m.trials[e.ID]; trial != nil {
		verdict, _ := trial.Judge()
		return report{Trying: true, Suspect: verdict != rollout.Sound}
	}
	for _, p := range pools {
		if e.Kind == switchKind {
			r.Add(p.RetiredWork())
		} else {
			work, _ := p.Work(e.Target.Target)
			r.Add(work)
		}
	}
	return r
}

func (m *Manager) announce(e Entry, p Pool) {
	if e.Kind != checkKind && slices.ContainsFunc(m.stores(), func(s *store) bool { return s.inherits(e) }) {
		if _, known := m.reports[e.ID]; !known {
			logger().Warn("a saved "+string(e.Kind)+" applies", zap.String("pool", e.Pool), zap.Stringer("target", e.Target.Target), zap.Time("since", e.At))
		}
	}
	if e.Kind == switchKind {
		p.Announce(e.State, strings.TrimSuffix(e.String()+": "+e.Reason, ": "))
	}
}
