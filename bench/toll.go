package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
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
}

// failure is a request that did not get a whole 200.
type failure struct {
	method string
	sent   time.Duration // after the fault began
	result string
	read   bool // it is a POST, and an upstream has read it
}

func (f failure) String() string {
	return fmt.Sprintf("%s sent at %+dms, read by an upstream %v: %s", f.method, f.sent.Milliseconds(), f.read, f.result)
}

// suffer runs every contender through a fault at the same time, each with upstreams of its own.
// The fault begins after lead. Requests go out on a schedule, whatever happens to earlier ones.
func suffer(f fault, contenders []contender, lead, length time.Duration) []toll {
	tolls := make([]toll, len(contenders))
	clusters, proxies := make([]*cluster, len(contenders)), make([]*process, len(contenders))
	for i, c := range contenders {
		clusters[i] = newCluster(f.layout)
		proxies[i] = c.start(clusters[i].addresses, clusters[i].backup)
	}
	time.Sleep(time.Second) // for routes to load and first probes to pass
	var runs sync.WaitGroup
	for i, c := range clusters {
		runs.Go(func() {
			time.Sleep(lead + rand.N(time.Second/requestsPerSecond))
			f.begin(c)
		})
		runs.Go(func() { tolls[i] = openLoop(f, proxies[i], c, lead, length) })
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

func openLoop(f fault, p *process, c *cluster, lead, length time.Duration) (t toll) {
	client := http.Client{Timeout: clientTimeout, Transport: &http.Transport{MaxIdleConnsPerHost: 1000}}
	defer client.CloseIdleConnections()
	var mu sync.Mutex
	var requests sync.WaitGroup
	var latencies []float64
	failures := make(map[string]failure) // by path
	total, begin := int(length.Seconds()*requestsPerSecond), time.Now()
	for n := range total {
		due := begin.Add(time.Duration(n) * time.Second / requestsPerSecond)
		if f.pauses {
			due = due.Add(time.Duration(n/400) * (idleTimeout + 200*time.Millisecond))
		}
		time.Sleep(time.Until(due))
		requests.Go(func() {
			method, path, query, body := http.MethodGet, fmt.Sprint("/", n), "", ""
			if rand.N(5) == 0 {
				method, body = http.MethodPost, "amount=1"
			} else if f.downloads && n%16 == 0 {
				query = "?download"
			}
			err := fetch(&client, must(http.NewRequest(method, "http://"+p.address+path+query, strings.NewReader(body))))
			mu.Lock()
			defer mu.Unlock()
			if err != nil {
				failures[path] = failure{method: method, sent: due.Sub(begin) - lead, result: err.Error()}
			}
			if method == http.MethodGet {
				latencies = append(latencies, time.Since(due).Seconds()*1e3)
			}
		})
	}
	requests.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, runs := range c.posts {
		t.twice += float64(min(runs-1, 1))
	}
	for path, f := range failures {
		f.read = c.posts[path] > 0
		t.failures = append(t.failures, f)
	}
	slices.SortFunc(t.failures, func(a, b failure) int { return cmp.Compare(a.sent, b.sent) })
	t.p99, t.load = quantile(latencies, 0.99), float64(c.received)/float64(total)
	return t
}

func fetch(client *http.Client, req *http.Request) error {
	res, err := client.Do(req)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	if _, err := io.Copy(io.Discard, res.Body); err != nil || res.StatusCode == http.StatusOK {
		return err
	}
	return fmt.Errorf("%d %s", res.StatusCode, res.Header.Get("Proxy-Status"))
}
