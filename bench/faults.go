package main

import (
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

type fault struct {
	name  string
	begin func(*cluster)
}

func first(b behaviour) func(*cluster) {
	return func(c *cluster) { c.nodes[0].behaviour.Store(int32(b)) }
}

func all(b behaviour) func(*cluster) {
	return func(c *cluster) {
		for _, n := range c.nodes {
			n.behaviour.Store(int32(b))
		}
	}
}

var (
	oneSlow  = fault{"One turns slow", first(slow)}
	allStall = fault{"All stall on 3%", all(stalls)}
	// No proxy can save these requests, so they are left out of the totals. It shows the load added.
	allUnavailable = fault{"All answer 503", all(unavailable)}

	allFaults = []fault{
		{"One crashes", func(c *cluster) { c.nodes[0].crash() }},
		{"One drops SYNs", func(c *cluster) { c.nodes[0].dropSYNs() }},
		{"One hangs", first(hangs)},
		{"One answers 503", first(unavailable)},
		{"One resets 30%", first(resets)},
		oneSlow,
		allStall,
		{"All health endpoints lie", all(lies)},
		{"All restart at once", func(c *cluster) {
			var restarts sync.WaitGroup
			for _, n := range c.nodes {
				restarts.Go(n.restart)
			}
			restarts.Wait()
		}},
		{"Rolling restart", func(c *cluster) {
			for _, n := range c.nodes {
				n.restart()
				time.Sleep(500 * time.Millisecond)
			}
		}},
		allUnavailable,
	}
)

// toll is what a fault cost one proxy's clients and upstreams.
type toll struct{ failed, twice, p99, load float64 }

// suffer runs every contender through a fault at the same time, each with upstreams of its own.
// The fault begins after lead. Requests go out on a schedule, whatever happens to earlier ones.
func suffer(f fault, contenders []contender, lead, length time.Duration) []toll {
	tolls := make([]toll, len(contenders))
	clusters, proxies := make([]*cluster, len(contenders)), make([]*process, len(contenders))
	for i, c := range contenders {
		clusters[i] = newCluster()
		proxies[i] = c.start(clusters[i].addresses())
	}
	time.Sleep(time.Second) // for routes to load and first probes to pass
	var runs sync.WaitGroup
	for i, c := range clusters {
		runs.Go(func() {
			time.Sleep(lead + rand.N(time.Second/requestsPerSecond))
			f.begin(c)
		})
		runs.Go(func() { tolls[i] = openLoop(proxies[i], c, length) })
	}
	runs.Wait()
	for i, c := range clusters {
		proxies[i].stop()
		c.close()
	}
	return tolls
}

func openLoop(p *process, c *cluster, length time.Duration) (t toll) {
	client := http.Client{Timeout: clientTimeout, Transport: &http.Transport{MaxIdleConnsPerHost: 1000}}
	defer client.CloseIdleConnections()
	var mu sync.Mutex
	var requests sync.WaitGroup
	var latencies []float64
	total, begin := int(length.Seconds()*requestsPerSecond), time.Now()
	for n := range total {
		due := begin.Add(time.Duration(n) * time.Second / requestsPerSecond)
		time.Sleep(time.Until(due))
		requests.Go(func() {
			method, body := http.MethodGet, ""
			if rand.N(5) == 0 {
				method, body = http.MethodPost, "amount=1"
			}
			res, err := client.Do(must(http.NewRequest(method, fmt.Sprint("http://", p.address, "/", n), strings.NewReader(body))))
			if err == nil {
				_, err = io.Copy(io.Discard, res.Body)
				_ = res.Body.Close()
			}
			mu.Lock()
			defer mu.Unlock()
			if err != nil || res.StatusCode != http.StatusOK {
				t.failed++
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
	t.p99, t.load = quantile(latencies, 0.99), float64(c.received)/float64(total)
	return t
}

func faults() {
	contenders := slices.DeleteFunc(slices.Clone(allContenders), func(c contender) bool { return c.needs != "" && !installed(c.needs) })
	if *baseline != "" {
		contenders = append(contenders[:2], caddyContender("baseline", ours, ""), caddyContender("baseline, tuned", ours, tuned))
	}
	heading := []string{"Fault"}
	for _, c := range contenders {
		heading = append(heading, c.name)
	}
	fmt.Printf("Each cell: failed requests of 1,200 (mean of %d runs) · GET p99 in ms · upstream load (medians).\n\n", *rounds)
	printHeading(heading...)
	failed, twice := make([]float64, len(contenders)), make([]float64, len(contenders))
	var stallBars []bar
	for _, f := range allFaults {
		if !wanted(f.name) {
			continue
		}
		var runs [][]toll
		for range *rounds {
			runs = append(runs, suffer(f, contenders, time.Second, 6*time.Second))
		}
		row := []string{f.name}
		for i, c := range contenders {
			var mean float64
			var p99s, loads []float64
			for _, run := range runs {
				mean, twice[i] = mean+run[i].failed/float64(*rounds), twice[i]+run[i].twice
				p99s, loads = append(p99s, run[i].p99), append(loads, run[i].load)
			}
			if f.name != allUnavailable.name {
				failed[i] += mean
			}
			if f.name == allStall.name {
				stallBars = append(stallBars, bar{c.name, median(p99s)})
			}
			row = append(row, fmt.Sprintf("%.1f · %.0f · %.2f", mean, median(p99s), median(loads)))
		}
		printRow(row...)
	}
	failedRow, twiceRow, failedBars := []string{"**Failed, of 12,000 (all but the last)**"}, []string{"**POSTs run twice (all runs)**"}, []bar{}
	for i, c := range contenders {
		failedRow, twiceRow = append(failedRow, fmt.Sprintf("**%.1f**", failed[i])), append(twiceRow, fmt.Sprintf("**%.0f**", twice[i]))
		failedBars = append(failedBars, bar{c.name, failed[i]})
	}
	printRow(failedRow...)
	printRow(twiceRow...)
	drawChart("faults.svg", "Under faults (less is better)", []barGroup{
		{"Failed requests of 12,000, over ten faults", failedBars}, {"GET p99 in ms, when 3% of replies stall", stallBars},
	})
}

// steering has the fault there from the first request, and runs for longer.
func steering() {
	printHeading("Fault", "Options", "GET p99 ms", "Upstream load", "Failed")
	for _, c := range []struct {
		fault   fault
		options string
	}{{oneSlow, ""}, {allStall, "hedge"}} {
		t := suffer(c.fault, []contender{caddyContender(ours, ours, c.options)}, 0, 30*time.Second)[0]
		printRow(c.fault.name, c.options, fmt.Sprintf("%.0f", t.p99), fmt.Sprintf("%.3f", t.load), fmt.Sprint(t.failed))
	}
}
