package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// loopbackHosts is n addresses with the same port.
func loopbackHosts(n int, port string) (addresses []string) {
	for i := range n {
		addresses = append(addresses, fmt.Sprintf("127.0.%d.%d%s", 1+i/250, 1+i%250, port))
	}
	return addresses
}

func scale() {
	many := loopbackHosts(1000, port(mock.FreeAddress()))
	o := startOrigin(many...)
	printHeading("Case", "Result")

	few, large := startCaddy("few", ours+" "+strings.Join(o.plain, " ")), startCaddy(ours, ours+" "+strings.Join(many, " "))
	f := compare("1,000 upstreams", wrk("http", "/1k", 64), few, large)
	printRow("CPU for each request, 1,000 upstreams over 3", fmt.Sprintf("%.2f (%.1f and %.1f µs)", 1/f[1].ratio, f[1].micros, f[0].micros))
	few.stop()
	for _, path := range []string{"/resilient_proxy/pools", "/metrics"} {
		printRow("`GET "+path+"`, 1,000 upstreams", fmt.Sprintf("%.0f ms", medianMillis(func() { get("http://" + large.admin + path) })))
	}
	printRow("`caddy resilient-proxy status`, 1,000 upstreams", fmt.Sprintf("%.0f ms", medianMillis(func() {
		check(exec.Command(*caddy, "resilient-proxy", "status", "--address", large.admin).Run())
	})))
	large.stop()

	printRow("A round of 1,000 probes that all hang, `health_timeout 1s`", fmt.Sprintf("%.2f s", hangingRound().Seconds()))
	for _, sites := range []int{1, 1000} {
		theirs, mine := reloadMillis(sites, many)
		printRow(fmt.Sprint("Reload, sites: ", sites), fmt.Sprintf("%.1f ms (stock: %.1f ms)", mine, theirs))
	}
	for _, pools := range []int{1, 1000} {
		commands(pools, many)
	}
}

// commands times the deploy commands on pools that each have a blue and a green backend.
func commands(pools int, upstreams []string) {
	var site strings.Builder
	for n := range pools {
		fmt.Fprintf(&site, "%s /%d/* {\nname p%[2]d\nbackend blue %s\nbackend green %s\n}\n", ours, n, upstreams[n], upstreams[(n+1)%1000])
	}
	p := startCaddy(ours, site.String())
	defer p.stop()
	post := func(path string) {
		res := must(http.Post("http://"+p.admin+"/resilient_proxy"+path, "", nil))
		check(res.Body.Close())
		if res.StatusCode != http.StatusOK {
			check(fmt.Errorf("%s: %s", path, res.Status))
		}
	}
	report := func(what string, action func()) {
		printRow(fmt.Sprintf("%s, pools: %d", what, pools), fmt.Sprintf("%.1f ms", medianMillis(action)))
	}
	for _, path := range []string{"/resilient_proxy/pools", "/resilient_proxy/failures", "/metrics"} {
		report("`GET "+path+"`", func() { get("http://" + p.admin + path) })
	}
	for _, args := range []string{"status", "failures", "drain --pool p0 --backend blue", "resume --pool p0 --backend blue", "switch p0 green"} {
		report("`"+args+"`", func() {
			check(exec.Command(*caddy, slices.Concat([]string{"resilient-proxy"}, strings.Fields(args), []string{"--address", p.admin})...).Run())
		})
	}
	for n := range pools {
		post(fmt.Sprintf("/pools/p%d/drain?backend=blue", n))
	}
	report("`POST …/drain`, with a drain in each", func() { post("/pools/p0/drain?backend=blue") })
	report("`POST …/switch`, with a drain in each", func() { post("/pools/p0/switch?backend=green") })
	report("`GET /resilient_proxy/pools`, with a drain in each", func() { get("http://" + p.admin + "/resilient_proxy/pools") })
}

func millis(action func()) float64 {
	begin := time.Now()
	action()
	return time.Since(begin).Seconds() * 1e3
}

func medianMillis(action func()) float64 {
	var times []float64
	for range 11 {
		times = append(times, millis(action))
	}
	return median(times)
}

func hangingRound() time.Duration {
	hung := serve(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	p := startCaddy(ours, ours+" "+strings.Join(loopbackHosts(1000, ":1"), " ")+" {\nhealth_uri /\nhealth_upstream "+hung+"\nhealth_timeout 1s\nfail_open\n}")
	defer p.stop()
	for begin := time.Now(); time.Since(begin) < time.Minute; time.Sleep(50 * time.Millisecond) {
		var pools []struct {
			FailingOpen bool `json:"failing_open"`
		}
		check(json.Unmarshal(get("http://"+p.admin+"/resilient_proxy/pools"), &pools))
		if len(pools) > 0 && pools[0].FailingOpen {
			return time.Since(begin)
		}
	}
	return time.Minute
}

// reloadMillis times the admin API's /load of adapted JSON, with three upstreams for each site.
func reloadMillis(sites int, upstreams []string) (theirs, mine float64) {
	var reloads [2]func()
	for i, directive := range []string{stock, ours} {
		p := startCaddy(directive, "respond ok")
		defer p.stop()
		var text strings.Builder
		for n := range sites {
			fmt.Fprintf(&text, "http://site%d.test%s {\n%s %s %s %s\n}\n", n, port(p.address), directive, upstreams[n], upstreams[(n+1)%1000], upstreams[(n+2)%1000])
		}
		config := must(exec.Command(*caddy, "adapt", "--adapter", "caddyfile", "--config", writeFile("Caddyfile", caddyfile(p.admin, text.String()))).Output())
		reloads[i] = func() {
			req := must(http.NewRequest(http.MethodPost, "http://"+p.admin+"/load", bytes.NewReader(config)))
			req.Header.Set("Cache-Control", "must-revalidate")
			req.Close = true
			res := must(http.DefaultClient.Do(req))
			check(res.Body.Close())
			if res.StatusCode != http.StatusOK {
				check(fmt.Errorf("reloading %s: %s", directive, res.Status))
			}
		}
	}
	var times [2][]float64
	for range 21 {
		for i, reload := range reloads {
			times[i] = append(times[i], millis(reload))
			time.Sleep(100 * time.Millisecond) // for the old config to stop
		}
	}
	return median(times[0]), median(times[1])
}
