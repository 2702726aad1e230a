package http1

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestWhichIdleConnectionsAreSafe(t *testing.T) {
	const ms = time.Millisecond
	for name, test := range map[string]struct {
		learn func(*Timeouts)
		limit time.Duration
	}{
		"nothing known":      {func(*Timeouts) {}, time.Second},
		"one was answered":   {func(t *Timeouts) { t.NoteSurvived(time.Minute) }, 59 * time.Second},
		"one is still open":  {func(t *Timeouts) { t.NoteOpen(time.Minute) }, 29 * time.Second},
		"and one was closed": {func(t *Timeouts) { t.NoteSurvived(time.Minute); t.noteClosed(5 * time.Second) }, time.Second},
		"a short timeout":    {func(t *Timeouts) { t.NoteLost(400*ms, ms); t.NoteOpen(time.Minute) }, 100 * ms},
		"disproved":          {func(t *Timeouts) { t.NoteLost(400*ms, ms); t.NoteSurvived(900 * ms) }, time.Second},
		"a later crash":      {func(t *Timeouts) { t.NoteLost(400*ms, time.Second) }, time.Second},
	} {
		var timeouts Timeouts
		test.learn(&timeouts)
		if !timeouts.Safe(test.limit-1) || timeouts.Safe(test.limit) {
			t.Errorf("%s: the limit is not %v", name, test.limit)
		}
	}
}

func TestShortTimeoutIsForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var timeouts Timeouts
		timeouts.NoteLost(400*time.Millisecond, 0)
		for _, want := range []bool{false, true} {
			time.Sleep(6 * time.Minute)
			if timeouts.Safe(500*time.Millisecond) != want {
				t.Errorf("safe: want %v", want)
			}
		}
	})
}
