// Package outage decides how long a backend's requests wait for its return, and how fast they then go on.
// It knows nothing of upstreams, and has no lock.
package outage

import "time"

const (
	// DefaultHold is how long into an outage requests wait.
	DefaultHold = 10 * time.Second
	// Step is how often to look for the return, and to let more requests through after it.
	Step = 25 * time.Millisecond
	// Burst is how many waiting requests may go on at once at first.
	Burst = 16

	stalledAfter = 250 * time.Millisecond
)

// Outage is one backend's time with no usable upstream. It lasts until a response
// has succeeded and the queue is empty, so one that comes and goes has one deadline.
type Outage struct {
	history
	pacing          bool
	window, pending int // how many may await a response, and how many do
	lost            int // that ended with none since lostAt. The upstream may still be working on them
	lostAt          time.Time
	movedAt         time.Time
}

type history struct {
	answered bool      // ever
	since    time.Time // zero if there is no outage
	seenAt   time.Time // when a request last met it
	served   bool      // a response has succeeded since it began
	relapsed bool      // and then it was met again
}

// Inherit carries on from another, without its waiting requests.
func (o *Outage) Inherit(other *Outage) { o.history = other.history }

// Meet takes a request that finds no usable upstream, as has been so since began. It returns when the outage began.
func (o *Outage) Meet(began, now time.Time) time.Time {
	if o.since.IsZero() {
		o.since = began
	}
	o.seenAt, o.relapsed = now, o.served
	return o.since
}

// Answered reports whether the backend has ever given a response.
func (o *Outage) Answered() bool { return o.answered }

// NoteResponse takes the response to an attempt that began at start. hold is the longest wait.
func (o *Outage) NoteResponse(success bool, start, now time.Time, hold time.Duration) {
	o.answered = true
	if success && !o.since.IsZero() && !start.Before(o.since) {
		o.served = true
		o.settle(now, hold)
	}
}

func (o *Outage) settle(now time.Time, hold time.Duration) {
	// An upstream that serves and refuses by turns for the whole wait is overloaded, and more waiting would only hide that.
	overloaded := o.relapsed && now.Sub(o.since) >= hold && now.Sub(o.seenAt) < hold
	if o.served && !o.pacing && !overloaded {
		o.history = history{answered: true}
	}
}

// Pace makes requests go on gradually at the return, window of them at first.
func (o *Outage) Pace(window int) { o.pacing, o.window = true, window }

// Pacing reports whether requests are waiting, or have yet to catch up.
func (o *Outage) Pacing() bool { return o.pacing }

// Full reports whether a request must wait for its turn.
func (o *Outage) Full() bool { return o.pacing && o.pending+o.lost >= o.window }

// NoteAnswer takes a paced request's response. A prompt one lets one more through, and a late one, one fewer: in a
// queue at the upstream they would delay new requests too, and be served after their clients had left.
func (o *Outage) NoteAnswer(prompt, late bool, now time.Time) {
	o.movedAt = now
	if prompt || o.window < Burst {
		o.window++
	} else if late && o.window > Burst {
		o.window--
	}
}

// NoteRoom takes a prompt response to a new request, which shows that one more can go through.
func (o *Outage) NoteRoom() { o.window++ }

// NoteLoss takes one that was sent and got none. Its client may have been about to leave, and so may the next's, so fewer follow, and its place stays taken for a while.
func (o *Outage) NoteLoss(now time.Time) {
	if o.lost == 0 {
		o.lostAt = now
	}
	o.lost, o.window, o.movedAt = o.lost+1, max(o.window/2, 1), now
}

// Widen lets a tenth more through if none has ended lately, so that long polls cannot block the rest.
func (o *Outage) Widen(now time.Time) {
	if now.Sub(o.lostAt) > stalledAfter {
		o.lost = 0
	}
	if now.Sub(o.movedAt) > stalledAfter {
		o.window += 1 + o.window/10
	}
}

// EndPacing says that no request is waiting any more.
func (o *Outage) EndPacing(now time.Time, hold time.Duration) {
	o.pacing = false
	o.settle(now, hold)
}

// Begin counts a request that goes on during pacing. End must follow.
func (o *Outage) Begin(now time.Time) {
	if o.pending == 0 {
		o.movedAt = now
	}
	o.pending++
}

// End follows its response, or its failure.
func (o *Outage) End() { o.pending-- }
