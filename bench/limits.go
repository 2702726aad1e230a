package main

import (
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// A Caddy that asks for more memory than this dies.
const memoryCap = 1 << 30

const cutAfter = 32 << 10

// limits takes each documented limit far past its size, and to ten times the usual size below it, in a process that cannot grow without end.
func limits() {
	var probes atomic.Int64
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var size int
		kind, rest, _ := strings.Cut(r.URL.Path[1:], "/")
		_, _ = fmt.Sscan(rest, &size)
		switch kind {
		case "header":
			w.Header().Set("X-Large", strings.Repeat("x", size))
		case "interim":
			for range size {
				w.WriteHeader(http.StatusEarlyHints)
			}
		case "probe":
			_, _ = io.CopyN(w, mock.Zeros{}, int64(size))
			probes.Add(1)
		case "upload":
			if n, _ := io.Copy(io.Discard, r.Body); n != int64(size) {
				w.WriteHeader(http.StatusBadRequest)
			}
		case "fail":
			w.WriteHeader(http.StatusInternalServerError)
		case "crash":
			mock.Reset(w)
		case "cut":
			w.Header().Set("Etag", `"1"`)
			http.ServeContent(&mock.CutWriter{ResponseWriter: w, Left: cutAfter}, r, "file", time.Time{}, strings.NewReader(strings.Repeat("x", size)))
		}
	})
	app := serve(handler)
	plain := ours + " " + app
	with := func(options string) string { return plain + " {\n" + options + "\n}" }
	absent := mock.FreeAddress()
	holding := ours + " " + absent + " {\nhealth_check connect\nlb_try_duration 1m\n}"
	// held starts the upstream once all the requests wait for it.
	held := func(n, upload int) func(*process) string {
		return func(p *process) string {
			got := make(chan string)
			go func() { got <- burst(p, n, n, fmt.Sprint("/upload/", upload), strings.Repeat("x", upload)) }()
			awaitMetric(p, "held_requests{[^}]*}", float64(n))
			defer serveAt(absent, handler)()
			return <-got
		}
	}
	probed := func(p *process) string {
		for start, first := time.Now(), probes.Load(); probes.Load() < first+10 && time.Since(start) < time.Minute; {
			time.Sleep(100 * time.Millisecond)
		}
		return burst(p, 1, 1, "/", "")
	}
	probing := func(size int) string {
		return with(fmt.Sprintf("health_uri /probe/%d\nhealth_body ^\nhealth_interval 100ms", size))
	}
	gets := func(n, atOnce int, path string) func(*process) string {
		return func(p *process) string { return burst(p, n, atOnce, path, "") }
	}
	long := strings.Repeat("a", 8<<10)

	printHeading("Case", "Peak resident memory", "Clients got")
	for _, c := range []struct {
		name, site string
		load       func(*process) string
	}{
		{"10,000 held requests, and 90,000 more", holding, func(p *process) string {
			defer send(p, 10_000, "GET / HTTP/1.1\r\nHost: bench\r\n\r\n", "held_requests{[^}]*}", 10_000)()
			return burst(p, 90_000, 16, "/", "")
		}},
		{"2,560 held uploads of 1 MiB, and a GET", holding + "\nrespond /other ok", func(p *process) string {
			upload := "PUT / HTTP/1.1\r\nHost: bench\r\nContent-Length: 1048576\r\n\r\n" + strings.Repeat("x", 1<<20)
			defer send(p, 2560, upload, "recorded_bytes", 255<<20)()
			time.Sleep(time.Second)
			return burst(p, 1, 1, "/other", "")
		}},
		{"100,000 clients in the fair queue, 1,000 at once", with("max_requests 4\nadaptive_limit {\nfair_by {path}\n}"), gets(100_000, 1000, "/$n")},
		{"Response headers of 100 MiB, 4 at once", plain, gets(8, 4, fmt.Sprint("/header/", 100<<20))},
		{"1,000 interim responses", plain, gets(64, 16, "/interim/1000")},
		{"10,240 expansions of an address, where nothing listens", ours + " {query.to}" + port(app), gets(10_240, 16, "/?to=127.1.$high.$low")},
		{"Probes with a body of 160 MiB", probing(160 << 20), probed},
		{"20,000 routes of 8 KiB that all fail", plain, gets(20_000, 16, "/fail/r$n"+long)},
		{"10,240 URIs of 8 KiB that get a hang-up", plain, gets(10_240, 16, "/crash/r$n"+long)},
		{"Downloads that are cut 32 times", plain, gets(64, 16, fmt.Sprint("/cut/", 32*cutAfter))},
		{"320 attempts for each request", with("lb_retries 319\nlb_try_interval 1ms\nretry_on 500\nretry_budget off"), gets(16, 16, "/fail/")},

		{"Below: 2,000 requests, held until the upstream starts", holding, held(2000, 0)},
		{"Below: the same, with 200 uploads of 1 MiB", holding, held(200, 1<<20)},
		{"Below: response headers of 1 MiB, 64 at once", plain, gets(256, 64, fmt.Sprint("/header/", 1<<20))},
		{"Below: 50 interim responses", plain, gets(64, 16, "/interim/50")},
		{"Below: 1,000 expansions of an address", ours + " {query.to}" + port(app), func(p *process) string {
			for i := 1; i <= 1000; i++ {
				defer serveAt(fmt.Sprintf("127.1.%d.%d%s", i>>8, i&0xff, port(app)), handler)()
			}
			return burst(p, 1000, 16, "/?to=127.1.$high.$low", "")
		}},
		{"Below: probes with a body of 10 MiB", probing(10 << 20), probed},
		{"Below: 250 routes", plain, gets(250, 16, "/r$n")},
		{"Below: downloads that are cut 3 times", plain, gets(16, 16, fmt.Sprint("/cut/", 4*cutAfter))},
	} {
		if !wanted(c.name) {
			continue
		}
		p := startCaddy(ours, c.site, "log {\noutput discard\n}")
		check(exec.Command("prlimit", fmt.Sprint("--pid=", p.cmd.Process.Pid), fmt.Sprint("--data=", memoryCap)).Run())
		got := c.load(p)
		get("http://" + p.admin + "/resilient_proxy/pools") // it has survived
		printRow(c.name, fmt.Sprintf("%.0f MiB", p.mebibytes("VmHWM")), got)
		p.stop()
	}
}

// burst makes n GETs, or PUTs if there is a body, and describes their results. In path, $n is each one's number, and $high and $low are its bytes.
func burst(p *process, n, atOnce int, path, body string) string {
	method := http.MethodGet
	if body != "" {
		method = http.MethodPut
	}
	client := http.Client{Timeout: time.Minute, Transport: &http.Transport{MaxIdleConnsPerHost: atOnce}}
	defer client.CloseIdleConnections()
	var mu sync.Mutex
	var next atomic.Int64
	var workers sync.WaitGroup
	times := make(map[string][]float64)
	for range atOnce {
		workers.Go(func() {
			for i := next.Add(1); i <= int64(n); i = next.Add(1) {
				url := "http://" + p.address + strings.NewReplacer("$n", fmt.Sprint(i), "$high", fmt.Sprint(i>>8), "$low", fmt.Sprint(i&0xff)).Replace(path)
				result := "an abort"
				took := millis(func() {
					if res, err := client.Do(must(http.NewRequest(method, url, strings.NewReader(body)))); err == nil {
						defer res.Body.Close()
						if _, err := io.Copy(io.Discard, res.Body); err == nil {
							result = fmt.Sprint(res.StatusCode)
						}
					}
				})
				mu.Lock()
				times[result] = append(times[result], took)
				mu.Unlock()
			}
		})
	}
	workers.Wait()
	var parts []string
	for _, result := range slices.Sorted(maps.Keys(times)) {
		parts = append(parts, fmt.Sprintf("%d × %s, in %.0f ms", len(times[result]), result, median(times[result])))
	}
	return strings.Join(parts, "; ")
}

// send opens n connections, sends the request on each, and waits until a metric reaches a value.
func send(p *process, n int, request, metric string, value float64) (closeAll func()) {
	var conns []net.Conn
	for range n {
		conn := must(net.Dial("tcp", p.address))
		conns = append(conns, conn)
		go func() { _, _ = io.Copy(conn, strings.NewReader(request)) }() // until the proxy stops reading
	}
	awaitMetric(p, metric, value)
	return func() {
		for _, conn := range conns {
			_ = conn.Close()
		}
	}
}

func awaitMetric(p *process, metric string, value float64) {
	pattern := regexp.MustCompile(`(?m)^caddy_resilient_proxy_` + metric + ` (.*)`)
	for deadline := time.Now().Add(30 * time.Second); must(strconv.ParseFloat(string(pattern.FindSubmatch(get("http://" + p.admin + "/metrics"))[1]), 64)) < value; {
		time.Sleep(100 * time.Millisecond)
		if time.Now().After(deadline) {
			check(fmt.Errorf("%s did not reach %v", metric, value))
		}
	}
}
