package outage

import (
	"testing"
	"time"
)

func TestUpstreamThatServesAndRefusesByTurnsHasOneDeadline(t *testing.T) {
	var o Outage
	start := time.Now()
	now := start
	// turn meets a refusal and then a response, while others still wait, and returns when the outage began.
	turn := func(waiting bool) time.Time {
		began := o.Meet(now, now)
		o.Pace(Burst)
		now = now.Add(time.Second)
		o.NoteResponse(true, now, now, DefaultHold)
		if !waiting {
			o.EndPacing(now, DefaultHold)
		}
		return began
	}
	for now.Sub(start) < 3*DefaultHold {
		if began := turn(now.Sub(start) < DefaultHold); !began.Equal(start) {
			t.Fatalf("at %v, a new wait began", now.Sub(start))
		}
	}
	now = now.Add(DefaultHold)
	o.NoteResponse(true, now, now, DefaultHold)
	if want := now; !turn(false).Equal(want) {
		t.Error("there is no new wait after a whole hold without a refusal")
	}
	if want := now; !turn(false).Equal(want) {
		t.Error("there is no new wait after an outage that ended")
	}
}
