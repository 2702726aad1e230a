package simulator

import (
	"flag"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/rollout"
)

var switches = flag.Int("switches", 40, "how many gradual switches to run for each case")

// build says how a request goes, at a time from 0 to 1 through the switch.
type build func(random *rand.Rand, at float64) (failed bool, slowdown float64)

func failing(share float64) build {
	return func(random *rand.Rand, _ float64) (bool, float64) { return random.Float64() < share, 1 }
}

func slower(factor float64) build {
	return func(*rand.Rand, float64) (bool, float64) { return false, factor }
}

func between(from, to float64, b build) build {
	return func(random *rand.Rand, at float64) (bool, float64) {
		if at < from || at > to {
			return false, 1
		}
		return b(random, at)
	}
}

type rolloutCase struct {
	name     string
	old, new build
	rate     float64
	over     time.Duration
	weight   float64 // the new backend's share before the switch
}

// run returns when the switch was rolled back, or 0, and how many requests had failed on the new backend. It has three routes, of widely spread times.
func (c rolloutCase) run(seed uint64) (after time.Duration, failed int) {
	random, start := rand.New(rand.NewPCG(seed, 3)), time.Now()
	trial, judgedAt := &rollout.Trial{Start: start, Over: c.over}, time.Duration(0)
	mock.Arrivals(random, c.rate, 0, c.over, func(at time.Duration) {
		if after == 0 && at-judgedAt > 100*time.Millisecond {
			if verdict, _ := trial.Judge(); verdict == rollout.Worse {
				after = at
			}
			judgedAt = at
		}
		if after > 0 {
			return
		}
		r, b := rollout.Result{New: random.Float64() < trial.Share(start.Add(at)) || random.Float64() < c.weight, Route: random.Uint64N(3)}, c.old
		if r.New {
			b = c.new
		}
		var slowdown float64
		r.Failed, slowdown = b(random, float64(at)/float64(c.over))
		r.Took = seconds(0.02 * math.Pow(4, float64(r.Route)) * slowdown * math.Exp(0.8*random.NormFloat64()))
		if r.New && r.Failed {
			failed++
		}
		trial.Note(r, start.Add(at))
	})
	return after, failed
}

func TestNoiseAndSharedFaultsAreNotRolledBack(t *testing.T) {
	t.Parallel()
	outage, slowSpell, short := between(0.8, 0.9, failing(1)), between(0.5, 1, slower(20)), 30*time.Second
	for _, c := range []rolloutCase{
		{"Both sound", failing(0), failing(0), 50, 5 * time.Minute, 0},
		{"Both fail 1%", failing(0.01), failing(0.01), 50, 5 * time.Minute, 0},
		{"Both fail 10%", failing(0.1), failing(0.1), 50, 5 * time.Minute, 0},
		{"Both fail 50%, with little traffic", failing(0.5), failing(0.5), 1, 5 * time.Minute, 0},
		{"Both fail 5%, with much traffic", failing(0.05), failing(0.05), 1000, short, 0},
		{"Both fail 10%, and the new one had a third", failing(0.1), failing(0.1), 50, short, 0.33},
		{"Both have an outage late on", outage, outage, 50, short, 0},
		{"Both turn 20 times slower", slowSpell, slowSpell, 50, short, 0},
		{"The new one is slow for its first 3 s", slower(1), between(0, 0.01, slower(20)), 50, 5 * time.Minute, 0},
		{"The new one is 50% slower", slower(1), slower(1.5), 50, 5 * time.Minute, 0},
	} {
		alarms := 0
		for seed := range uint64(*switches) {
			if after, _ := c.run(*firstSeed + seed); after > 0 {
				alarms++
			}
		}
		t.Logf("%s: %d of %d", c.name, alarms, *switches)
		if alarms > max(*switches/100, 1) { // one alone does not show a rate
			t.Errorf("%s: over 1%% were rolled back", c.name)
		}
	}
}

func TestWorseBuildIsRolledBack(t *testing.T) {
	t.Parallel()
	for _, c := range []rolloutCase{
		{"Fails all", failing(0), failing(1), 50, 5 * time.Minute, 0},
		{"Fails all, at 1 request a second", failing(0), failing(1), 1, 5 * time.Minute, 0},
		{"Fails 10%", failing(0), failing(0.1), 50, 5 * time.Minute, 0},
		{"Fails 2%, against 0.1%", failing(0.001), failing(0.02), 50, 5 * time.Minute, 0},
		{"Fails 20%, against 5%", failing(0.05), failing(0.2), 50, 5 * time.Minute, 0},
		{"Fails all in the last step", failing(0), between(0.8, 1, failing(1)), 50, 5 * time.Minute, 0},
		{"Ten times slower", slower(1), slower(10), 50, 5 * time.Minute, 0},
	} {
		var times []time.Duration
		var failures []int
		for seed := range uint64(*switches) {
			if after, failed := c.run(*firstSeed + seed); after > 0 {
				times, failures = append(times, after), append(failures, failed)
			}
		}
		if len(times)*100 < 99**switches {
			t.Errorf("%s: %d of %d were rolled back", c.name, len(times), *switches)
			continue
		}
		slices.Sort(times)
		slices.Sort(failures)
		t.Logf("%s: %d of %d, after %.1f s (p99 %.1f) and %d failures (p99 %d)", c.name, len(times), *switches,
			times[len(times)/2].Seconds(), times[len(times)*99/100].Seconds(), failures[len(times)/2], failures[len(times)*99/100])
	}
}
