package main

import (
	"cmp"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// startWorkers is an app whose workers take requests in order, and do not notice a client that has left.
func startWorkers(l mock.Load) (address string, stop func()) {
	workers, stopped := make(chan struct{}, cmp.Or(l.Workers, 1<<30)), make(chan struct{})
	listener := must(net.Listen("tcp", mock.FreeAddress()))
	server := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		micros := func(name string) time.Duration {
			return time.Duration(must(strconv.Atoi(r.FormValue(name)))) * time.Microsecond
		}
		for left := micros("work"); left > 0; {
			select {
			case workers <- struct{}{}:
			case <-stopped:
				return
			}
			start := time.Now()
			time.Sleep(min(left, cmp.Or(l.Quantum, left)))
			left -= time.Since(start)
			<-workers
		}
		time.Sleep(micros("idle"))
	})}
	go func() { _ = server.Serve(listener) }()
	return listener.Addr().String(), func() {
		close(stopped)
		_ = server.Close()
	}
}

type namedApp struct {
	name string
	app
}

const wsgiApp = `import time, urllib.parse
def app(environ, respond):
    time.sleep(int(urllib.parse.parse_qs(environ["QUERY_STRING"])["work"][0]) / 1e6)
    respond("200 OK", [("Content-Length", "0")])
    return []
`

// realApps lists those that are installed.
func realApps() (apps []namedApp) {
	check(os.WriteFile(filepath.Join(workDir, "app.py"), []byte(wsgiApp), 0o644))
	check(os.WriteFile(filepath.Join(workDir, "app.php"), []byte(`<?php usleep((int) $_GET["work"]);`), 0o644))
	add := func(name, program string, fastCGI bool, args func(address string, workers int) []string) {
		if installed(program) {
			apps = append(apps, namedApp{name, app{fastCGI: fastCGI, weight: 1.3, start: func(l mock.Load) (string, func()) {
				address := mock.FreeAddress()
				p := start(name, address, loadCore, append([]string{program}, args(address, l.Workers)...)...)
				time.Sleep(2 * time.Second) // for its workers
				return address, p.stop
			}}})
		}
	}
	add("gunicorn", "gunicorn", false, func(address string, workers int) []string {
		return []string{"--chdir", workDir, "--bind", address, "--workers", strconv.Itoa(workers), "app:app"}
	})
	fpm, _ := filepath.Glob("/usr/sbin/php-fpm*") // Debian's has the version in its name
	add("php-fpm", append(fpm, "php-fpm")[0], true, func(address string, workers int) []string {
		config := fmt.Sprintf("[global]\nerror_log=/dev/null\n[www]\nlisten=%s\npm=static\npm.max_children=%d\n", address, workers)
		return []string{"--nodaemonize", "--allow-to-run-as-root", "--fpm-config", writeFile("fpm", config)}
	})
	return apps
}
