package failopen

import "testing"

func TestSpreadsBelowTheThresholdButNotAtZero(t *testing.T) {
	for _, test := range []struct {
		policy          *Policy
		healthy, failed int
		want            bool
	}{
		{nil, 1, 9, false},
		{&Policy{}, 1, 9, false},
		{&Policy{50}, 1, 2, true},
		{&Policy{50}, 2, 2, false},
		{&Policy{50}, 0, 4, false},
		{&Policy{100}, 99, 1, true},
		{&Policy{100}, 3, 0, false},
	} {
		if got := test.policy.Spreads(test.healthy, test.failed); got != test.want {
			t.Errorf("%v with %d healthy and %d failed: got %v", test.policy, test.healthy, test.failed, got)
		}
	}
}
