package rollout

import "math"

// odds are how many times likelier a bad result might be on the new backend. One finds a small difference, and one a large one soon.
var odds = [...]float64{3, 100}

const (
	// Chance gives about one false alarm in this many switches, or fewer.
	falseAlarmOdds = 500
	suspicion      = 2
)

// evidence is a CUSUM test of whether bad results fall on the new backend more often than its share of the requests.
// It looks only at where each one fell, so a fault that both backends have adds nothing, whenever it comes.
type evidence struct {
	count  int
	scores [len(odds)]float64 // logarithms of likelihood ratios
}

func (e *evidence) add(onNew bool, share float64) {
	e.count++
	for i, k := range odds {
		ratio := 1 / (1 + (k-1)*share)
		if onNew {
			ratio *= k
		}
		e.scores[i] = max(e.scores[i]+math.Log(ratio), 0)
	}
}

// verdict asks for more as bad results add up, since each is another chance of a false alarm.
func (e *evidence) verdict() Verdict {
	switch score := max(e.scores[0], e.scores[1]); {
	case score > math.Log(falseAlarmOdds*float64(e.count+1)):
		return Worse
	case score > suspicion:
		return Suspect
	}
	return Sound
}
