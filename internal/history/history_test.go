package history

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestBudgetFollowsTheLastTenSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		history := New()
		expect := func(want int) {
			t.Helper()
			got := 0
			for history.Spend(20, 1) != nil {
				got++
			}
			if got != want {
				t.Errorf("got %d repeats, want %d", got, want)
			}
		}
		for range 100 {
			history.NoteRequest(time.Now())
		}
		expect(30)
		time.Sleep(9 * time.Second)
		expect(0)
		time.Sleep(time.Second)
		expect(10)
	})
}
