package outlier

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

const ms = time.Millisecond

// pool sends one request at a time, on a clock of its own.
type pool struct {
	Routes
	now   time.Time
	picks uint64
}

func (p *pool) begin(r *Record, path string) Attempt {
	p.picks++
	return r.Begin(p.Get(RouteKey("GET", path)), p.picks, p.now)
}

func (p *pool) send(r *Record, path string, result Result, took time.Duration) {
	a := p.begin(r, path)
	p.now = p.now.Add(took)
	r.End(a, result, took, p.now)
}

// newPool has two upstreams that have each served / in 10 ms for a while.
func newPool() (p *pool, a, b *Record) {
	p, a, b = &pool{now: time.Unix(1e9, 0)}, new(Record), new(Record)
	for range 20 {
		p.send(a, "/", Success, 10*ms)
		p.send(b, "/", Success, 10*ms)
	}
	return p, a, b
}

func TestRouteKeyLeavesOutIDs(t *testing.T) {
	for pair, same := range map[[2]string]bool{
		{"/users/1/orders", "/users/98765/orders"}:                 true,
		{"/f/7c9e6679-7425-40de-944b-e07fc1f90ae7", "/f/a1b2c3d4"}: true,
		{"/v1/users", "/v2/users"}:                                 false,
		{"/users/1", "/users/"}:                                    false,
		{"/ab/c", "/a/bc"}:                                         false,
	} {
		if (RouteKey("GET", pair[0]) == RouteKey("GET", pair[1])) != same {
			t.Errorf("%q: want the same key: %v", pair, same)
		}
	}
	if RouteKey("GET", "/") == RouteKey("POST", "/") {
		t.Error("methods share a key")
	}
}

func TestScanKeepsTheTableBoundedAndItsBusyRoutes(t *testing.T) {
	p, a, _ := newPool()
	home := p.Peek(RouteKey("GET", "/"))
	for n := range 10 * maxRoutes {
		path := fmt.Sprintf("/%c%c%c", 'a'+n%26, 'a'+n/26%26, 'a'+n/676)
		p.send(a, path, ClientError, ms)
		p.send(a, path, ClientError, ms)
		p.send(a, "/", Success, 10*ms)
	}
	if len(p.byKey) != maxRoutes || p.Peek(RouteKey("GET", "/")) != home {
		t.Errorf("%d routes are kept, and the busy one: %v", len(p.byKey), p.Peek(RouteKey("GET", "/")) == home)
	}
}

func TestFailuresCountAsFarAsPeersDoNotShareThem(t *testing.T) {
	p, a, _ := newPool()
	for n := range 3 {
		if a.Failing() {
			t.Fatalf("failing after %d failures", n)
		}
		p.send(a, "/", Failure, ms)
	}
	if !a.Failing() {
		t.Error("three failures of its own are not enough")
	}
	random := rand.New(rand.NewPCG(1, 1))
	for _, share := range []float64{0.3, 0.5, 1} {
		p, a, b := newPool()
		for n := range 50_000 {
			r, result := []*Record{a, b}[random.IntN(2)], Success
			if random.Float64() < share {
				result = Failure
			}
			if p.send(r, "/", result, ms); n > 100 && r.Failing() {
				t.Fatalf("with %v failing everywhere, one is singled out at request %d", share, n)
			}
		}
	}
}

func TestSlownessIsJudgedAgainstTheRoute(t *testing.T) {
	p, a, b := newPool()
	for range 3 {
		p.send(a, "/report", Success, 2*time.Second)
		p.send(b, "/report", Success, 2*time.Second)
	}
	p.begin(a, "/report")
	p.begin(a, "/never-answered")
	p.now = p.now.Add(1900 * ms)
	if cost := a.Cost(new(Record), true, p.now); cost != 1 {
		t.Errorf("a report and a long poll cost %v", cost)
	}
	p.begin(a, "/")
	if cost := a.Cost(new(Record), true, p.now.Add(time.Second)); cost < 50 {
		t.Errorf("a second's silence on a quick route costs %v", cost)
	}
	for range 3 {
		p.send(b, "/", Success, 300*ms)
	}
	if cost := b.Cost(new(Record), true, p.now); cost < 10 {
		t.Errorf("three slow answers cost %v", cost)
	}
	if p.send(b, "/", Success, 10*ms); b.Cost(new(Record), true, p.now) != 1 {
		t.Error("a normal answer does not clear it")
	}
}

func TestSpreadAndStallsAreNotSlowness(t *testing.T) {
	p, a, b := newPool()
	random, slow := rand.New(rand.NewPCG(1, 1)), 0
	for n := range 20_000 {
		r, took := []*Record{a, b}[n%2], float64(10*ms)*math.Exp(random.NormFloat64())
		if random.IntN(30) == 0 {
			took += float64(time.Second)
		}
		if p.send(r, "/", Success, time.Duration(took)); r.Cost(new(Record), true, p.now) > 1 || r.Overloaded(p.now) {
			slow++
		}
	}
	if slow > 10 {
		t.Errorf("it looked slow after %d requests", slow)
	}
}

func TestOverloadIsAStandingQueueAndEndsIfItIsNot(t *testing.T) {
	p, a, _ := newPool()
	for range lateAnswers {
		p.send(a, "/", Success, 500*ms)
	}
	if !a.Overloaded(p.now) || a.Overloaded(p.now.Add(time.Minute)) {
		t.Error("late answers are not an overload, or it never ends")
	}
	if p.send(a, "/", Success, 20*ms); a.Overloaded(p.now) {
		t.Error("a prompt answer does not end it")
	}
	for range 60 {
		p.send(a, "/", Success, 500*ms)
	}
	if a.Overloaded(p.now) {
		t.Error("a route that has become slower is an overload for ever")
	}
}

func TestLongWaitsAreNotLoad(t *testing.T) {
	p, a, _ := newPool()
	poll := p.begin(a, "/poll")
	if a.Load(p.now) != 1 || a.Load(p.now.Add(2*time.Second)) != 0 {
		t.Error("a request is not load at first, or still is after 2s")
	}
	p.now = p.now.Add(2 * time.Second)
	p.begin(a, "/")
	if a.End(poll, Success, 2*time.Second, p.now); a.Load(p.now) != 1 {
		t.Errorf("the end of an old request left a load of %d", a.Load(p.now))
	}
}

func TestHedgeDelayIgnoresStalls(t *testing.T) {
	p, a, _ := newPool()
	p.send(a, "/", Success, time.Second)
	if got := p.Peek(RouteKey("GET", "/")).HedgeDelay(p.now); got != 20*ms {
		t.Errorf("got %v, want 20ms", got)
	}
}

func TestSilenceThatAPeerSharesDoesNotCount(t *testing.T) {
	for _, test := range []struct {
		peerLater   time.Duration
		least, most float64
	}{{0, 1, 1.1}, {2800 * ms, 20, 1000}} {
		p, a, b := newPool()
		for range 20 {
			p.send(a, "/report", Success, 100*ms)
			p.send(b, "/report", Success, 100*ms)
		}
		end := p.now.Add(3 * time.Second)
		p.begin(a, "/")
		p.now = p.now.Add(test.peerLater)
		p.begin(b, "/report")
		if ratio := a.Cost(b, true, end) / b.Cost(a, true, end); ratio < test.least || ratio > test.most {
			t.Errorf("with a peer that fell silent %v later, it costs %.2f times as much", test.peerLater, ratio)
		}
	}
}

func TestRescuesWaitForAPromptAnswer(t *testing.T) {
	p, a, _ := newPool()
	p.send(a, "/other", Success, 10*ms)
	route, other, begun := p.Get(RouteKey("GET", "/")), p.Get(RouteKey("GET", "/other")), p.now
	expect := func(when string, want ...int) {
		t.Helper()
		got := make([]int, 2)
		for i, route := range []*Route{route, other} {
			for got[i] < 100 && p.BeginRescue(route, begun, p.now) {
				got[i]++
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s, %d of each route went, want %d", when, got, want)
		}
	}
	expect("at first", 2, 1)
	p.now = p.now.Add(9999 * ms)
	expect("with no answer", 0, 0)
	p.now = p.now.Add(ms)
	expect("after 10 s", 2, 1)
	p.NoteRescueAnswer(route, 1000*ms, p.now)
	expect("after a slow answer", 1, 0)
	p.NoteRescueAnswer(route, 999*ms, p.now)
	expect("after a prompt one", 100, 1)
	begun = p.now.Add(ms)
	expect("of those that began since", 2, 0)
}

func TestAlikePathsThatComeInTurnAreEachLearned(t *testing.T) {
	for _, format := range []string{"/%c", "/api/v%c", "/%c/items", "/static/chunk-%c.js"} {
		var routes Routes
		for round := range 3 {
			for letter := 'a'; letter < 'i'; letter++ {
				if path := fmt.Sprintf(format, letter); routes.Get(RouteKey("GET", path)).key == 0 && round == 2 {
					t.Errorf("%s has no route at its third request", path)
				}
			}
		}
	}
}
