//go:build !race

package simulator

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

var loadSeeds = flag.Uint64("loadseeds", 1, "how many seeds to run each overload and harmless load with")

func drawLoad(l mock.Load, seed uint64, patience time.Duration) *draw {
	d := &draw{seed: seed, upstreams: 1, workers: l.Workers, patience: patience, routes: []route{{}}, learnsLimit: true, quantum: l.Quantum, retries: l.Retries}
	for id, from := range l.Requests(seed) {
		r := request{id: id, at: from.At, method: "GET", work: from.Work, idle: from.Idle, patience: patience, from: fmt.Sprint(id % 1000)}
		r.path, _ = from.Path()
		if from.Floods {
			r.from = "flood"
		} else if from.Idle > 0 {
			r.patience = time.Minute
		}
		d.requests = append(d.requests, r)
	}
	return d
}

func score(l mock.Load, r *run) mock.Score {
	var replies []mock.Reply
	for i := range r.clients {
		c := &r.clients[i]
		request := mock.Request{At: c.at, Work: c.work, Idle: c.idle, Floods: c.from == "flood"}
		if c.work == 0 {
			request.File = c.path
		}
		replies = append(replies, mock.Reply{Request: request, Served: c.served, Took: c.took, Ended: c.endedAt})
	}
	return l.Score(replies)
}

// eachSeed logs the least, the median and the greatest of each of the figures that test returns.
func eachSeed(t *testing.T, loads []mock.Load, names []string, test func(t *testing.T, l mock.Load, seed uint64) []float64) {
	for _, l := range loads {
		t.Run(l.Name, func(t *testing.T) {
			t.Parallel()
			figures := make([][]float64, len(names))
			for seed := range *loadSeeds {
				for i, figure := range test(t, l, *firstSeed+seed) {
					figures[i] = append(figures[i], figure)
				}
			}
			text := l.Name
			for i, f := range figures {
				slices.Sort(f)
				text += fmt.Sprintf("; %s %.3f, %.3f, %.3f", names[i], f[0], f[len(f)/2], f[len(f)-1])
			}
			t.Log(text)
		})
	}
}

func TestOverloadIsSurvived(t *testing.T) {
	layouts := map[string]func(*draw){
		"Three proxies":   func(d *draw) { d.proxies = 3 },
		"Three upstreams": func(d *draw) { d.upstreams, d.workers = 3, 4 },
	}
	loads := append(slices.Clone(mock.Overloads),
		mock.Spike("Among long polls", 12, 0.05, func(l *mock.Load) { l.Polls = 200 }),
		mock.Spike("Among files that take no worker", 12, 0.05, func(l *mock.Load) { l.Files = 300 }),
		mock.Spike("Two workers at 5 ms", 2, 0.005, nil),
		mock.Spike("The same, among files", 2, 0.005, func(l *mock.Load) { l.Files = 300 }))
	for name := range layouts {
		loads = append(loads, mock.Spike(name, 12, 0.05, nil))
	}
	eachSeed(t, loads, []string{"served", "p90 over a told limit's", "failed afterwards"}, func(t *testing.T, l mock.Load, seed uint64) []float64 {
		d := drawLoad(l, seed, mock.Patience)
		if layout := layouts[l.Name]; layout != nil {
			layout(d)
		}
		s := score(l, simulate(t, d, false, 0))
		// A limit that is told the workers, with a first-in, first-out queue of 1 s, adds that second to every request.
		p90 := float64(s.SettledP90) / float64(time.Second+s.WorkP90)
		if s.Useful < 0.9 || p90 > 0.5 || s.FailedAfter+s.FilesFailed > 0 {
			t.Errorf("seed %d: served %.3f of capacity, with %.2f of a told limit's p90; %d failed afterwards, and %d files", seed, s.Useful, p90, s.FailedAfter, s.FilesFailed)
		}
		return []float64{s.Useful, p90, float64(s.FailedAfter)}
	})
}

func TestOneClientsFloodLeavesTheOthersServed(t *testing.T) {
	loads := []mock.Load{mock.Spike("12 workers", 12, 0.05, mock.AsFlood), mock.Spike("100 workers", 100, 0.2, mock.AsFlood)}
	eachSeed(t, loads, []string{"served"}, func(t *testing.T, l mock.Load, seed uint64) []float64 {
		served := score(l, simulate(t, drawLoad(l, seed, mock.Patience), false, 0)).OthersServed
		if served < 0.99 {
			t.Errorf("seed %d: %.3f of the others' requests were served", seed, served)
		}
		return []float64{served}
	})
}

func TestHarmlessLoadsLoseNothing(t *testing.T) {
	eachSeed(t, mock.HarmlessLoads, []string{"failed", "p99 over stock's"}, func(t *testing.T, l mock.Load, seed uint64) []float64 {
		d := drawLoad(l, seed, 2*time.Minute)
		stock, ours := score(l, simulate(t, d, true, 0)), score(l, simulate(t, d, false, 0))
		p99 := max(float64(ours.P99)/float64(max(stock.P99, 1)), float64(ours.PollP99)/float64(max(stock.PollP99, 1)))
		if ours.Failed > stock.Failed || p99 > 1.1 {
			t.Errorf("seed %d: %d failed, against stock's %d, with %.2f times its p99", seed, ours.Failed, stock.Failed, p99)
		}
		return []float64{float64(ours.Failed), p99}
	})
}

// A stall leaves a backlog in which every client gives up, so no answer shows it.
func TestBacklogTooLongToMeasureIsWorkedOff(t *testing.T) {
	l := mock.Spike("", 12, 0.05, func(l *mock.Load) { l.Calm, l.Rate = 0.9*240, 0 })
	d := drawLoad(l, *firstSeed, mock.Patience)
	d.fault = fault{effect: "freeze", upstreams: 1, route: -1, from: mock.CalmLength, to: mock.CalmLength + 4*time.Second}
	stock, ours := score(l, simulate(t, d, true, 0)), score(l, simulate(t, d, false, 0))
	if ours.Failed > stock.Failed/2 || ours.FailedAfter > 0 {
		t.Errorf("%d failed, %d of them afterwards, against stock's %d", ours.Failed, ours.FailedAfter, stock.Failed)
	}
}

func loadNamed(name string) mock.Load {
	all := slices.Concat(mock.Overloads, mock.HarmlessLoads)
	return all[slices.IndexFunc(all, func(l mock.Load) bool { return l.Name == name })]
}

func expectUseful(t *testing.T, l mock.Load, seeds ...uint64) {
	for _, seed := range seeds {
		if s := score(l, simulate(t, drawLoad(l, seed, mock.Patience), false, 0)); s.Useful < 0.9 {
			t.Errorf("seed %d: served %.3f of capacity", seed, s.Useful)
		}
	}
}

// Four slow workers give little evidence, and by the time that it is enough their backlog would be too long.
func TestSmallAppIsCappedOnSuspicion(t *testing.T) {
	for seed := range uint64(20) {
		expectUseful(t, loadNamed("Four workers at 300 ms"), seed)
	}
}

// Where requests take turns on the cores, their answers come in no order, and the shortest stay quick.
func TestQueueThatKeepsNoOrderIsFound(t *testing.T) {
	expectUseful(t, loadNamed("CPU-bound"), 1013, 1028, 1032, 1133, 1143)
}

// The first answers of a slower app are its shortest, so their times rise as a queue's would.
func TestSlowerAppIsNotTakenForAQueue(t *testing.T) {
	l := loadNamed("No worker limit, 20 times slower")
	for _, seed := range []uint64{141, 188, 190, 246, 288} {
		d := drawLoad(l, seed, time.Minute)
		if stock, ours := score(l, simulate(t, d, true, 0)), score(l, simulate(t, d, false, 0)); ours.Failed > 0 || ours.P99 > stock.P99*11/10 {
			t.Errorf("seed %d: %d failed, and the p99 is %v, against stock's %v", seed, ours.Failed, ours.P99, stock.P99)
		}
	}
}

// An app that slows in two stages does get a cut. Its latency may then fall by chance, but its rate falls further.
func TestCutThatOnlySlowsTheRateRefusesNothing(t *testing.T) {
	l := loadNamed("No worker limit, 20 times slower")
	for seed := range uint64(20) {
		d := drawLoad(l, seed, time.Minute)
		for i, r := range d.requests {
			if since := r.at - mock.CalmLength; since > 0 && since < time.Second {
				d.requests[i].work = r.work/20 + time.Duration(float64(r.work)*since.Seconds())
			}
		}
		if s := score(l, simulate(t, d, false, 0)); s.Failed > 0 {
			t.Errorf("seed %d: %d failed", seed, s.Failed)
		}
	}
}

const longOverload = 4 * time.Minute

func lastMinute(r *run) (servedRate float64, median time.Duration) {
	waits := []time.Duration{mock.Patience}
	for i := range r.clients {
		if c := &r.clients[i]; c.served && c.endedAt > longOverload-time.Minute && c.endedAt < longOverload {
			waits = append(waits, c.took)
		}
	}
	slices.Sort(waits)
	return float64(len(waits)-1) / 60, waits[len(waits)/2]
}

// Each probe starts from what the last one found, so their errors could add up. Each of these apps can serve 60 requests a second.
func TestLimitFollowsTheAppThroughALongOverload(t *testing.T) {
	// slower makes the work 4 times as long from the first minute on, or until then.
	slower := func(d *draw, later bool) {
		for i, r := range d.requests {
			if r.at > time.Minute == later {
				d.requests[i].work *= 4
			}
		}
	}
	cases := map[string]func(*draw){
		"One proxy":                              func(*draw) {},
		"Three proxies":                          func(d *draw) { d.proxies = 3 },
		"Turns quicker":                          func(d *draw) { slower(d, false) },
		"Turns slower, with 4 times the workers": func(d *draw) { slower(d, true); d.moreWorkers, d.moreWorkersAt = 18, time.Minute },
		"Gains workers":                          func(d *draw) { d.workers, d.moreWorkers, d.moreWorkersAt = 2, 4, time.Minute },
		"Loses workers":                          func(d *draw) { d.workers, d.moreWorkers, d.moreWorkersAt = 8, -2, time.Minute },
	}
	var loads []mock.Load
	for name := range cases {
		loads = append(loads, mock.Spike(name, 6, 0.1, func(l *mock.Load) { l.Calm, l.Rate, l.Sudden, l.Length = 90, 10, true, longOverload }))
	}
	eachSeed(t, loads, []string{"served", "median in seconds"}, func(t *testing.T, l mock.Load, seed uint64) []float64 {
		d := drawLoad(l, seed, mock.Patience)
		cases[l.Name](d)
		rate, median := lastMinute(simulate(t, d, false, 0))
		if rate < 0.9*60 || median > mock.Patience/2 {
			t.Errorf("seed %d: in the last minute, served %.0f a second, with a median of %v", seed, rate, median)
		}
		return []float64{rate / 60, median.Seconds()}
	})
}

// In this one, a probe begins as a burst ends, and would take the next burst's first answers for its own success.
func TestProbeEndsWithItsBurst(t *testing.T) {
	l := loadNamed("Bursts of 80 on 12 workers")
	d := drawLoad(l, 31, time.Minute)
	if stock, ours := score(l, simulate(t, d, true, 0)), score(l, simulate(t, d, false, 0)); ours.P99 > stock.P99*11/10 {
		t.Errorf("the p99 is %v, against stock's %v", ours.P99, stock.P99)
	}
}
