package mock

import (
	"slices"
	"time"
)

// Score is how a Load went.
type Score struct {
	// These describe the time that it is changed. Useful is the share of the workers' time that went on requests that were served.
	Useful       float64
	OthersServed float64       // the share of the requests that are not a flood's
	SettledP90   time.Duration // of the served requests, from a third of the way in
	WorkP90      time.Duration

	Failed, FailedAfter int // the second, of those sent from 1 s after the change ended
	FilesFailed         int
	P99, PollP99        time.Duration
}

// Score adds up the replies.
func (l Load) Score(replies []Reply) (s Score) {
	from, to := l.Changed()
	var useful time.Duration
	var others, othersServed float64
	var works, settled, waits, pollWaits []time.Duration
	for _, r := range replies {
		switch {
		case r.File != "":
			if !r.Served {
				s.FilesFailed++
			}
			continue
		case !r.Served && r.At > to+time.Second:
			s.Failed, s.FailedAfter = s.Failed+1, s.FailedAfter+1
		case !r.Served:
			s.Failed++
		case r.Idle > 0:
			pollWaits = append(pollWaits, r.Took)
		default:
			waits = append(waits, r.Took)
			useful += max(min(r.Ended, to)-max(r.Ended-r.Work, from), 0)
		}
		if r.Idle > 0 || r.Floods || r.At < from || r.At >= to {
			continue
		}
		others, works = others+1, append(works, r.Work)
		if r.Served {
			othersServed++
		}
		if r.Served && r.At > from+ChangeLength/3 && r.Ended < to {
			settled = append(settled, r.Took)
		}
	}
	s.Useful, s.OthersServed = float64(useful)/float64(ChangeLength)/float64(max(l.Workers, 1)), othersServed/max(others, 1)
	s.SettledP90, s.WorkP90, s.P99, s.PollP99 = percentile(settled, 90), percentile(works, 90), percentile(waits, 99), percentile(pollWaits, 99)
	return s
}

func percentile(times []time.Duration, p int) time.Duration {
	if len(times) == 0 {
		return 0
	}
	slices.Sort(times)
	return times[len(times)*p/100]
}
