package upstreams

import (
	"net/http"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/discovery"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/members"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/rollout"
)

// Lease is one attempt's place on an upstream. It must be released.
// A request's first lives in its Selection, so nothing may keep it for longer than that.
type Lease struct {
	hosts.Attempt
	Figures Figures
	// HasPeers is false if its priority has no other upstream.
	HasPeers bool
	// HasOthers is false if its pool has none.
	HasOthers bool
	// Unwell is true for a retry on an upstream that is itself failing.
	Unwell bool
	// Queueing is true for a retry on one that has a queue.
	Queueing bool
	// Futile is true for a retry on one that has been hanging up on repeats too.
	Futile bool

	// FailedOpen is true if only fail_open lets its upstream serve.
	FailedOpen bool
	// Trial is the gradual switch under way in its priority, or nil. OnTrial is true if it is at that switch's backend.
	Trial   *rollout.Trial
	OnTrial bool

	pool         *Pool
	set          *memberSet
	member       *members.Member
	level        int
	pluginHeader http.Header
}

// Backend is the name of its upstream's.
func (l *Lease) Backend() string { return l.set.backend.Name }

// HasAlternative reports whether a retry could go to another upstream, as the config stands.
func (l *Lease) HasAlternative() bool {
	p := l.pool
	p.Hosts.Lock()
	defer p.Hosts.Unlock()
	if len(p.priorities[l.level]) > 1 {
		return len(l.set.Serving) > 1 || p.Failover.Unavailable
	}
	return len(l.set.Serving) > 1 || l.level < len(p.priorities)-1
}

// Figures are an upstream's when it was chosen, for stock's placeholders.
type Figures struct{ Requests, MaxRequests, Fails int }

// take counts the request against m. The lock must be held.
func (s *Selection) take(m *members.Member, set *memberSet, level int, now time.Time) *Lease {
	p, h := s.pool, m.Host
	l := &s.first
	if l.pool != nil {
		l = new(Lease)
	}
	*l = Lease{
		Figures:  Figures{h.Load, m.MaxRequests, h.PassiveFailures()},
		HasPeers: len(set.Serving) > 1 || len(p.priorities[level]) > 1,
		pool:     p, set: set, member: m, level: level, pluginHeader: s.plugins.header,
	}
	if p.trial != nil && p.trial.Priority == set.backend.Priority {
		l.Trial, l.OnTrial = p.overrides.Trial, set.backend == p.trial
		l.HasPeers = l.HasPeers || l.OnTrial
	}
	l.HasOthers = l.HasPeers || len(p.priorities) > 1
	l.Unwell = s.tried != nil && h.Unwell(s.route, now)
	l.Queueing = s.tried != nil && h.Record.Queueing(now)
	l.FailedOpen = p.FailOpen != nil && h.Eligibility() == hosts.Failing
	l.Futile = h.LostRepeats >= maxLostRepeats
	if h.Ejection.Cause == outlier.Unreachable {
		s.downTried++
	}
	if s.retryable {
		p.shared.lastSafe = now
	}
	l.Attempt = h.Begin(s.route, set, now)
	if s.identified {
		l.Share = set.lanes[0].Begin(s.client)
	}
	l.Await(s.Owner)
	if s.held && set.Outage.Pacing() {
		l.Paced = true
		set.Outage.Begin(now)
	}
	return l
}

// Rival leases an untried upstream of the same priority as l, if one is free now.
// With a maxDelay, it must also be one that is well, and has no request waiting for that long.
func (s *Selection) Rival(l *Lease, maxDelay time.Duration) *Lease {
	s.pool.Hosts.Lock()
	defer s.pool.Hosts.Unlock()
	return s.rival(l, maxDelay)
}

// NoteDelivered says that an upstream has had the request. So it waits for no
// learned limit, and need no longer avoid upstreams where many connects have been slow.
func (s *Selection) NoteDelivered() { s.delivered, s.raced = true, false }

// Race is Rival, for a request whose latest connect, to stalled, is slow.
func (s *Selection) Race(l, stalled *Lease) *Lease {
	s.pool.Hosts.Lock()
	defer s.pool.Hosts.Unlock()
	stalled.Host.Stalls++
	s.raced = true
	return s.rival(l, 0)
}

func (s *Selection) rival(l *Lease, maxDelay time.Duration) (rival *Lease) {
	s.maxDelay = maxDelay
	defer func() { s.maxDelay = 0 }()
	s.withPlugins(func() {
		now := time.Now()
		rival, _ = s.pickAt(l.level, resort{}, now)
		if rival == nil && l.Host.Eligibility() == hosts.Failing && s.pool.FailOpen.LastResort() {
			rival, _ = s.pickAt(l.level, resort{failing: true}, now)
		}
		// In what looks like an outage, those known to be down go side by side with the rest, so that all take one timeout.
		if rival == nil && (l.Host.Ejection.Cause == outlier.Unreachable || maxDelay == 0 && len(s.tried) > maxDownTried) {
			rival, _ = s.pickAt(l.level, resort{unreachable: true}, now)
		}
	})
	return rival
}

// Rescue leases an untried upstream that is well, of any priority that the request has reached, if one is free now.
func (s *Selection) Rescue(stuck *Lease) (lease *Lease) {
	s.pool.Hosts.Lock()
	defer s.pool.Hosts.Unlock()
	if !stuck.BeginRescue(time.Now()) { // before a plugin's turn, which lets go of the lock
		return nil
	}
	s.rescuing = true
	defer func() { s.rescuing = false }()
	s.forgetReturned(time.Now())
	s.withPlugins(func() {
		for level, backends := range s.pool.priorities {
			lease, _ = s.pickAt(level, resort{}, time.Now())
			if lease != nil || s.staysAt(backends) {
				return
			}
		}
	})
	if lease == nil {
		stuck.UndoRescue()
	}
	return lease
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

// Report is hosts.Attempt's, and also tells the breaker and the backend's sources.
func (l *Lease) Report(r hosts.Report, now time.Time) (failedPassively bool) {
	p := l.pool
	if p.Breaker != nil && r.Err == nil {
		p.Breaker.RecordMetric(r.Status, now.Sub(l.Start))
	}
	if p.discovers && r.Err != nil && r.Err.Unreachable() {
		p.Hosts.Lock()
		l.set.HurryLookups(discovery.MinInterval, now)
		p.Hosts.Unlock()
	}
	return l.Attempt.Report(r, now)
}

// SetAffinity adds the affinity cookie, or a plugin's headers, for the upstream that served.
func (s *Selection) SetAffinity(l *Lease, w http.ResponseWriter) {
	for name, values := range l.pluginHeader {
		w.Header()[name] = append(w.Header()[name], values...)
	}
	s.balance.SetCookie(&l.member.Candidate, s.request.Request, w)
}
