package main

import (
	"fmt"
	"io"
	"net/http"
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
}

// added reports how far the process's resident memory peaks above where it began.
func added(p *process, action func(*process)) string {
	defer p.stop()
	time.Sleep(500 * time.Millisecond)
	before := p.mebibytes("VmRSS")
	action(p)
	return fmt.Sprintf("%.0f MiB", p.mebibytes("VmHWM")-before)
}
