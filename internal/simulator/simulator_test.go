// Package simulator runs the real retry, selection and health code on virtual time, with
// fake round trips, and checks that our defaults never do worse than stock would.
// The race detector makes it about eight times slower, so the longer tests are built only without that.
package simulator

import (
	"cmp"
	"flag"
	"fmt"
	"math"
	"net/http"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outage"
)

var (
	firstSeed = flag.Uint64("seed", 0, "the first draw's seed")
	limited   = flag.Bool("limit", false, "turn adaptive_limit on")
	draws     = flag.Uint64("draws", 40, "how many draws to run")
)

// A draw that looks worse than stock is run this many times on each side, to tell that from noise.
const replicas = 8

// measure is a count that should be no higher for us than for stock.
type measure struct {
	name  string
	count func(*run) int
	// slack is how much higher it may be, as a share of stock's count and outright, beyond the noise between replicas.
	share, slack float64
	// credit is how much higher it may be for each request that stock fails and we serve, since serving it takes a worker.
	credit float64
}

// One failure is taken to be as bad as this many late responses.
const lateResponsesPerFailure = 10

func failures(r *run) int { return r.countClients(func(c *client) bool { return !c.served }) }

func (r *run) countClients(counts func(*client) bool) (n int) {
	for i := range r.clients {
		if c := &r.clients[i]; c.route >= 0 && counts(c) {
			n++
		}
	}
	return n
}

// measuresFor takes its thresholds from a run of stock.
func measuresFor(stock *run) []measure {
	var waits []time.Duration // a failure is the longest wait of all
	var longest time.Duration
	timed := func(c *client) bool {
		return c.route >= 0 && stock.routes[c.route].kind != "poll" && c.patience == stock.patience
	}
	for i := range stock.clients {
		if c := &stock.clients[i]; timed(c) {
			waits, longest = append(waits, c.took), max(longest, c.took)
			if !c.served {
				waits[len(waits)-1] = math.MaxInt64
			}
		}
	}
	slices.Sort(waits)
	slack := 3 + float64(len(stock.clients))/1000
	measures := []measure{
		{"failed requests", failures, 0.02, slack, 0},
		// A request may take two turns to fail, since it may be repeated once, and may wait for a restart too.
		{"slow failures", func(r *run) int {
			return r.countClients(func(c *client) bool { return timed(c) && !c.served && c.took-c.held > 2*longest+time.Second })
		}, 0, slack, 1},
	}
	for _, percentile := range []int{50, 90, 99} {
		if len(waits) == 0 || waits[len(waits)*percentile/100] == math.MaxInt64 {
			break // from here on, stock's tail is its failures
		}
		if percentile == 50 && (stock.fault.effect == "slow" || stock.fault.effect == "freeze") {
			continue // sharing a slow upstream's queue shortens the tail at the median's cost
		}
		// Stock is held to its own percentile, and we to a little more.
		limit := waits[len(waits)*percentile/100]
		measures = append(measures, measure{fmt.Sprintf("requests past stock's p%d of %v", percentile, limit.Round(time.Millisecond)), func(r *run) int {
			return r.countClients(func(c *client) bool {
				return timed(c) && (!c.served || r.asStock && c.took > limit || c.took > limit+limit/10+5*time.Millisecond)
			})
		}, 0.02, slack, lateResponsesPerFailure})
	}
	return measures
}

// checkLoad reports what one of our runs did to the upstreams beyond what we allow ourselves: one repeat of a safe request, and a bounded wait.
func checkLoad(r *run) error {
	futile := 0
	for i := range r.clients {
		switch c := &r.clients[i]; {
		case c.deliveries > 1 && c.method != http.MethodGet:
			return fmt.Errorf("a %s ran %d times", c.method, c.deliveries)
		case c.held > 2*outage.DefaultHold+time.Second:
			return fmt.Errorf("a request was held for %v", c.held)
		case c.deliveries > 2:
			return fmt.Errorf("a request was delivered %d times", c.deliveries)
		case c.deliveries == 2 && !c.served && c.took < c.patience && c.effect != "reset" && r.fault.effect != "reset": // stock resends those
			futile++
		}
	}
	seconds := int(r.length.Seconds())
	if limit := len(r.clients)/4 + 10*(seconds+10); futile > limit {
		return fmt.Errorf("%d repeats did not help, past the budget of %d", futile, limit)
	}
	// Each upstream is found to be down, and then pinged, more often while it is wanted. Requests that are already connecting cannot know yet.
	hurried := (1 + r.crashes) * min(r.upstreams, 4) * int(outage.DefaultHold/outage.Step+10*r.length/time.Second)
	if limit := 2*len(r.clients) + r.upstreams*(10+seconds+60) + hurried + int(4*r.rate)*min(r.upstreams, 12); r.failedConnects > limit {
		return fmt.Errorf("%d connects failed, for %d requests", r.failedConnects, len(r.clients))
	}
	return nil
}

// call is how close a draw came to failing, which it does past 1.
type call struct {
	closeness float64
	text      string
}

func meanAndVariance(runs []*run, count func(*run) int) (mean, variance float64) {
	var squares float64
	for _, r := range runs {
		n := float64(count(r))
		mean, squares = mean+n/float64(len(runs)), squares+n*n/float64(len(runs))
	}
	return mean, max(squares-mean*mean, 0) / float64(max(len(runs)-1, 1))
}

// judge runs a draw on both sides, and again while we look worse.
func judge(t *testing.T, d *draw) (closest call) {
	var stock, ours []*run
	for _, n := range []int{1, replicas, 4 * replicas} {
		for replica := uint64(len(ours)); len(ours) < n; replica++ {
			stock, ours = append(stock, simulate(t, d, true, replica)), append(ours, simulate(t, d, false, replica))
			if err := checkLoad(ours[replica]); err != nil {
				return call{math.Inf(1), fmt.Sprintf("%v: %v", d, err)}
			}
		}
		closest = call{closeness: math.Inf(-1)}
		theirFailures, _ := meanAndVariance(stock, failures)
		myFailures, _ := meanAndVariance(ours, failures)
		for _, m := range append(measuresFor(stock[0]), measure{"crashes", func(r *run) int { return r.crashes }, 0, 1, 0}) {
			theirs, theirVariance := meanAndVariance(stock, m.count)
			mine, myVariance := meanAndVariance(ours, m.count)
			allowed := m.slack + m.share*theirs + m.credit*max(theirFailures-myFailures, 0) + 3*math.Sqrt(theirVariance+myVariance)
			if closeness := (mine - theirs) / allowed; closeness > closest.closeness {
				closest = call{closeness, fmt.Sprintf("%v: %.1f %s, against stock's %.1f", d, mine, m.name, theirs)}
			}
		}
		if closest.closeness <= 1 {
			break
		}
	}
	return closest
}

func TestNeverWorseThanStock(t *testing.T) {
	var mu sync.Mutex
	var calls []call
	var next atomic.Uint64
	t.Run("draws", func(t *testing.T) {
		for range runtime.GOMAXPROCS(0) {
			t.Run("", func(t *testing.T) {
				t.Parallel()
				for n := next.Add(1); n <= *draws; n = next.Add(1) {
					d := newDraw(*firstSeed+n-1, true)
					d.learnsLimit = *limited
					c := judge(t, d)
					mu.Lock()
					calls = append(calls, c)
					mu.Unlock()
				}
			})
		}
	})
	slices.SortFunc(calls, func(a, b call) int { return cmp.Compare(b.closeness, a.closeness) })
	for i, c := range calls {
		if c.closeness > 1 {
			t.Errorf("%.2f %s", c.closeness, c.text)
		} else if i < 10 {
			t.Logf("%.2f %s", c.closeness, c.text)
		}
	}
}
