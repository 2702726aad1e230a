package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	requestsPerSecond = 200
	clientTimeout     = 3 * time.Second
)

// toll is what a fault cost one proxy's clients and upstreams.
type toll struct {
	failures         []failure
	counted          int // as failed, by resilient_proxy itself
	twice, p99, load float64
	stopTook         time.Duration // a real server's
}

// match takes how often the upstreams ran each POST, by its path.
func (t *toll) match(posts map[string]int) {
	for _, runs := range posts {
		t.twice += float64(min(runs-1, 1))
	}
	for i, f := range t.failures {
		t.failures[i].read = posts[f.path] > 0
	}
}

func openFailureLog() *os.File { return must(os.Create(cmp.Or(*failureLog, os.DevNull))) }

func (t toll) write(log io.Writer, row, contender string) {
	for _, f := range t.failures {
		must(fmt.Fprintf(log, "%s | %s | %v\n", row, contender, f))
	}
	if t.stopTook > 0 {
		must(fmt.Fprintf(log, "%s | %s | the server took %v to stop\n", row, contender, t.stopTook.Round(time.Millisecond)))
	}
}

// tally adds up tolls. Its failures are a round's mean.
type tally struct {
	failed, gets, unread, twice float64
	p99s, loads                 []float64
}

func (t *tally) add(run toll) {
	share := 1 / float64(*rounds)
	for _, f := range run.failures {
		t.failed += share
		if f.method == http.MethodGet {
			t.gets += share
		} else if !f.read {
			t.unread += share
		}
	}
	t.twice, t.p99s, t.loads = t.twice+run.twice, append(t.p99s, run.p99), append(t.loads, run.load)
}

// failure is a request that did not get a whole 200.
type failure struct {
	method, path string
	sent         time.Duration // after the fault began
	result       string
	read         bool // it is a POST, and an upstream has read it
}

func (f failure) String() string {
	return fmt.Sprintf("%s sent at %+dms, read by an upstream %v: %s", f.method, f.sent.Milliseconds(), f.read, f.result)
}

// suffer runs every contender through a fault at the same time, each with upstreams of its own.
// The fault begins after lead.
func suffer(f fault, contenders []contender, lead, length time.Duration) []toll {
	tolls := make([]toll, len(contenders))
	clusters, proxies := make([]*cluster, len(contenders)), make([]*process, len(contenders))
	for i, c := range contenders {
		clusters[i] = newCluster(f.layout)
		proxies[i] = c.start(target{upstreams: clusters[i].addresses, backup: clusters[i].backup})
	}
	time.Sleep(time.Second) // for routes to load and first probes to pass
	var runs sync.WaitGroup
	for i, c := range clusters {
		runs.Go(func() { atRandomAfter(lead, func() { f.begin(c) }) })
		runs.Go(func() {
			tolls[i] = openLoop(f.traffic, proxies[i], lead, length)
			c.mu.Lock()
			defer c.mu.Unlock()
			tolls[i].match(c.posts)
			tolls[i].load = float64(c.received) / length.Seconds() / requestsPerSecond
		})
	}
	runs.Wait()
	for i, c := range clusters {
		if strings.HasPrefix(proxies[i].name, ours) {
			tolls[i].counted = countedFailures(proxies[i])
		}
		proxies[i].stop()
		c.close()
	}
	return tolls
}

// atRandomAfter keeps an action out of step with the requests' schedule.
func atRandomAfter(lead time.Duration, action func()) {
	time.Sleep(lead + rand.N(time.Second/requestsPerSecond))
	action()
}

// countedFailures waits until every request has its result.
func countedFailures(p *process) int {
	for deadline := time.Now().Add(clientTimeout); ; time.Sleep(20 * time.Millisecond) {
		var pools []struct {
			Requests int
			Results  struct{ Served, Rescued, Failed, Left int }
		}
		res := must(http.Get("http://" + p.admin + "/resilient_proxy/pools"))
		check(errors.Join(json.NewDecoder(res.Body).Decode(&pools), res.Body.Close()))
		if r := pools[0].Results; r.Served+r.Rescued+r.Failed+r.Left == pools[0].Requests || time.Now().After(deadline) {
			return r.Failed
		}
	}
}

// traffic is what clients send, beside plain GETs and POSTs.
type traffic struct {
	pause      time.Duration // after each pauseEvery requests
	pauseEvery int
	downloads  bool // one GET in 16 is
	protocol   protocol
}

func (t traffic) request(p *process, n int) *http.Request {
	method, query, body, contentType := http.MethodGet, "", "", "application/x-www-form-urlencoded"
	switch {
	case t.protocol == overGRPC:
		method, body, contentType = http.MethodPost, emptyMessage, "application/grpc"
	case rand.N(5) == 0:
		method, body = http.MethodPost, "amount=1"
	case t.downloads && n%16 == 0:
		query = "?download"
	}
	req := must(http.NewRequest(method, fmt.Sprint("http://", p.address, "/order/", n, query), strings.NewReader(body)))
	if body != "" {
		req.Header.Set("Content-Type", contentType)
	}
	return req
}

// openLoop sends requests on a schedule, whatever happens to earlier ones. Its p99 is the GETs', or gRPC's calls'.
func openLoop(shape traffic, p *process, lead, length time.Duration) (t toll) {
	client := http.Client{Timeout: clientTimeout, Transport: &http.Transport{MaxIdleConnsPerHost: 1000}}
	defer client.CloseIdleConnections()
	var mu sync.Mutex
	var requests sync.WaitGroup
	var latencies []float64
	begin := time.Now()
	for n := range int(length.Seconds() * requestsPerSecond) {
		due := begin.Add(time.Duration(n) * time.Second / requestsPerSecond)
		if shape.pause > 0 {
			due = due.Add(time.Duration(n/shape.pauseEvery) * shape.pause)
		}
		time.Sleep(time.Until(due))
		requests.Go(func() {
			req := shape.request(p, n)
			err := fetch(&client, req)
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				t.failures = append(t.failures, failure{method: req.Method, path: req.URL.Path, sent: due.Sub(begin) - lead, result: err.Error()})
			}
			if req.Method == http.MethodGet || shape.protocol == overGRPC {
				latencies = append(latencies, time.Since(due).Seconds()*1e3)
			}
		})
	}
	requests.Wait()
	slices.SortFunc(t.failures, func(a, b failure) int { return cmp.Compare(a.sent, b.sent) })
	t.p99 = quantile(latencies, 0.99)
	return t
}

func fetch(client *http.Client, req *http.Request) error {
	res, err := client.Do(req)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	_, err = io.Copy(io.Discard, res.Body)
	if status := cmp.Or(res.Header.Get("Grpc-Status"), res.Trailer.Get("Grpc-Status"), "0"); status != "0" {
		return errors.New("gRPC status " + status)
	} else if err != nil || res.StatusCode == http.StatusOK {
		return err
	}
	return fmt.Errorf("%d %s", res.StatusCode, res.Header.Get("Proxy-Status"))
}
