package resilientproxy

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// matchPredecessors decides which of the old config's sites each new one carries on
// from: the one with its name, else one identical to it, else the one most like it.
func matchPredecessors(sites, old []*site) map[*site]*site {
	byName, byConfig := make(map[string]*site), make(map[string]*site, len(old))
	for _, o := range old {
		byConfig[o.config] = o
		if o.pool.Named {
			byName[o.pool.Name] = o
		}
	}
	predecessors, taken := make(map[*site]*site, len(sites)), make(map[*site]bool, len(old))
	unmatched := slices.Clone(sites)
	match := func(find func(*site) *site) {
		unmatched = slices.DeleteFunc(unmatched, func(s *site) bool {
			if o := find(s); o != nil && !taken[o] {
				predecessors[s], taken[o] = o, true
			}
			return predecessors[s] != nil
		})
	}
	match(func(s *site) *site { return byName[s.pool.Name] })
	match(func(s *site) *site { return byConfig[s.config] })

	byOrigin := make(map[string][]*site)
	for _, o := range slices.DeleteFunc(slices.Clone(old), func(o *site) bool { return taken[o] }) {
		for _, origin := range o.origins {
			byOrigin[origin] = append(byOrigin[origin], o)
		}
	}
	// Those with the closest likeness choose first.
	likeness := make(map[*site]float64)
	for _, s := range unmatched {
		_, likeness[s] = s.mostAlike(byOrigin, taken)
	}
	slices.SortStableFunc(unmatched, func(a, b *site) int { return cmp.Compare(likeness[b], likeness[a]) })
	match(func(s *site) *site {
		o, _ := s.mostAlike(byOrigin, taken)
		return o
	})
	return predecessors
}

// mostAlike finds the old site with the largest share of upstreams in common, preferring one with the same checks.
func (s *site) mostAlike(byOrigin map[string][]*site, taken map[*site]bool) (best *site, likeness float64) {
	shared := make(map[*site]float64)
	for _, origin := range s.origins {
		for _, o := range byOrigin[origin] {
			if taken[o] {
				continue
			}
			shared[o]++
			score := shared[o] / float64(max(len(s.origins), len(o.origins)))
			if s.asksTheSameAs(o) {
				score++
			}
			if score > likeness {
				best, likeness = o, score
			}
			if score == 2 {
				return best, likeness
			}
		}
	}
	return best, likeness
}

func (s *site) asksTheSameAs(other *site) bool {
	a, b := s.pool.Checks, other.pool.Checks
	return a[0].Question == b[0].Question && a[1].Question == b[1].Question
}

// nameSites names each unnamed site after its first upstream, with a number if that
// name is taken. A site keeps its predecessor's name while it still has that upstream.
func nameSites(sites []*site, predecessors map[*site]*site, taken map[string]bool) {
	unnamed := slices.DeleteFunc(slices.Clone(sites), func(s *site) bool { return s.pool.Named })
	for _, s := range unnamed {
		if o := predecessors[s]; o != nil && !o.pool.Named && !taken[o.pool.Name] && slices.Contains(s.origins, o.namesake) {
			s.pool.Name, s.namesake, taken[o.pool.Name] = o.pool.Name, o.namesake, true
		}
	}
	// Servers are provisioned in no fixed order, and the numbers should survive a restart.
	unnamed = slices.DeleteFunc(unnamed, func(s *site) bool { return s.pool.Name != "" })
	slices.SortFunc(unnamed, func(a, b *site) int { return cmp.Compare(a.config, b.config) })
	numbers := make(map[string]int)
	for _, s := range unnamed {
		s.namesake = cmp.Or(s.origins...)
		base := cmp.Or(pathSafe(s.namesake), "pool")
		for s.pool.Name = base; taken[s.pool.Name]; {
			numbers[base]++
			s.pool.Name = base + "-" + strconv.Itoa(numbers[base]+1)
		}
		taken[s.pool.Name] = true
	}
}

func pathSafe(origin string) string {
	words := strings.FieldsFunc(origin, func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune(".:_-", r)
	})
	return strings.Trim(strings.Join(words, "-"), ".")
}
