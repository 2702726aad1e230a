package upstreams

import (
	"net/http"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
)

// Lease is one attempt's place on an upstream. It must be released.
type Lease struct {
	hosts.Attempt
	// The upstream's figures when it was chosen, for stock's placeholders.
	Requests, MaxRequests, Fails int
	// HasPeers is false if its priority has no other upstream.
	HasPeers bool

	pool         *Pool
	set          *memberSet
	member       *member
	level        int
	pluginHeader http.Header
}

// take counts the request against m. The lock must be held.
func (s *Selection) take(m *member, set *memberSet, level int, now time.Time) *Lease {
	p, h := s.pool, m.host
	l := &Lease{
		Requests: h.Load, MaxRequests: m.maxRequests, Fails: h.PassiveFailures(),
		HasPeers: len(set.serving) > 1 || len(p.priorities[level]) > 1,
		pool:     p, set: set, member: m, level: level, pluginHeader: s.plugins.header,
	}
	if s.retryable {
		p.shared.lastSafe = now
	}
	l.Attempt = h.Begin(set, now)
	return l
}

// Rival leases an untried upstream of the same priority as l, if one is free now.
func (s *Selection) Rival(l *Lease) (rival *Lease) {
	s.pool.Hosts.Lock()
	defer s.pool.Hosts.Unlock()
	s.withPlugins(func() {
		now := time.Now()
		rival, _ = s.pickAt(l.level, resort{}, now)
		if rival == nil && l.Host.Eligibility() == hosts.Failing && s.pool.FailOpen.LastResort() {
			rival, _ = s.pickAt(l.level, resort{failing: true}, now)
		}
	})
	return rival
}

// Again leases l's upstream once more in l's place, unless it has since declined requests.
func (s *Selection) Again(l *Lease) *Lease {
	s.pool.Hosts.Lock()
	defer s.pool.Hosts.Unlock()
	if l.Host.Eligibility() > hosts.Failing {
		return nil
	}
	l.Renew()
	again := s.take(l.member, l.set, l.level, time.Now())
	again.pluginHeader = l.pluginHeader
	return again
}

// Report records how the attempt went.
func (l *Lease) Report(r hosts.Report, now time.Time) {
	p := l.pool
	if p.Breaker != nil && r.Err == nil {
		p.Breaker.RecordMetric(r.Status, now.Sub(l.Start))
	}
	l.Attempt.Report(r, now)
	if p.discovers && r.Err != nil && r.Err.Unreachable() {
		p.Hosts.Lock()
		defer p.Hosts.Unlock()
		p.hurryLookups(l.set, now)
	}
}

// SetAffinity adds the affinity cookie, or a plugin's headers, for the upstream that served.
func (s *Selection) SetAffinity(l *Lease, w http.ResponseWriter) {
	for name, values := range l.pluginHeader {
		w.Header()[name] = append(w.Header()[name], values...)
	}
	s.balance.SetCookie(&l.member.Candidate, s.request.Request, w)
}
