package upstreams

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"time"
)

// record is an upstream as the config or a source gives it.
type record struct {
	dial        string // as written, which is what stock hashes
	address     string // with placeholders expanded
	rank        int    // 0 for a source's best SRV priority, 1 for its next, and so on
	weight      float64
	maxRequests int
	ips         []string // of an SRV target
}

// member is a host's place in a view.
type member struct {
	*Host
	dial        string
	token       string // its affinity cookie
	weight      float64
	maxRequests int
	credit      float64 // for weighted turns
}

func (m *member) full() bool { return m.maxRequests > 0 && m.load() >= m.maxRequests }

// view is a backend's upstreams: for all requests, or for those
// whose placeholders expand to the same names.
type view struct {
	backend *backend
	key     string
	static  []record
	lookups []*lookup // one for each source
	timer   *time.Timer
	usedAt  time.Time
	dropped bool // its hosts are no longer listed on its account

	members []*member // with a static fallback that is not in use
	serving []*member // without it
	groups  []*group  // by rank
	tokens  map[string]bool
	problem error // with an address

	sortedAt uint64 // the ledger's version
	spreads  bool   // fail_open's percentage applies
	awaited  int    // members that wait for their first readiness result
	invalid  string // why, or ""
}

// group is the members of one SRV priority, or all of them.
type group struct {
	members []*member
	even    bool // their weights are equal
	turn    uint

	passing, failing shelf
}

// shelf sorts members that would take a request by how much we would like them to.
type shelf struct {
	good        []*member
	due         []*member // ejected, and owed a trial
	ejected     []*member
	unreachable []*member
}

// names reports whether the config spells out this address.
func (v *view) names(address string) bool {
	return slices.ContainsFunc(v.backend.static, func(r record) bool { return r.address == address })
}

// populate rebuilds the view's members from its records.
func (p *Pool) populate(v *view, memory Memory) {
	var found []record
	for _, l := range v.lookups {
		found = append(found, l.records...)
	}
	previous := v.members
	size := len(found) + len(v.static)
	v.members, v.serving = make([]*member, 0, size), make([]*member, 0, size)
	v.groups, v.tokens, v.problem, v.sortedAt = nil, nil, nil, 0
	for i, r := range slices.Concat(found, v.static) {
		position := i
		if i >= len(found) {
			position = v.backend.firstRank + i - len(found)
		}
		m, err := p.newMember(v, r, position, memory)
		if err != nil {
			v.problem = err
			continue
		}
		v.members = append(v.members, m)
		if isFallback := len(found) > 0 && i >= len(found); isFallback || m.weight == 0 {
			continue
		}
		v.serving = append(v.serving, m)
		for len(v.groups) <= r.rank {
			v.groups = append(v.groups, &group{even: true})
		}
		g := v.groups[r.rank]
		g.members = append(g.members, m)
		g.even = g.even && m.weight == g.members[0].weight
	}
	if !v.dropped {
		for _, m := range previous {
			p.unlist(m.Host)
		}
	}
	p.wakeChecks()
}

func (p *Pool) newMember(v *view, r record, position int, memory Memory) (*member, error) {
	h, err := p.list(r.address, v, memory)
	if err != nil {
		return nil, err
	}
	if r.ips != nil {
		h.Endpoint.Pin(r.ips)
	}
	m := &member{Host: h, dial: r.dial, weight: r.weight}
	m.maxRequests = cmp.Or(r.maxRequests, v.backend.MaxRequests, p.Passive.UnhealthyRequestCount)
	if policy := p.Policy.find(isWeighted); policy != nil {
		if position < len(policy.weights) {
			m.weight = float64(policy.weights[position])
		} else if v.backend.Implicit {
			m.weight = 0 // as in stock
		}
	}
	if policy := p.Policy.find(isCookie); policy != nil {
		mac := hmac.New(sha256.New, []byte(policy.cookie.Secret))
		mac.Write([]byte(r.dial))
		m.token = hex.EncodeToString(mac.Sum(nil))
		if v.tokens == nil {
			v.tokens = make(map[string]bool)
		}
		v.tokens[m.token] = true
	}
	return m, nil
}

func (p *Pool) dropView(v *view) {
	if v.dropped {
		return
	}
	v.dropped = true
	for _, m := range v.members {
		p.unlist(m.Host)
	}
}

// sort shelves the view's members, if anything has changed since it last did.
func (p *Pool) sort(v *view) {
	if v.sortedAt == p.version {
		return
	}
	v.sortedAt, v.awaited, v.invalid = p.version, 0, v.whyInvalid()
	var healthy, failed int
	for _, m := range v.serving {
		switch {
		case m.verdicts[Readiness].awaited && m.listings > 0 && !m.drained:
			v.awaited++
		case m.declines():
		case m.failedCheck(p) != "":
			failed++
		default:
			healthy++
		}
	}
	v.spreads = p.FailOpen.Spreads(healthy, failed)
	for _, g := range v.groups {
		g.passing.clear()
		g.failing.clear()
		for _, m := range g.members {
			switch {
			case m.declines() || v.invalid != "":
			case v.spreads || m.failedCheck(p) == "":
				g.passing.add(m, p.Policy.Pinning())
			default:
				g.failing.add(m, p.Policy.Pinning())
			}
		}
	}
}

func (s *shelf) clear() {
	*s = shelf{s.good[:0], s.due[:0], s.ejected[:0], s.unreachable[:0]}
}

func (s *shelf) add(m *member, pinning bool) {
	switch e := m.ejection; {
	case e.kind == notEjected, e.due && pinning: // a pinned upstream is tried by its own clients
		s.good = append(s.good, m)
		return
	case e.due:
		s.due = append(s.due, m)
	}
	if m.ejection.kind == faulty {
		s.ejected = append(s.ejected, m)
	} else {
		s.unreachable = append(s.unreachable, m)
	}
}

// reachable yields the members that keep a priority from being down.
func (s *shelf) reachable(yield func(*member) bool) {
	for _, members := range [...][]*member{s.good, s.ejected} {
		for _, m := range members {
			if m.ejection.kind != unreachable && !yield(m) {
				return
			}
		}
	}
}

// pending reports whether the view has upstreams coming: from a first lookup or a first probe.
func (v *view) pending() bool {
	return v.awaited > 0 || v.resolving()
}

// resolving reports whether DNS has yet to say what the view's upstreams are.
func (v *view) resolving() bool {
	return !v.backend.verified && !v.dropped ||
		slices.ContainsFunc(v.lookups, func(l *lookup) bool { return l.askedAt.IsZero() && (l.busy || !v.dropped) })
}
