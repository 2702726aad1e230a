package main

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func memory() {
	printHeading("Case", "Resident memory added")
	const gibibyte = 1 << 30
	bulk := serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			must(io.CopyN(w, mock.Zeros{}, gibibyte))
		} else if must(io.Copy(io.Discard, r.Body)) != gibibyte {
			w.WriteHeader(http.StatusBadRequest)
		}
	}))
	transfers := []struct {
		name, method string
		body         io.Reader
	}{{"1 GiB upload", http.MethodPut, io.LimitReader(mock.Zeros{}, gibibyte)}, {"1 GiB download", http.MethodGet, nil}}
	for _, c := range transfers {
		printRow(c.name, added(startCaddy(ours, ours+" "+bulk), func(p *process) {
			res := must(http.DefaultClient.Do(must(http.NewRequest(c.method, "http://"+p.address, c.body))))
			defer res.Body.Close()
			must(io.Copy(io.Discard, res.Body))
			if res.StatusCode != http.StatusOK {
				check(fmt.Errorf("%s: %s", c.name, res.Status))
			}
		}))
	}

	echoes := serve(http.HandlerFunc(mock.EchoWebSocket))
	for _, directive := range []string{stock, ours} {
		printRow("5,000 open WebSockets, "+directive, added(startCaddy(directive, directive+" "+echoes), func(p *process) {
			conns, closeAll := openWebSockets(p, 5000)
			defer closeAll()
			for range 3 {
				for _, conn := range conns {
					check(echo(conn))
				}
			}
		}))
	}

	holding := ours + " " + mock.FreeAddress() + " {\nhealth_check connect\nlb_try_duration 1m\n}"
	var next string
	held := added(startCaddy(ours, holding), func(p *process) {
		defer send(p, 10_000, "GET / HTTP/1.1\r\nHost: bench\r\n\r\n", "held_requests{[^}]*}", 10_000)()
		res := must(http.Get("http://" + p.address))
		check(res.Body.Close())
		next = res.Status + ", " + res.Header.Get("Proxy-Status")
	})
	printRow("10,000 held requests", held+"; the next gets "+next)
	printRow("400 held uploads of 1 MiB, past the replay cap", added(startCaddy(ours, holding), func(p *process) {
		upload := "PUT / HTTP/1.1\r\nHost: bench\r\nContent-Length: 1048576\r\n\r\n" + strings.Repeat("x", 1<<20)
		defer send(p, 400, upload, "recorded_bytes", 255<<20)()
		time.Sleep(time.Second)
	}))
}

// added reports how far the process's resident memory peaks above where it began.
func added(p *process, action func(*process)) string {
	defer p.stop()
	time.Sleep(500 * time.Millisecond)
	before := p.mebibytes("VmRSS")
	action(p)
	return fmt.Sprintf("%.0f MiB", p.mebibytes("VmHWM")-before)
}

// send opens n connections, sends the request on each, and waits until a metric reaches a value.
func send(p *process, n int, request, metric string, value float64) (closeAll func()) {
	var conns []net.Conn
	for range n {
		conn := must(net.Dial("tcp", p.address))
		conns = append(conns, conn)
		go func() { _, _ = io.Copy(conn, strings.NewReader(request)) }() // until the proxy stops reading
	}
	pattern := regexp.MustCompile(`(?m)^caddy_resilient_proxy_` + metric + ` (.*)`)
	for deadline := time.Now().Add(30 * time.Second); must(strconv.ParseFloat(string(pattern.FindSubmatch(get("http://" + p.admin + "/metrics"))[1]), 64)) < value; {
		time.Sleep(100 * time.Millisecond)
		if time.Now().After(deadline) {
			check(fmt.Errorf("%s did not reach %v", metric, value))
		}
	}
	return func() {
		for _, conn := range conns {
			_ = conn.Close()
		}
	}
}
