package main

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

const (
	// An app server that starts takes a core for a while. So few contenders run at once, and their operations are this far apart.
	sideBySide, stagger = 3, 2 * time.Second
	// A worker that is recycled lasts for this many requests.
	recycleAfter = 150
)

// operation is what an operator, or time, does to an app server.
type operation struct {
	name        string
	do          func(*deployment)
	instances   int
	maxRequests int
	pause       time.Duration
}

var operations = []operation{
	{name: "stop and start", do: func(d *deployment) {
		d.instances[0].signal(d.stop)
		d.restart()
	}},
	{name: "kill -9", do: func(d *deployment) {
		d.instances[0].signalGroup(syscall.SIGKILL)
		d.restart()
	}},
	{name: "SIGSTOP of one of two", instances: 2, do: func(d *deployment) { d.instances[0].signalGroup(syscall.SIGSTOP) }},
	{name: "graceful reload", do: func(d *deployment) { d.instances[0].signal(d.reload) }},
	{name: "recycling", maxRequests: recycleAfter},
	{name: "keep-alive expiry", pause: idleTimeout}, // the next request is due as the last one's connection closes
}

// deployment is one contender's copies of an app server.
type deployment struct {
	appServer
	instances []*process
	posts     string
	stopTook  time.Duration
}

// restart starts the first again, half a second after it has exited.
func (d *deployment) restart() {
	old, began := d.instances[0], time.Now()
	old.wait()
	d.stopTook = time.Since(began)
	time.Sleep(time.Second / 2)
	d.instances[0] = d.start(old.address, bothCores, 0, d.posts)
}

func servers() {
	log := openFailureLog()
	defer log.Close()
	contenders := slices.DeleteFunc(chooseContenders(), func(c contender) bool { return strings.Contains(c.name, ours+", tuned") })
	fmt.Printf("Each cell: failed requests of 1,200, of which GETs or POSTs that the app never saw (means of %d runs) · p99 in ms (median).\n\n", *rounds)
	printHeading(append([]string{"Server", "Operation"}, namesOf(contenders)...)...)
	totals := make([]tally, len(contenders))
	for _, s := range appServers {
		if !s.installed() {
			continue
		}
		for _, op := range operations {
			name := s.name + ": " + op.name
			if !wanted(name) || op.pause > 0 && !s.keepsAlive {
				continue
			}
			tallies := make([]tally, len(contenders))
			for range *rounds {
				for group := range slices.Chunk(rand.Perm(len(contenders)), sideBySide) {
					for i, t := range operate(s, op, contenders, group) {
						t.write(log, name, contenders[i].name)
						tallies[i].add(t)
						totals[i].add(t)
					}
				}
			}
			row := []string{s.name, op.name}
			for _, t := range tallies {
				if row = append(row, "-"); t.p99s != nil {
					row[len(row)-1] = fmt.Sprintf("%.1f, %.1f · %.0f", t.failed, t.gets+t.unread, median(t.p99s))
				}
			}
			printRow(row...)
		}
	}
	failed, twice := []string{"**All**", ""}, []string{"**POSTs run twice**", ""}
	for _, t := range totals {
		failed, twice = append(failed, fmt.Sprintf("**%.1f, %.1f**", t.failed, t.gets+t.unread)), append(twice, fmt.Sprintf("**%.0f**", t.twice))
	}
	printRow(failed...)
	printRow(twice...)
}

// operate is suffer, for real servers and the contenders that group lists. It has no toll for one that lacks the protocol.
func operate(s appServer, op operation, contenders []contender, group []int) map[int]toll {
	var mu sync.Mutex
	var starts, runs sync.WaitGroup
	tolls := make(map[int]toll)
	starts.Add(len(group))
	for turn, i := range group {
		c := contenders[i]
		runs.Go(func() {
			if s.protocol == fastCGI && c.needs == "traefik" {
				starts.Done()
				return
			}
			d, to := &deployment{appServer: s, posts: writeFile("posts", "")}, target{protocol: s.protocol}
			for range max(op.instances, 1) {
				to.upstreams = append(to.upstreams, mock.FreeAddress())
				d.instances = append(d.instances, s.start(to.upstreams[len(d.instances)], bothCores, op.maxRequests, d.posts))
			}
			proxy := c.start(to)
			starts.Done()
			starts.Wait()
			time.Sleep(time.Second) // for the workers
			if op.do != nil || op.maxRequests > 0 {
				time.Sleep(time.Duration(turn) * stagger)
			}
			t := d.suffer(op, proxy)
			mu.Lock()
			defer mu.Unlock()
			tolls[i] = t
		})
	}
	runs.Wait()
	stopAll()
	return tolls
}

func (d *deployment) suffer(op operation, proxy *process) toll {
	var operating sync.WaitGroup
	if op.do != nil {
		operating.Go(func() { atRandomAfter(time.Second, func() { op.do(d) }) })
	}
	t := openLoop(traffic{pause: op.pause, pauseEvery: 200, protocol: d.protocol}, proxy, time.Second, 6*time.Second)
	operating.Wait()
	posts := make(map[string]int)
	for path := range strings.FieldsSeq(string(must(os.ReadFile(d.posts)))) {
		posts[path]++
	}
	t.match(posts)
	t.stopTook = d.stopTook
	return t
}
