package http1

import (
	"slices"
	"time"
)

const (
	// A new connection that has had no answer for this long may be waiting for a slot.
	acceptDelay = 100 * time.Millisecond
	// It probably is if it has also waited this many times as long as any recent request on an older one.
	acceptFactor = 3
	// That longest time fades by one part in so many with each request.
	longestMemory = 64
	// The load can do without a connection that has been idle for this long.
	spareAfter = 20 * time.Millisecond
)

// slots is the evidence that idle connections keep the upstream from accepting new ones.
// They may fill its slots for connections. Or each may keep a thread waiting for its next request, as with Puma.
type slots struct {
	waiting    []*time.Duration // when each new connection that has had no answer was made, from epoch, oldest first
	freed      int              // slots, for as many of them. The kernel decides which gets one
	longest    time.Duration    // that a request has lately taken on a reused connection, or 0
	acceptedAt time.Time        // when a new connection last had an answer, or finished its handshake
	rechecking bool
}

// accepting reports whether new connections are getting through, if slowly.
func (s *slots) accepting() bool { return time.Since(s.acceptedAt) < acceptDelay }

func (s *slots) noteReuse(took time.Duration) {
	s.longest = max(took, s.longest-s.longest/longestMemory)
}

// AwaitAccept follows a new connection until done is called. The kernel completes
// a connect that the upstream has no slot for, so silence is the only sign of that.
func (p *Pool) AwaitAccept() (done func(answered bool)) {
	made, ended := new(time.Since(epoch)), false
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
		if answered {
			p.acceptedAt = time.Now()
		}
		ended, p.freed = true, max(p.freed-1, 0)
		if at := slices.Index(p.waiting, made); at >= 0 {
			p.waiting = slices.Delete(p.waiting, at, at+1)
		}
	}
}

// giveUpSlots closes one idle connection for each new one that waits. Under steady load none would get old.
// Only a surplus one goes on suspicion, or each slow request's new connection would call for another.
func (p *Pool) giveUpSlots() {
	for ; p.freed < len(p.waiting) && len(p.conns) > 0; p.freed++ {
		if overdue := p.longest > 0 && time.Since(epoch)-*p.waiting[p.freed] > acceptFactor*p.longest; !overdue && !p.hasSurplus() {
			return
		}
		// The upstream may only be slow over each new connection. To close one that the load needs would then make another wait, without end.
		if p.accepting() && time.Since(epoch)-p.conns[0].idleSince < spareAfter {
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
		if len(p.conns) > 0 && !p.accepting() && (!reuses || time.Since(epoch)-p.conns[0].idleSince >= spareAfter) {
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
