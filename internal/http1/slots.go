package http1

import (
	"slices"
	"time"
)

// slots follows the new connections that idle ones may keep the upstream from accepting.
// They may fill its slots for connections. Or each may keep a thread waiting for its next request, as with Puma.
type slots struct {
	accepts
	waiting    []*time.Time // when each new connection that has had no answer was made, oldest first
	freed      int          // slots, for as many of them. The kernel decides which gets one
	freedAt    time.Time
	rechecking bool
}

// AwaitAccept follows a new connection until done is called. The kernel completes
// a connect that the upstream has no slot for, so silence is the only sign of that.
func (p *Pool) AwaitAccept() (done func(answered bool)) {
	made, ended := new(time.Now()), false
	timer := time.AfterFunc(acceptDelay, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if !ended {
			p.waiting = append(p.waiting, made)
			p.giveUpSlots()
		}
	})
	return func(answered bool) {
		p.mu.Lock()
		defer p.mu.Unlock()
		timer.Stop()
		ended = true
		var freed time.Time
		if p.freed > 0 {
			p.freed, freed = p.freed-1, p.freedAt
		}
		if answered {
			p.noteAnswer(*made, freed, len(p.waiting) > 0)
		}
		if at := slices.Index(p.waiting, made); at >= 0 {
			p.waiting = slices.Delete(p.waiting, at, at+1)
		}
	}
}

// noteFreed is for the close of a connection that the upstream had accepted.
func (s *slots) noteFreed() {
	if s.freed < len(s.waiting) {
		s.freed, s.freedAt = s.freed+1, time.Now()
	}
}

// giveUpSlots closes one idle connection for each new one that waits. Under steady load none would get old.
// Only a surplus one goes on suspicion, or each slow request's new connection would call for another.
func (p *Pool) giveUpSlots() {
	for p.freed < len(p.waiting) && len(p.conns) > 0 {
		made, surplus := *p.waiting[p.freed], p.hasSurplus()
		if !surplus && !p.overdue(made.Add(-sweepInterval)) {
			return // the next sweep is soon enough, and a long poll may never be overdue
		}
		if !surplus && !p.overdue(made) || !p.spare(p.longestIdle()) {
			p.recheckSoon()
			return
		}
		p.closeOldest()
	}
}

func (p *Pool) recheckSoon() {
	if p.rechecking {
		return
	}
	p.rechecking = true
	time.AfterFunc(spareAfter, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.rechecking = false
		p.giveUpSlots()
	})
}

// AwaitHandshake closes an idle connection after each delay until done is called. A handshake
// that waits so long may need the slot of one that its request may not use. If the request
// reuses connections, one that has only just been released is left for it to take.
func (p *Pool) AwaitHandshake(delay time.Duration, reuses bool) (done func(finished bool)) {
	var timer *time.Timer
	p.mu.Lock()
	defer p.mu.Unlock()
	timer = time.AfterFunc(delay, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if timer == nil {
			return
		}
		timer.Reset(delay)
		if len(p.conns) > 0 && !p.accepting() && (!reuses || p.longestIdle() >= spareAfter) {
			p.closeOldest()
		}
	})
	return func(finished bool) {
		p.mu.Lock()
		defer p.mu.Unlock()
		timer.Stop()
		timer = nil
		if finished {
			p.acceptedAt = time.Now()
		}
	}
}
