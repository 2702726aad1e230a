package transport

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestHowOftenATripTriesForAStream(t *testing.T) {
	const ms, endless = time.Millisecond, maxStreamTries * (maxStreamPauses + 1)
	// other is another request, which gets a stream during each try and has it for so long.
	type other struct {
		lasts    time.Duration
		answered bool
	}
	for name, c := range map[string]struct {
		try      time.Duration
		refused  bool
		newConn  bool
		longPoll bool // from before the trip
		other    *other
		want     int
	}{
		"GOAWAY":                                  {try: ms, want: maxDials},
		"GOAWAY while a long poll goes on":        {try: ms, longPoll: true, want: maxDials},
		"GOAWAY for others too":                   {try: ms, other: &other{lasts: 2 * ms}, want: maxStreamTries},
		"a slow GOAWAY for others too":            {try: 300 * ms, other: &other{lasts: 400 * ms}, want: maxStreamTries},
		"others are answered":                     {try: 2 * ms, other: &other{lasts: ms, answered: true}, want: endless},
		"others keep their streams":               {try: ms, other: &other{lasts: 5 * time.Second}, want: endless},
		"a refusal":                               {try: ms, refused: true, want: 1},
		"a refusal while others are answered":     {try: 2 * ms, refused: true, other: &other{lasts: ms, answered: true}, want: 1},
		"a refusal of all on a new connection":    {try: ms, refused: true, newConn: true, want: 1},
		"a refusal for an earlier request's sake": {try: ms, refused: true, newConn: true, longPoll: true, want: maxStreamTries},
		"a refusal on a new connection":           {try: 2 * ms, refused: true, other: &other{lasts: ms, answered: true}, newConn: true, want: endless},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				e := new(Endpoint)
				if c.longPoll {
					e.streams.begin(new(tracedRoundTrip))
					time.Sleep(ms)
				}
				tries, made := streamTries{since: time.Now()}, 0
				for again := true; again; again = tries.again(t.Context(), e, c.refused) {
					if rt := new(tracedRoundTrip); c.other != nil {
						e.streams.begin(rt)
						time.AfterFunc(c.other.lasts, func() { e.streams.end(rt, c.other.answered) })
					}
					if c.newConn {
						e.streams.noteNewConn()
					}
					time.Sleep(c.try)
					made, tries.dials = made+1, tries.dials+1
				}
				if made != c.want {
					t.Errorf("made %d tries, want %d", made, c.want)
				}
			})
		})
	}
}

func TestClientThatLeavesEndsThePauseForAStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		tries := streamTries{since: time.Now(), dials: maxDials}
		if tries.again(ctx, new(Endpoint), false) || time.Since(tries.since) > 0 {
			t.Errorf("it went on for %v", time.Since(tries.since))
		}
	})
}
