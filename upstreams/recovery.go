package upstreams

import (
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admission"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outage"
)

const (
	pingsPerStep = 4
	// With no request on hold, a return need not be found so soon.
	idleStep = 4 * outage.Step
)

// recovery looks for the return of the sets that requests want, and then lets those through.
type recovery struct {
	sets  []*memberSet
	turn  int // among their hosts that are down
	timer *time.Timer
	brisk bool // the next step is due within outage.Step
}

// watch includes the set in the steps until the given time, and for as long as requests wait.
func (s *sharedState) watch(set *memberSet, until time.Time) {
	r, registry := &s.recovery, set.pool.Hosts
	if r.timer == nil {
		r.timer = time.AfterFunc(idleStep, func() {
			registry.Lock()
			defer registry.Unlock()
			s.step(time.Now())
		})
	}
	if len(r.sets) == 0 || set.outage.Pacing() && !r.brisk {
		r.brisk = true
		r.timer.Reset(time.Millisecond)
	}
	if set.watchedUntil.IsZero() {
		r.sets = append(r.sets, set)
	}
	if until.After(set.watchedUntil) {
		set.watchedUntil = until
	}
}

func (s *sharedState) step(now time.Time) {
	r, held := &s.recovery, s.queue.Count(admission.Restarting)
	var down []*hosts.Host
	adjusted := false
	r.sets = slices.DeleteFunc(r.sets, func(set *memberSet) bool {
		set.pool.sort(set)
		o, away := &set.outage, !set.awaySince.IsZero()
		if o.Pacing() && (held == 0 || !away && !o.Full()) {
			o.EndPacing(now, set.pool.Hold)
		} else if o.Pacing() && !away {
			o.Adjust(now)
			adjusted = true
		}
		if !o.Pacing() && (set.dropped || now.After(set.watchedUntil)) && (!away || s.queue.Count(admission.Unavailable) == 0) {
			set.watchedUntil = time.Time{}
			return true
		}
		down = append(down, set.lookForReturn(now)...)
		return false
	})
	if adjusted {
		s.queue.Dispatch(func(admission.Reason) bool { return false })
	}
	for range min(len(down), pingsPerStep) {
		r.turn = (r.turn + 1) % len(down)
		down[r.turn].Hurry(now)
	}
	r.brisk = held > 0
	if r.brisk {
		r.timer.Reset(outage.Step)
	} else if len(r.sets) > 0 {
		r.timer.Reset(idleStep)
	}
}

// lookForReturn hurries the set's lookups if requests are on hold, and returns the hosts to try.
func (set *memberSet) lookForReturn(now time.Time) (down []*hosts.Host) {
	awaited := set.outage.Pacing() && !set.awaySince.IsZero()
	if awaited {
		set.pool.hurryLookups(set, 2*outage.Step, now)
	}
	for h := range set.Hosts {
		if h.Down != nil && (awaited || set.pool.Ping != nil && !h.PerRequest) {
			down = append(down, h)
		}
	}
	return down
}
