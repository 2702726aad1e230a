package resilientproxy

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// matchPredecessors decides which of the old config's handlers each new one carries on
// from: the one with its name, else one identical to it, else the one most like it.
func matchPredecessors(handlers, old []*handlerState) map[*handlerState]*handlerState {
	byName, byConfig := make(map[string]*handlerState), make(map[string]*handlerState, len(old))
	for _, o := range old {
		byConfig[o.config] = o
		if o.pool.Named {
			byName[o.pool.Name] = o
		}
	}
	predecessors, taken := make(map[*handlerState]*handlerState, len(handlers)), make(map[*handlerState]bool, len(old))
	unmatched := slices.Clone(handlers)
	match := func(find func(*handlerState) *handlerState) {
		unmatched = slices.DeleteFunc(unmatched, func(s *handlerState) bool {
			if o := find(s); o != nil && !taken[o] {
				predecessors[s], taken[o] = o, true
			}
			return predecessors[s] != nil
		})
	}
	match(func(s *handlerState) *handlerState { return byName[s.pool.Name] })
	match(func(s *handlerState) *handlerState { return byConfig[s.config] })

	byOrigin := make(map[string][]*handlerState)
	for _, o := range slices.DeleteFunc(slices.Clone(old), func(o *handlerState) bool { return taken[o] }) {
		for _, origin := range o.origins {
			byOrigin[origin] = append(byOrigin[origin], o)
		}
	}
	// Those with the closest likeness choose first.
	likeness := make(map[*handlerState]float64)
	for _, s := range unmatched {
		_, likeness[s] = s.mostAlike(byOrigin, taken)
	}
	slices.SortStableFunc(unmatched, func(a, b *handlerState) int { return cmp.Compare(likeness[b], likeness[a]) })
	match(func(s *handlerState) *handlerState {
		o, _ := s.mostAlike(byOrigin, taken)
		return o
	})
	return predecessors
}

// mostAlike finds the old handler with the largest share of upstreams in common, preferring one with the same checks.
func (s *handlerState) mostAlike(byOrigin map[string][]*handlerState, taken map[*handlerState]bool) (best *handlerState, likeness float64) {
	shared := make(map[*handlerState]float64)
	for _, origin := range s.origins {
		for _, o := range byOrigin[origin] {
			if taken[o] {
				continue
			}
			shared[o]++
			score := shared[o] / float64(max(len(s.origins), len(o.origins)))
			if s.hasSameChecks(o) {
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

func (s *handlerState) hasSameChecks(other *handlerState) bool {
	a, b := s.pool.Checks, other.pool.Checks
	return a[0].Fingerprint == b[0].Fingerprint && a[1].Fingerprint == b[1].Fingerprint
}

// keyPools gives each handler the name that it would have with no predecessor, as after a restart.
func keyPools(handlers []*handlerState, predecessors map[*handlerState]*handlerState, taken map[string]bool) {
	namePools(handlers, nil, maps.Clone(taken))
	for _, s := range handlers {
		if s.key = s.pool.Name; !s.pool.Named {
			s.pool.Name = ""
		}
		if o := predecessors[s]; o != nil {
			s.formerKey = o.key
		}
	}
}

// namePools names each unnamed handler after its first upstream, with a number if that
// name is taken. A handler keeps its predecessor's name while it still has that upstream.
func namePools(handlers []*handlerState, predecessors map[*handlerState]*handlerState, taken map[string]bool) {
	unnamed := slices.DeleteFunc(slices.Clone(handlers), func(s *handlerState) bool { return s.pool.Named })
	for _, s := range unnamed {
		if o := predecessors[s]; o != nil && !o.pool.Named && !taken[o.pool.Name] && slices.Contains(s.origins, o.namedAfter) {
			s.pool.Name, s.namedAfter, taken[o.pool.Name] = o.pool.Name, o.namedAfter, true
		}
	}
	// Servers are provisioned in no fixed order, and the numbers should survive a restart.
	unnamed = slices.DeleteFunc(unnamed, func(s *handlerState) bool { return s.pool.Name != "" })
	slices.SortFunc(unnamed, func(a, b *handlerState) int { return cmp.Compare(a.config, b.config) })
	numbers := make(map[string]int)
	for _, s := range unnamed {
		s.namedAfter = cmp.Or(s.origins...)
		base := cmp.Or(pathSafe(s.namedAfter), "pool")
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
