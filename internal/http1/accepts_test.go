package http1

import (
	"testing"
	"testing/synctest"
	"time"
)

// answers has so many connections of a backlog answered, one after each gap. If aided, a slot was freed just before each.
func (a *accepts) answers(n int, gap time.Duration, aided bool) {
	made := time.Now()
	for range n {
		time.Sleep(gap)
		var freed time.Time
		if aided {
			freed = time.Now().Add(-ms)
		}
		a.noteAnswer(made, freed, true)
	}
}

func TestHowLongASpareConnectionHasBeenIdle(t *testing.T) {
	for name, c := range map[string]struct {
		history func(*accepts)
		want    time.Duration
	}{
		"accepts that need aid":  {func(a *accepts) { a.answers(9, 20*ms, true) }, 20 * ms},
		"accepts that need none": {func(a *accepts) { a.answers(9, 20*ms, false) }, 150 * ms},
		"accepts that have stopped": {func(a *accepts) {
			a.answers(9, 20*ms, false)
			time.Sleep(100 * ms)
		}, 0},
		"aid that had no effect": {func(a *accepts) {
			freed := time.Now()
			for range 3 {
				time.Sleep(30 * ms)
				a.noteAnswer(freed, freed, true)
			}
		}, 150 * ms},
		"a worker that fills its slots": {func(a *accepts) {
			a.answers(64, 0, false)
			a.answers(1, 20*ms, true)
		}, 20 * ms},
		"a wait that was for our aid": {func(a *accepts) {
			a.answers(200, 90*ms, true)
			time.Sleep(100 * ms)
		}, 0},
		"one slow request among quick ones": {func(a *accepts) {
			a.answers(1, ms, false)
			a.answers(1, 5*time.Second, false)
			time.Sleep(100 * ms)
		}, 0},
		"a slow request before any reuse": {func(a *accepts) {
			a.longest = 0
			a.answers(1, 5*time.Second, false)
			time.Sleep(100 * ms)
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				a := accepts{longest: 10 * ms}
				c.history(&a)
				if !a.spare(c.want) || c.want > 0 && a.spare(c.want-ms) {
					t.Errorf("want it spare from %v, with %+v", c.want, a)
				}
			})
		})
	}
}
