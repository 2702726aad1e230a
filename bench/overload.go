package main

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// Contenders run side by side, each with an app of its own, while their requests a second add up to no more than this.
const overloadRate = 2200

// Beside a flood, the other requests come from this many addresses.
const floodBystanders = 20

// app starts a server for a load.
type app struct {
	start    func(mock.Load) (address string, stop func())
	protocol protocol
	weight   float64 // what a request costs this machine, beside one to the mock
}

var mockApp = app{start: startWorkers, weight: 1}

// limiter is a proxy, which may be told the app's workers.
type limiter struct {
	name  string
	told  bool
	start func(a app, address string, workers int) *process
}

func caddyLimiter(name, directive, options string) limiter {
	return limiter{name, strings.Contains(options, "$workers"), func(a app, address string, workers int) *process {
		options := strings.ReplaceAll(options, "$workers", strconv.Itoa(workers))
		if a.protocol == fastCGI {
			options += caddyFastCGI("")
		}
		return startCaddy(name, directive+" "+address+" {\n"+options+"\n}", "log {\noutput discard\n}")
	}}
}

func haproxyLimiter(name string, told bool) limiter {
	return limiter{name, told, func(a app, address string, workers int) *process {
		config := "\ttimeout server 90s\n\ttimeout queue 1s\n\toption abortonclose\n\tserver s " + address
		if told {
			config += fmt.Sprint(" maxconn ", workers)
		}
		if a.protocol == fastCGI {
			config += " proto fcgi" + haproxyFastCGI()
		}
		return startHAProxy(config)
	}}
}

var limiters = []limiter{
	caddyLimiter("adaptive_limit", ours, "adaptive_limit"),
	haproxyLimiter("HAProxy, told", true),
	caddyLimiter(stock+", told", stock, "unhealthy_request_count $workers\nlb_try_duration 1s"),
	haproxyLimiter("HAProxy", false),
	caddyLimiter(stock, stock, ""),
}

func overload() {
	limitCost()
	if !installed("haproxy") {
		limiters = slices.DeleteFunc(limiters, func(p limiter) bool { return strings.HasPrefix(p.name, "HAProxy") })
	}
	useful := func(s mock.Score) string {
		return fmt.Sprintf("%.0f%% · %d · %d", 100*s.Useful, s.SettledP90.Milliseconds(), s.FailedAfter)
	}
	others := func(s mock.Score) string { return fmt.Sprintf("%.1f%%", 100*s.OthersServed) }
	spike, flood := mock.Overloads[0], mock.Spike("One client floods", 12, 0.05, mock.AsFlood)
	apps := slices.DeleteFunc([]appServer{gunicorn, phpFPM}, func(s appServer) bool { return !s.installed() })
	table := func(caption string, onRealApps mock.Load, loads []mock.Load, patience time.Duration, cell func(mock.Score) string) {
		fmt.Printf("\n%s\n\n", caption)
		heading := []string{"Load"}
		for _, p := range limiters {
			heading = append(heading, p.name)
		}
		printHeading(heading...)
		for _, l := range loads {
			printLoad(l, mockApp, patience, cell)
		}
		for _, a := range apps {
			if l := onRealApps; l.Name != "" {
				l.Name += ", on " + a.name
				printLoad(l, a.forLoads(), patience, cell)
			}
		}
	}
	table("Each cell: useful share of the workers' time · settled p90 in ms · failures from 1 s after.", spike, mock.Overloads, mock.Patience, useful)
	table("Each cell: the other clients' requests that were served.", flood, []mock.Load{flood}, mock.Patience, others)
	table("Each cell: failed requests · p99 in ms.", mock.Load{}, mock.HarmlessLoads, 2*time.Minute, func(s mock.Score) string {
		return fmt.Sprintf("%d · %d", s.Failed, cmp.Or(s.P99, s.PollP99).Milliseconds())
	})
}

func printLoad(l mock.Load, a app, patience time.Duration, cell func(mock.Score) string) {
	if !wanted(l.Name) {
		return
	}
	row, requests := []string{l.Name}, l.Requests(uint64(time.Now().UnixNano()))
	rate := (max(l.Rate, l.Calm) + l.Flood + 1) * float64(1+l.Retries) * a.weight
	for group := range slices.Chunk(limiters, max(int(overloadRate/rate), 1)) {
		cells := slices.Repeat([]string{"-"}, len(group))
		var runs sync.WaitGroup
		begin := make(chan struct{})
		for i, p := range group {
			if p.told && l.Workers == 0 {
				continue
			}
			address, stop := a.start(l)
			proxy := p.start(a, address, l.Workers)
			runs.Go(func() {
				<-begin
				cells[i] = cell(l.Score(sendLoad(l, requests, proxy, patience)))
				proxy.stop()
				stop()
			})
		}
		close(begin)
		runs.Wait()
		row = append(row, cells...)
	}
	printRow(row...)
}

// sendLoad makes the requests on their schedule.
func sendLoad(l mock.Load, requests []mock.Request, p *process, patience time.Duration) []mock.Reply {
	clients := make([]*getClient, 1+floodBystanders)
	for i := range clients {
		clients[i] = &getClient{address: p.address}
		if i > 0 {
			clients[i].from = &net.TCPAddr{IP: net.IP{127, 0, 0, byte(1 + i)}}
		}
		defer clients[i].close()
	}
	replies, begin := make([]mock.Reply, len(requests)), time.Now()
	var sent sync.WaitGroup
	for i, r := range requests {
		time.Sleep(r.At - time.Since(begin))
		sent.Go(func() {
			client := clients[0]
			if l.Flood > 0 && !r.Floods {
				client = clients[1+i%floodBystanders]
			}
			path, query := r.Path()
			for try := 0; try <= l.Retries && !replies[i].Served; try++ {
				start := time.Now()
				served := client.served(path+"?"+query, start.Add(patience))
				replies[i] = mock.Reply{Request: r, Served: served, Took: time.Since(start), Ended: time.Since(begin)}
			}
		})
	}
	sent.Wait()
	return replies
}

// limitCost is adaptive_limit's, with no overload.
func limitCost() {
	if !wanted("No overload") {
		return
	}
	proxy := ours + " " + startOrigin().plain[0]
	f := compare("No overload", wrk("http", "/1k", 64), startCaddy(ours, proxy), startCaddy(ours+", limited", proxy+" {\nadaptive_limit\n}"))
	fmt.Printf("With no overload, a request takes %.1f µs of CPU, and %.1f µs with adaptive_limit: %.3f times the requests.\n", f[0].micros, f[1].micros, f[1].ratio)
	stopAll()
}
