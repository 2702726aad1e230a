package mock

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// A Load is calm, then changed for a while, then calm again.
const (
	CalmLength   = 5 * time.Second
	ChangeLength = 15 * time.Second
	// Patience is how long clients wait in an overload. Under a harmless load they wait for every reply.
	Patience = 2 * time.Second
)

// Load is an app and its traffic, for the simulator and the benchmark alike.
type Load struct {
	Name    string
	Workers int           // 0 for no limit
	Quantum time.Duration // if not 0, the workers are cores, and requests take turns on them
	Retries int           // that a client makes when its request fails

	Calm, Rate float64 // requests a second, and while it is changed, if that differs
	Work       func(*rand.Rand) time.Duration
	Slowdown   float64 // while it is changed
	Sudden     bool    // there is no calm before
	Flood      float64 // one client's requests a second, while it is changed
	Polls      int     // clients that make one long poll after another
	Files      float64 // requests a second that take no worker
	Bursts     bool    // of 80, every 3 s
	Length     time.Duration
}

// Request is one of a Load's.
type Request struct {
	At, Work time.Duration
	Idle     time.Duration // a long poll's wait, which takes no worker
	Floods   bool
	File     string // if it takes no worker
}

// Reply is how a Request went.
type Reply struct {
	Request
	Served      bool
	Took, Ended time.Duration
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

// logNormal has the given mean in seconds, and spread of its logarithm.
func logNormal(mean, spread float64) func(*rand.Rand) time.Duration {
	return func(random *rand.Rand) time.Duration {
		return seconds(mean * math.Exp(spread*random.NormFloat64()-spread*spread/2))
	}
}

// Spike is an app at half its capacity, and then at three times.
func Spike(name string, workers int, mean float64, change func(*Load)) Load {
	capacity := float64(workers) / mean
	l := Load{Name: name, Workers: workers, Work: logNormal(mean, 0.4), Calm: capacity / 2, Rate: 3 * capacity}
	if change != nil {
		change(&l)
	}
	return l
}

// AsFlood makes a Spike one client's.
func AsFlood(l *Load) { l.Flood, l.Rate = l.Rate, 0 }

// Overloads are more than the app can serve.
var Overloads = []Load{
	Spike("A 3x spike", 12, 0.05, nil),
	Spike("A start straight into one", 12, 0.05, func(l *Load) { l.Sudden = true }),
	Spike("Four times slower", 12, 0.05, func(l *Load) { l.Rate, l.Slowdown = 0.7*240, 4 }),
	Spike("Four workers at 300 ms", 4, 0.3, func(l *Load) { l.Work = logNormal(0.3, 0.1) }),
	Spike("400 workers", 400, 0.3, nil),
	Spike("CPU-bound", 4, 0.02, func(l *Load) { l.Quantum = 5 * time.Millisecond }),
	Spike("10 ms and 360 ms", 12, 0.0975, func(l *Load) {
		l.Work = func(random *rand.Rand) time.Duration {
			return seconds([]float64{0.01, 0.01, 0.01, 0.36}[random.IntN(4)])
		}
	}),
	Spike("Clients that retry", 12, 0.05, func(l *Load) { l.Retries = 2 }),
}

// HarmlessLoads only look like overloads.
var HarmlessLoads = []Load{
	{Name: "No worker limit, 20 times slower", Work: logNormal(0.05, 0.4), Calm: 200, Slowdown: 20},
	{Name: "The same, widely spread", Work: logNormal(0.05, 1), Calm: 200, Slowdown: 20},
	{Name: "The same, with little traffic", Work: logNormal(0.1, 0.4), Calm: 20, Slowdown: 20},
	{Name: "Ten times the traffic", Work: logNormal(0.05, 0.4), Calm: 50, Rate: 500},
	{Name: "1,000 long polls", Polls: 1000},
	{Name: "The same, among quick requests", Workers: 12, Work: logNormal(0.02, 0.4), Calm: 100, Polls: 1000},
	{Name: "Replies of 1 to 60 s", Calm: 50, Length: 70 * time.Second, Work: func(random *rand.Rand) time.Duration { return seconds(1 + 59*random.Float64()) }},
	{Name: "Bursts of 80 on 12 workers", Workers: 12, Work: logNormal(0.2, 0.4), Calm: 5, Bursts: true},
}

// Changed is when the load is.
func (l Load) Changed() (from, to time.Duration) {
	if l.Sudden {
		return 0, ChangeLength
	}
	return CalmLength, CalmLength + ChangeLength
}

// Arrivals calls add at random times, so many a second on average.
func Arrivals(random *rand.Rand, rate float64, from, to time.Duration, add func(at time.Duration)) {
	if rate == 0 {
		return
	}
	for at := from + seconds(random.ExpFloat64()/rate); at < to; at += 1 + seconds(random.ExpFloat64()/rate) {
		add(at)
	}
}

// Requests draws them, in order.
func (l Load) Requests(seed uint64) (requests []Request) {
	random := rand.New(rand.NewPCG(seed, 2))
	add := func(rate float64, from, to time.Duration, slowdown float64, floods bool) {
		Arrivals(random, rate, from, to, func(at time.Duration) {
			requests = append(requests, Request{At: at, Work: time.Duration(float64(l.Work(random)) * slowdown), Floods: floods})
		})
	}
	from, to := l.Changed()
	end := cmp.Or(l.Length, to+CalmLength)
	add(l.Calm, 0, from, 1, false)
	add(cmp.Or(l.Rate, l.Calm), from, to, cmp.Or(l.Slowdown, 1), false)
	add(l.Calm, to, end, 1, false)
	add(l.Flood, from, to, 1, true)
	for at := time.Second; l.Bursts && at < end; at += 3 * time.Second {
		add(800, at, at+100*time.Millisecond, 1, false)
	}
	Arrivals(random, l.Files, 0, end, func(at time.Duration) {
		requests = append(requests, Request{At: at, File: fmt.Sprint("file", random.IntN(40))})
	})
	for range l.Polls {
		for at := from + seconds(random.Float64()); at < end; {
			idle := seconds(math.Pow(30, random.Float64()))
			requests = append(requests, Request{At: at, Work: 100 * time.Microsecond, Idle: idle})
			at += idle + 10*time.Millisecond
		}
	}
	slices.SortFunc(requests, func(a, b Request) int { return cmp.Compare(a.At, b.At) })
	return requests
}

// Path is the request's, with its times for an app to read.
func (r Request) Path() (path, query string) {
	if path = r.File; r.Idle > 0 {
		path = "poll"
	}
	return "/" + path, fmt.Sprintf("work=%d&idle=%d", r.Work.Microseconds(), r.Idle.Microseconds())
}
