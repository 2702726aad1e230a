package simulator

import (
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// draw is one site, its traffic and its fault. A seed fixes all of it.
type draw struct {
	seed      uint64
	upstreams int
	workers   int  // of each upstream; 0 for no limit
	notices   bool // a worker stops when its client leaves
	busy      float64
	rate      float64
	length    time.Duration
	routes    []route
	patience  time.Duration
	impatient float64 // the share of clients that wait only a moment
	checks    string  // options that both proxies have: "", "passive" or "active"
	abuse     string
	fault     fault
	requests  []request

	learnsLimit   bool
	proxies       int           // that share the upstreams, if more than one
	quantum       time.Duration // if not 0, the workers are cores, and requests take turns on them
	moreWorkers   int
	moreWorkersAt time.Duration
	retries       int // that a client makes when its request fails
}

type route struct {
	method, path string
	kind         string // "", "poll" or "stream"
	share        float64
	median       time.Duration
	spread       float64 // of the logarithm of its time
	stalls       float64 // the share of requests that take 30 times as long
}

// fault is an effect, from one time to another, on some upstreams' answers to some routes.
type fault struct {
	effect    string
	upstreams int // the first so many
	route     int // -1 for all
	chance    float64
	cheap     bool // an error takes no work
	from, to  time.Duration
}

type request struct {
	id           int
	at           time.Duration
	method, path string
	route        int // -1 for the abuser's
	effect       string
	work, idle   time.Duration // in a worker; then before the header of a poll, or after that of a stream
	patience     time.Duration
	from         string // its client's address
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func logUniform(random *rand.Rand, least, most float64) float64 {
	return least * math.Pow(most/least, random.Float64())
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

func newDraw(seed uint64, mayInterrupt bool) *draw {
	random := rand.New(rand.NewPCG(seed, 1))
	d := &draw{
		seed: seed, upstreams: oneOf(random, 1, 2, 2, 3, 4, int(logUniform(random, 2, 101)), int(logUniform(random, 2, 101))),
		notices: random.IntN(2) == 0, rate: logUniform(random, 1, 2000), patience: seconds(logUniform(random, 2, 30)),
		impatient: oneOf(random, 0, 0, 0.02, 0.2), checks: oneOf(random, "", "", "", "", "passive", "active"),
		abuse: oneOf(random, "", "", "", "", "500", "503", "404", "reset", "poll"),
	}
	d.length = seconds(min(max(3000/d.rate, 8), 120))
	d.drawRoutes(random)
	d.drawFault(random)
	if own := rand.New(rand.NewPCG(seed, 3)); mayInterrupt && own.IntN(3) == 0 {
		d.drawInterruption(own)
	}
	d.drawRequests(random)
	if random.IntN(4) > 0 {
		var work time.Duration
		for _, r := range d.requests {
			work += r.work
		}
		needed := float64(work) / float64(d.length) / float64(d.upstreams)
		d.workers = max(1, int(math.Ceil(needed/oneOf(random, 0.2, 0.5, 0.7, 0.85))))
		d.busy = needed / float64(d.workers)
	}
	return d
}

func (d *draw) drawRoutes(random *rand.Rand) {
	for n := range 1 + random.IntN(5) {
		d.routes = append(d.routes, route{
			method: oneOf(random, "GET", "GET", "GET", "POST"), path: fmt.Sprintf(oneOf(random, "/page%c", "/item%c/#"), 'a'+n), share: logUniform(random, 0.1, 1),
			median: seconds(logUniform(random, 0.002, 0.2)), spread: oneOf(random, 0.1, 0.4, 1), stalls: oneOf(random, 0, 0, 0, 0.03),
		})
	}
	for _, extra := range []route{
		{method: "GET", path: "/report", median: 1500 * time.Millisecond, spread: 0.3},
		{method: "GET", path: "/poll", kind: "poll", median: 2 * time.Millisecond},
		{method: "GET", path: "/events", kind: "stream", median: 2 * time.Millisecond},
	} {
		if extra.share = logUniform(random, 0.01, 0.2); random.IntN(4) == 0 {
			d.routes = append(d.routes, extra)
		}
	}
}

func (d *draw) drawFault(random *rand.Rand) {
	f := fault{route: -1, chance: 1, cheap: random.IntN(2) == 0, upstreams: oneOf(random, 1, 1, 1, 1+random.IntN(d.upstreams), d.upstreams)}
	f.from = time.Duration(oneOf(random, 0, 0.2, 0.4) * float64(d.length))
	f.to = f.from + time.Duration(oneOf(random, 0.1, 0.3, 1)*float64(d.length))
	switch oneOf(random, "upstream", "upstream", "upstream", "route", "request", "") {
	case "upstream":
		f.effect = oneOf(random, "down", "down", "drops SYNs", "bad certificate", "hang", "slow", "500", "503", "404", "429", "reset")
		f.chance = oneOf(random, 1, 1, 0.3)
	case "route":
		f.effect, f.route = oneOf(random, "hang", "slow", "500", "503", "404", "reset"), random.IntN(len(d.routes))
		f.upstreams, f.chance = oneOf(random, 1, d.upstreams, d.upstreams), oneOf(random, 1, 1, 0.3)
	case "request":
		f.effect = "crash"
	}
	d.fault = f
}

// drawInterruption replaces the fault with one that lasts for seconds, however long the run.
func (d *draw) drawInterruption(random *rand.Rand) {
	f := fault{
		effect: oneOf(random, "down", "down behind a forwarder", "freeze", "cut", "packets vanish", "idle timeout"),
		route:  -1, chance: oneOf(random, 1, 0.3), upstreams: oneOf(random, 1, 1, 1+random.IntN(d.upstreams), d.upstreams),
	}
	f.from = time.Duration(oneOf(random, 0.2, 0.4) * float64(d.length))
	f.to = f.from + seconds(logUniform(random, 0.2, 15))
	d.fault = f
}

func (d *draw) drawRequests(random *rand.Rand) {
	var shares float64
	for _, r := range d.routes {
		shares += r.share
	}
	add := func(r request) {
		r.id = len(d.requests)
		d.requests = append(d.requests, r)
	}
	mock.Arrivals(random, d.rate, 0, d.length, func(at time.Duration) {
		n := 0
		for left := random.Float64() * shares; left > d.routes[n].share && n < len(d.routes)-1; n++ {
			left -= d.routes[n].share
		}
		add(d.newRequest(random, n, at))
	})
	if d.abuse != "" {
		// It uses a route of its own, or one bad id of a route that others use.
		path, method := oneOf(random, "/broken", "/itema/666"), oneOf(random, "GET", "GET", "POST")
		mock.Arrivals(random, d.rate*oneOf(random, 0.1, 0.5), d.length/4, d.length, func(at time.Duration) {
			r := request{at: at, method: method, path: path, route: -1, effect: d.abuse, work: time.Millisecond, patience: time.Minute}
			switch d.abuse {
			case "404":
				r.path = fmt.Sprintf("/%c%c%c", 'a'+random.IntN(26), 'a'+random.IntN(26), 'a'+random.IntN(26))
			case "poll":
				r.effect, r.idle, r.patience = "", time.Minute, seconds(logUniform(random, 0.5, 3))
			}
			add(r)
		})
	}
	for n := range oneOf(random, 1, 3) {
		if d.fault.effect == "crash" {
			at := d.fault.from + time.Duration(n)*d.length/5 + time.Duration(random.IntN(1e6))
			add(request{at: at, method: "GET", path: "/itema/13", route: -1, effect: "crash", work: time.Millisecond, patience: time.Minute})
		}
	}
}

func (d *draw) newRequest(random *rand.Rand, n int, at time.Duration) request {
	route := d.routes[n]
	r := request{at: at, method: route.method, path: route.path, route: n, patience: d.patience}
	if r.path[len(r.path)-1] == '#' {
		r.path = fmt.Sprint(r.path[:len(r.path)-1], 1000+random.IntN(1e6))
	}
	r.work = time.Duration(float64(route.median) * math.Exp(route.spread*random.NormFloat64()))
	if random.Float64() < route.stalls {
		r.work *= 30
	}
	switch route.kind {
	case "poll": // it is answered at once if there is news
		r.idle, r.patience = oneOf(random, 0, seconds(logUniform(random, 1, 30))), time.Minute
	case "stream":
		r.idle = seconds(logUniform(random, 5, 60))
	}
	if random.Float64() < d.impatient {
		r.patience = seconds(logUniform(random, 0.2, 1))
	}
	return r
}

func (d *draw) String() string {
	text := fmt.Sprintf("seed %d: %d upstreams of %d workers (%.0f%% busy, notices %v), %.0f/s for %v, patience %v (%.0f%% less), %d routes",
		d.seed, d.upstreams, d.workers, 100*d.busy, d.notices, d.rate, d.length.Round(time.Second), d.patience.Round(time.Second), 100*d.impatient, len(d.routes))
	if d.checks != "" {
		text += ", " + d.checks + " checks"
	}
	if d.abuse != "" {
		text += ", abuse " + d.abuse
	}
	if f := d.fault; f.effect != "" {
		text += fmt.Sprintf(", %q on %d (route %d, chance %v, cheap %v) from %v to %v", f.effect, f.upstreams, f.route, f.chance, f.cheap, f.from.Round(time.Second), f.to.Round(time.Second))
	}
	return text
}
