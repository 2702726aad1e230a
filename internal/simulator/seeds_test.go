//go:build !race

package simulator

import (
	"slices"
	"testing"
)

// In these draws every upstream of a large pool drops SYNs, and some clients leave during a connect.
func TestLargeOutageFailsPromptly(t *testing.T) {
	for _, seed := range []uint64{101022, 103275, 105389, 202250} {
		if c := judge(t, newDraw(seed, false)); c.closeness > 1 {
			t.Error(c.text)
		}
	}
}

// In these draws the pool is busy, and a backlog or repeats could overload it.
func TestRecoveryDoesNotSwampABusyPool(t *testing.T) {
	for _, seed := range []uint64{401160, 402285, 403100, 408262, 500463, 501903, 502307, 602435, 605637, 605846, 609036, 609406, 609644, 708002} {
		if c := judge(t, newDraw(seed, true)); c.closeness > 1 {
			t.Error(c.text)
		}
	}
}

func TestSeedReplaysARunExactly(t *testing.T) {
	for seed := range *draws / 2 {
		d := newDraw(*firstSeed+seed, true)
		one, other := simulate(t, d, false, 0), simulate(t, d, false, 0)
		if !slices.EqualFunc(one.clients, other.clients, func(a, b client) bool {
			return a.took == b.took && a.served == b.served && a.deliveries == b.deliveries
		}) {
			t.Errorf("%v: two runs differ", d)
		}
	}
}
