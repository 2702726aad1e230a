package discovery

import (
	"context"
	"net/http"
	"reflect"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const (
	lookupTimeout = 10 * time.Second

	// MinInterval is how soon DNS is asked again when its answer is not working.
	MinInterval = time.Second
	// An empty or failed answer is kept for at most this long.
	badAnswerInterval = 5 * time.Second
)

// Expansion is a backend's upstreams: for all requests, or for those whose placeholders give the same Key.
type Expansion struct {
	Key     string
	Static  []Upstream
	lookups []*Lookup // one for each source
}

// Found lists what the sources have answered.
func (e *Expansion) Found() (found []Upstream) {
	for _, l := range e.lookups {
		found = append(found, l.found...)
	}
	return found
}

// HasAnswer reports whether some source has found an upstream.
func (e *Expansion) HasAnswer() bool {
	return slices.ContainsFunc(e.lookups, func(l *Lookup) bool { return len(l.found) > 0 })
}

// Resolving reports whether a source has yet to answer. abandoned says that no more lookups will be started.
func (e *Expansion) Resolving(abandoned bool) bool {
	return slices.ContainsFunc(e.lookups, func(l *Lookup) bool { return l.askedAt.IsZero() && (l.busy || !abandoned) })
}

// Problem says why a source's last lookup failed, or "".
func (e *Expansion) Problem() string {
	for _, l := range e.lookups {
		if l.problem != "" {
			return l.problem
		}
	}
	return ""
}

// StartDue returns the lookups that the caller must now Run and Finish, and when the next is due, if any is.
func (e *Expansion) StartDue(now time.Time) (due []*Lookup, next time.Time) {
	for _, l := range e.lookups {
		switch {
		case l.source.plugin != nil || l.busy:
		case !now.Before(l.due):
			l.busy, due = true, append(due, l)
		case next.IsZero() || l.due.Before(next):
			next = l.due
		}
	}
	return due, next
}

// Hurry brings the next lookups forward to interval after the last, because the upstreams may have moved. It reports whether it changed any.
func (e *Expansion) Hurry(interval time.Duration) (sooner bool) {
	for _, l := range e.lookups {
		if due := l.askedAt.Add(interval); due.Before(l.due) && !l.graced {
			l.due, sooner = due, true
		}
	}
	return sooner
}

// Lookup is one source's answer for one expansion.
type Lookup struct {
	source  source
	name    string
	found   []Upstream
	problem string    // with the last lookup
	askedAt time.Time // when the last lookup ended; zero before the first has
	due     time.Time
	graced  bool // the operator has said how long to pause
	busy    bool
}

// Run asks DNS. It needs no lock.
func (l *Lookup) Run() ([]Upstream, error) {
	ctx, cancel := context.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	return l.source.lookUp(ctx, l.name)
}

// Finish takes Run's result. It reports whether the upstreams have changed, and a problem where there was none.
func (l *Lookup) Finish(found []Upstream, err error, now time.Time) (changed bool, newProblem string) {
	pause, problem := l.source.refresh, ""
	failed := err != nil && (!outcome.IsNoSuchName(err) || l.source.grace > 0) // grace_period covers any error, as in stock
	if failed {
		found = l.found
	}
	if err != nil {
		problem = err.Error()
	}
	l.graced = failed && l.source.grace > 0 && len(found) > 0
	if l.graced {
		pause = l.source.grace
	} else if failed || len(found) == 0 {
		pause = min(pause, badAnswerInterval)
	}
	if l.problem == "" {
		newProblem = problem
	}
	changed = !reflect.DeepEqual(found, l.found)
	l.found, l.problem, l.askedAt, l.due, l.busy = found, problem, now, now.Add(pause), false
	return changed, newProblem
}

func (l *Lookup) askPlugin(r *http.Request, isRetry bool) {
	l.askedAt = time.Now()
	if caching, ok := l.source.plugin.(reverseproxy.CachingUpstreamSource); ok && isRetry {
		_ = caching.ResetCache(r) // at worst the answer is the cached one
	}
	found, err := l.source.plugin.GetUpstreams(r)
	if err != nil {
		l.problem = outcome.Brief(err)
		return
	}
	for _, upstream := range found {
		l.found = append(l.found, Upstream{Dial: upstream.Dial, Weight: 1, MaxRequests: upstream.MaxRequests})
	}
}
