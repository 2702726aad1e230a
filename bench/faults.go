package main

import (
	"cmp"
	"fmt"
	"strings"
	"sync"
	"time"
)

type fault struct {
	name    string
	begin   func(*cluster)
	layout  layout
	traffic traffic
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
	oneSlow  = fault{name: "One turns slow", begin: first(slow)}
	allStall = fault{name: "All stall on 3%", begin: all(stalls)}
	// No proxy can save these requests, so they are left out of the totals. It shows the load added.
	allUnavailable = fault{name: "All answer 503", begin: all(unavailable)}

	allFaults = []fault{
		{name: "One crashes", begin: func(c *cluster) { c.nodes[0].crash() }},
		{name: "One drops SYNs", begin: func(c *cluster) { c.nodes[0].dropSYNs() }},
		{name: "One hangs", begin: first(hangs)},
		{name: "One answers 503", begin: first(unavailable)},
		{name: "One resets 30%", begin: first(resets)},
		oneSlow,
		allStall,
		{name: "All health endpoints lie", begin: all(lies)},
		{name: "All restart at once", begin: func(c *cluster) {
			var restarts sync.WaitGroup
			for _, n := range c.nodes {
				restarts.Go(n.restart)
			}
			restarts.Wait()
		}},
		{name: "Rolling restart", begin: func(c *cluster) {
			for _, n := range c.nodes {
				n.restart()
				time.Sleep(500 * time.Millisecond)
			}
		}},
		{name: "One cuts 30% of responses", begin: first(cuts), traffic: traffic{downloads: true}},
		{name: "Primary freezes, with a backup", begin: first(hangs), layout: withBackup},
		{name: "Only upstream restarts", begin: func(c *cluster) { c.nodes[0].restart() }, layout: oneUpstream},
		{name: "Only upstream is killed", begin: func(c *cluster) { c.nodes[0].kill() }, layout: oneUpstream},
		{name: "The same, behind a port forwarder", begin: func(c *cluster) { c.nodes[0].kill() }, layout: behindForwarder},
		{name: "Only upstream's packets vanish", begin: func(c *cluster) { c.nodes[0].losePackets() }, layout: oneUpstream},
		{name: "Only upstream's idle timeout", begin: first(expires), layout: oneUpstream, traffic: traffic{pause: idleTimeout + 200*time.Millisecond, pauseEvery: 400}},
		allUnavailable,
	}
)

func faults() {
	log := openFailureLog()
	defer log.Close()
	contenders := chooseContenders()
	fmt.Printf("Each cell: failed requests of 1,200 (mean of %d runs) · GET p99 in ms · upstream load (medians).\n\n", *rounds)
	printHeading(append([]string{"Fault"}, namesOf(contenders)...)...)
	totals := make([]tally, len(contenders))
	var stallBars []bar
	var miscounts []string
	counted := 0
	for _, f := range allFaults {
		if !wanted(f.name) {
			continue
		}
		tallies := make([]tally, len(contenders))
		for range *rounds {
			for i, t := range suffer(f, contenders, time.Second, 6*time.Second) {
				name := contenders[i].name
				t.write(log, f.name, name)
				tallies[i].add(t)
				if counted += t.counted; strings.HasPrefix(name, ours) && t.counted != len(t.failures) {
					miscounts = append(miscounts, fmt.Sprintf("%s, %s: %d for %d", f.name, name, t.counted, len(t.failures)))
				}
				if f.name == allUnavailable.name {
					t.failures = nil
				}
				totals[i].add(t)
			}
		}
		row := []string{f.name}
		for i, t := range tallies {
			if f.name == allStall.name {
				stallBars = append(stallBars, bar{contenders[i].name, median(t.p99s)})
			}
			row = append(row, fmt.Sprintf("%.1f · %.0f · %.2f", t.failed, median(t.p99s), median(t.loads)))
		}
		printRow(row...)
	}
	rows := [][]string{{"**Failed, of 20,400 (all but the last)**"}, {"· GETs"}, {"· POSTs that no upstream read"}, {"**POSTs run twice (all runs)**"}}
	var failedBars []bar
	for i, c := range contenders {
		t := totals[i]
		for n, cell := range []string{fmt.Sprintf("**%.1f**", t.failed), fmt.Sprintf("%.1f", t.gets), fmt.Sprintf("%.1f", t.unread), fmt.Sprintf("**%.0f**", t.twice)} {
			rows[n] = append(rows[n], cell)
		}
		failedBars = append(failedBars, bar{c.name, t.failed})
	}
	for _, row := range rows {
		printRow(row...)
	}
	fmt.Printf("\n%s counted %d requests as failed. Runs in which the clients counted otherwise: %s.\n", ours, counted, cmp.Or(strings.Join(miscounts, "; "), "none"))
	drawChart("faults.svg", "Under faults (less is better)", []barGroup{
		{"Failed requests of 20,400, over 17 faults", failedBars}, {"GET p99 in ms, when 3% of replies stall", stallBars},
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
		printRow(c.fault.name, c.options, fmt.Sprintf("%.0f", t.p99), fmt.Sprintf("%.3f", t.load), fmt.Sprint(len(t.failures)))
	}
}
