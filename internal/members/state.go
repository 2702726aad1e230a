package members

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
)

// Sort makes the set's candidates, if anything has changed since it last did.
func (set *Set) Sort() {
	from := set.Source
	if set.sortedAt == from.Registry.Version {
		return
	}
	var counts [hosts.Declines + 1]int
	for _, m := range set.Serving {
		counts[m.Host.Eligibility()]++
	}
	set.sortedAt, set.Invalid = from.Registry.Version, set.whyInvalid()
	set.Awaited, set.Failed = counts[hosts.Awaited], counts[hosts.Failing]
	set.Spreads, set.AwaySince = from.FailOpen.Spreads(counts[hosts.Passing], set.Failed), set.whenAway()
	set.Drained = !from.DrainedAt.IsZero() || len(set.Serving) > 0 && !slices.ContainsFunc(set.Serving, func(m *Member) bool { return !m.Host.Drained() })
	for _, g := range set.Groups {
		g.Passing.clear()
		g.Failing.clear()
		for _, m := range g.Members {
			switch eligibility := m.Host.Eligibility(); {
			case eligibility > hosts.Failing || set.Invalid != "" || set.Drained:
			case eligibility == hosts.Passing || set.Spreads:
				g.Passing.add(m, from.Policy.Pinning())
			default:
				g.Failing.add(m, from.Policy.Pinning())
			}
		}
	}
}

// Pending reports whether the set has upstreams coming: from a first lookup or a first probe.
func (set *Set) Pending() bool { return set.Awaited > 0 || set.Unresolved() }

// Unresolved reports whether DNS has yet to say what the set's upstreams are.
func (set *Set) Unresolved() bool {
	return !set.Source.Verified && !set.Dropped || set.Resolving(set.Dropped)
}

func (set *Set) whyInvalid() string {
	switch from := set.Source; {
	case from.TopLevel || from.Spec.Dynamic():
		return ""
	case len(from.Spec.Static) == 0:
		return "it lists no upstreams"
	case len(set.Members) > 0 && !slices.ContainsFunc(set.Members, func(m *Member) bool { return m.Host.Name != discovery.NameMissing }):
		return "none of its host names exist"
	}
	return ""
}

// whenAway is when the set lost its last usable member, or zero unless it has none and one is expected back.
func (set *Set) whenAway() (since time.Time) {
	if !set.Source.DrainedAt.IsZero() {
		return set.Source.DrainedAt
	}
	if len(set.Serving) == 0 && set.Source.Spec.Dynamic() {
		return set.changedAt
	}
	for _, m := range set.Serving {
		switch h, e := m.Host, m.Host.Eligibility(); {
		case h.Down == nil && (e == hosts.Passing || e == hosts.Failing && set.Source.FailOpen.LastResort()):
			return time.Time{}
		case h.AwaySince.After(since):
			since = h.AwaySince
		}
	}
	return since
}

// Offers reports whether the set has an upstream to try among those that pass their
// checks, and among those that do not. One that is owed a trial counts: with no
// traffic, it could never show that it has recovered.
func (set *Set) Offers() (passing, failing bool) {
	for _, g := range set.Groups {
		passing = passing || len(g.Passing.Good)+len(g.Passing.Due)+len(g.Passing.Faulty) > 0
		failing = failing || len(g.Failing.Good)+len(g.Failing.Due)+len(g.Failing.Faulty) > 0
	}
	return passing, failing
}

// WhyUnavailable explains a set that offers nothing.
func (set *Set) WhyUnavailable() string {
	if !set.Source.DrainedAt.IsZero() {
		return "it is drained"
	}
	if len(set.Serving) == 0 {
		return cmp.Or(set.Problem(), "it has no upstreams")
	}
	counts := make(map[hosts.State]int)
	for _, m := range set.Serving {
		counts[m.Host.State()]++
	}
	var parts []string
	for _, state := range hosts.States {
		if counts[state] > 0 {
			parts = append(parts, fmt.Sprint(counts[state], " ", state))
		}
	}
	return strings.Join(parts, ", ")
}
