package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

const ours, stock = "resilient_proxy", "reverse_proxy"

var browserHeaders = []string{
	"User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/130.0.0.0 Safari/537.36",
	"Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
	"Accept-Language: en-US,en;q=0.9",
	"Accept-Encoding: gzip, deflate, br",
	"Cookie: session=4f1c2a9be07d4c6f8a35d1e2b7c90a64; theme=dark",
	"Referer: https://shop.example/cart",
}

var bodySizes = map[string]int{"/1k": 1 << 10, "/32k": 32 << 10, "/1m": 1 << 20, "/post": 1 << 10}

// origin is one nginx with the sendfile settings that Debian ships, on three addresses for each protocol.
type origin struct{ plain, secure, h2c, h2 []string }

func startOrigin(extra ...string) (o origin) {
	for range 3 {
		o.plain, o.secure, o.h2c = append(o.plain, mock.FreeAddress()), append(o.secure, mock.FreeAddress()), append(o.h2c, mock.FreeAddress())
		o.h2 = append(o.h2, mock.FreeAddress())
	}
	for path, size := range bodySizes {
		check(os.WriteFile(filepath.Join(workDir, path), []byte(strings.Repeat("x", size)), 0o644))
	}
	page := each("<li><a href=\"/item/$n\">$item</a></li>\n", loopbackHosts(30, "")) // which encode has work to do on
	check(os.WriteFile(filepath.Join(workDir, "1k.html"), []byte(page[:1<<10]), 0o644))
	certificate, key := certificateFiles()
	listen := each("listen $item backlog=4096;", append(extra, o.plain...)) + each("listen $item ssl;", o.secure) + each("listen $item http2;", o.h2c) + each("listen $item ssl http2;", o.h2)
	startNginx("origin", o.plain[2], loadCore, fmt.Sprintf(`sendfile on; tcp_nopush on; open_file_cache max=10; server { %s root %s;
ssl_certificate %s; ssl_certificate_key %s; location = /post { return 200 "%s"; }
location /close/ { keepalive_timeout 0; rewrite ^/close(.*) $1 break; } }`, listen, workDir, certificate, key, strings.Repeat("x", 1<<10)))
	return o
}

// sample is one round of load on one proxy.
type sample struct{ requests, p99 float64 }

type load func(p *process, length time.Duration) sample

func wrk(scheme, path string, connections int) load {
	return func(p *process, length time.Duration) sample {
		args := []string{"-t1", fmt.Sprint("-c", connections), fmt.Sprint("-d", length), "--latency", "--timeout", "10s"}
		for _, header := range browserHeaders {
			args = append(args, "-H", header)
		}
		if path == "/post" {
			args = append(args, "-s", writeFile("post*.lua", `wrk.method = "POST"; wrk.body = string.rep("x", 2048)`))
		}
		report := string(must(exec.Command("wrk", append(args, scheme+"://"+p.address+path)...).Output()))
		if strings.Contains(report, "Non-2xx") || strings.Contains(report, "Socket errors") {
			check(fmt.Errorf("%s failed requests:\n%s", p.name, report))
		}
		find := func(pattern string) string { return regexp.MustCompile(pattern).FindStringSubmatch(report)[1] }
		return sample{must(strconv.ParseFloat(find(`(\d+) requests in`), 64)), must(time.ParseDuration(find(`\s99%\s+(\S+)`))).Seconds() * 1e3}
	}
}

// figures are a proxy's medians. ratio is the first proxy's CPU for each request over this one's, round by round.
type figures struct{ micros, perSecond, p99, ratio float64 }

// compare gives each proxy the same load in turn, round after round, so that drift touches all alike.
func compare(name string, run load, proxies ...*process) []figures {
	length := time.Duration(*seconds) * time.Second
	series := make([]struct{ micros, perSecond, p99, ratio []float64 }, len(proxies))
	for _, p := range proxies {
		run(p, time.Second)
	}
	for round := range *rounds {
		for i, p := range proxies {
			before := p.cpu()
			got := run(p, length)
			s := &series[i]
			s.micros = append(s.micros, float64((p.cpu()-before).Microseconds())/got.requests)
			s.perSecond, s.p99 = append(s.perSecond, got.requests/length.Seconds()), append(s.p99, got.p99)
			s.ratio = append(s.ratio, series[0].micros[round]/s.micros[round])
		}
	}
	results := make([]figures, len(proxies))
	for i, p := range proxies {
		s := series[i]
		results[i] = figures{median(s.micros), median(s.perSecond), median(s.p99), median(s.ratio)}
		if *profile != "" && p.name == ours {
			go run(p, 7*time.Second)
			file := filepath.Join(*profile, regexp.MustCompile(`\W+`).ReplaceAllString(name, "-")+".prof")
			check(os.WriteFile(file, get("http://"+p.admin+"/debug/pprof/profile?seconds=7"), 0o644))
			time.Sleep(time.Second)
		}
	}
	return results
}

func get(url string) []byte {
	res := must(http.Get(url))
	defer res.Body.Close()
	return must(io.ReadAll(res.Body))
}

func speed() {
	o := startOrigin()
	printHeading("Case", "Proxy", "CPU µs/request", "Stock's over this", "Requests/s", "p99 ms")
	var groups []barGroup
	for _, c := range []struct {
		name, path             string
		connections, upstreams int
	}{
		{"1 KiB, 64 connections", "/1k", 64, 1},
		{"1 KiB, three upstreams", "/1k", 64, 3},
		{"1 KiB, 1,000 connections", "/1k", 1000, 1},
		{"2 KiB POST", "/post", 64, 1},
		{"32 KiB", "/32k", 64, 1},
		{"1 MiB", "/1m", 64, 1},
	} {
		if !wanted(c.name) {
			continue
		}
		addresses := o.plain[:c.upstreams]
		upstreams := strings.Join(addresses, " ")
		proxies := []*process{startCaddy(stock, stock+" "+upstreams), startCaddy(ours, ours+" "+upstreams)}
		if *baseline == "" {
			proxies = append(proxies, startPeers(addresses, bodySizes[c.path])...)
		}
		group := barGroup{title: c.name}
		for i, f := range compare(c.name, wrk("http", c.path, c.connections), proxies...) {
			printRow(c.name, proxies[i].name, fmt.Sprintf("%.1f", f.micros), fmt.Sprintf("%.2f", f.ratio), fmt.Sprintf("%.0f", f.perSecond), fmt.Sprintf("%.1f", f.p99))
			group.bars = append(group.bars, bar{proxies[i].name, f.micros})
			proxies[i].stop()
		}
		groups = append(groups, group)
	}
	drawChart("speed.svg", "Proxy CPU for each request, in µs (less is better)", groups)
}

func startPeers(addresses []string, bodySize int) (proxies []*process) {
	if installed("traefik") {
		servers := each("[[http.services.pool.loadBalancer.servers]]\nurl = \"http://$item\"\n", addresses)
		proxies = append(proxies, startTraefik(servers, "--experimental.fastProxy=true", "--serversTransport.maxIdleConnsPerHost=1024"))
		time.Sleep(time.Second) // it listens before it has read its routes
	}
	proxies = append(proxies, startNginxProxy(each("server $item;", addresses), nginxProxyPass+"proxy_buffers 8 64k; proxy_max_temp_file_size 0;"))
	if installed("haproxy") {
		proxies = append(proxies, startHAProxy(each("\tserver s$n $item\n", addresses)))
	}
	if bodySize == 1<<10 { // respond copies a larger body more often than a proxy does
		proxies = append(proxies, startCaddy("respond", "respond "+strings.Repeat("x", 1<<10)))
	}
	return proxies
}
