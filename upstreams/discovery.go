package upstreams

import (
	"context"
	"reflect"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const (
	lookupTimeout = 10 * time.Second

	// DNS is asked again this soon when its answer is not working, and no sooner.
	minLookupInterval = time.Second
	// An empty or failed answer is kept for at most this long.
	badAnswerInterval = 5 * time.Second
)

// lookup is one source's answer for one view.
type lookup struct {
	name    string
	records []record
	problem string    // with the last lookup
	askedAt time.Time // when the last lookup ended; zero before the first has
	due     time.Time
	graced  bool // the operator has said how long to pause
	busy    bool
}

// refresh starts the view's lookups that are due. No request waits for any but the first.
func (p *Pool) refresh(v *view, now time.Time) {
	var next time.Time
	for i, l := range v.lookups {
		s := v.backend.sources[i]
		switch {
		case s.plugin != nil || l.busy:
		case !now.Before(l.due):
			l.busy = true
			go p.lookUp(v, s, l)
		case next.IsZero() || l.due.Before(next):
			next = l.due
		}
	}
	// Other views are refreshed when they are used.
	if v != v.backend.fixed || p.stop == nil || next.IsZero() {
		return
	}
	if v.timer != nil {
		v.timer.Stop()
	}
	v.timer = time.AfterFunc(next.Sub(now), func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.stop != nil {
			p.refresh(v, time.Now())
		}
	})
}

// hurry brings the view's next lookups forward, because its upstreams may have moved.
func (p *Pool) hurry(v *view, now time.Time) {
	sooner := false
	for _, l := range v.lookups {
		if due := l.askedAt.Add(minLookupInterval); due.Before(l.due) && !l.graced {
			l.due, sooner = due, true
		}
	}
	if sooner {
		p.refresh(v, now)
	}
}

func (p *Pool) lookUp(v *view, s source, l *lookup) {
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	records, err := s.lookUp(ctx, l.name)
	cancel()

	p.mu.Lock()
	defer p.mu.Unlock()
	now, pause, problem := time.Now(), s.refresh, ""
	failed := err != nil && (!outcome.IsNoSuchName(err) || s.grace > 0) // grace_period covers any error, as in stock
	if failed {
		records = l.records
	}
	if err != nil {
		problem = err.Error()
	}
	if l.graced = failed && s.grace > 0 && len(records) > 0; l.graced {
		pause = s.grace
	} else if failed || len(records) == 0 {
		pause = min(pause, badAnswerInterval)
	}
	if problem != "" && l.problem == "" && !v.backend.templated {
		p.news = append(p.news, Change{At: now, State: LookupFailed, Reason: problem})
	}
	same := reflect.DeepEqual(records, l.records)
	l.records, l.problem, l.askedAt, l.due, l.busy = records, problem, now, now.Add(pause), false
	if !same {
		p.populate(v, nil)
	}
	if p.stop != nil && v == v.backend.fixed {
		p.refresh(v, now)
	}
	p.changed()
}

// adoptViews gives a new backend its first views, with the answers that its predecessor had.
func (p *Pool) adoptViews(b *backend, predecessor *Pool, memory Memory) {
	var old *backend
	if predecessor != nil {
		at := slices.IndexFunc(predecessor.backends, func(old *backend) bool {
			return old.sourceJSON == b.sourceJSON && old.perRequest == b.perRequest &&
				(!b.perRequest || slices.Equal(old.Origins(), b.Origins()))
		})
		if at >= 0 {
			old = predecessor.backends[at]
		}
	}
	if !b.perRequest {
		e := b.expand(nil)
		if old != nil {
			e.lookups = copyLookups(old.fixed.lookups)
		}
		b.fixed = p.newView(b, e, memory)
		return
	}
	if old == nil {
		return
	}
	for key, v := range old.views {
		static := slices.Clone(b.static)
		for i := range static {
			static[i].address = v.static[i].address
		}
		p.newView(b, expansion{key: key, static: static, lookups: copyLookups(v.lookups)}, memory).usedAt = v.usedAt
	}
}

func copyLookups(lookups []*lookup) []*lookup {
	copies := make([]*lookup, len(lookups))
	for i, l := range lookups {
		copies[i] = new(*l)
		copies[i].busy = false
	}
	return copies
}

func (p *Pool) newView(b *backend, e expansion, memory Memory) *view {
	v := &view{backend: b, key: e.key, static: e.static, lookups: e.lookups, dropped: p.closed}
	b.views[e.key] = v
	p.populate(v, memory)
	return v
}
