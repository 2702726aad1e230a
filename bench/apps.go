package main

import (
	"cmp"
	"embed"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// startWorkers is an app whose workers take requests in order, and do not notice a client that has left.
func startWorkers(l mock.Load) (address string, stop func()) {
	workers, stopped := make(chan struct{}, cmp.Or(l.Workers, 1<<30)), make(chan struct{})
	address = mock.FreeAddress()
	stopServer := serveAt(address, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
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
	}))
	return address, func() {
		close(stopped)
		stopServer()
	}
}

//go:embed apps
var appFiles embed.FS

var appDir = sync.OnceValue(func() string {
	check(os.CopyFS(workDir, appFiles))
	return filepath.Join(workDir, "apps")
})

// protocol is how a proxy reaches an app.
type protocol uint8

const (
	plainHTTP protocol = iota
	fastCGI
	overGRPC
)

// appServer is a real one. Its app reads ADDRESS, WORKERS, MAX_REQUESTS for each worker, and POSTS, a file for the paths of those.
type appServer struct {
	name, program, args string
	protocol            protocol
	workers             int
	stop, reload        syscall.Signal // the graceful ways
	keepsAlive          bool           // for idleTimeout
}

const gunicornArgs = "--chdir $DIR --bind $ADDRESS --workers $WORKERS --max-requests $MAX_REQUESTS "

var (
	gunicorn = appServer{"gunicorn, sync", "gunicorn", gunicornArgs + "app:wsgi", plainHTTP, 4, syscall.SIGTERM, syscall.SIGHUP, false}
	phpFPM   = appServer{"php-fpm", findFPM(), "--nodaemonize --allow-to-run-as-root --fpm-config $DIR/fpm.conf", fastCGI, 4, syscall.SIGQUIT, syscall.SIGUSR2, false}

	appServers = []appServer{
		gunicorn,
		{"gunicorn, gthread", "gunicorn", gunicornArgs + "--threads 4 app:wsgi", plainHTTP, 2, syscall.SIGTERM, syscall.SIGHUP, true},
		{"uvicorn", "gunicorn", gunicornArgs + "--worker-class uvicorn.workers.UvicornWorker app:asgi", plainHTTP, 2, syscall.SIGTERM, syscall.SIGHUP, true},
		{"Node", "node", "$DIR/app.js", plainHTTP, 2, syscall.SIGTERM, syscall.SIGHUP, true},
		{"Puma", "puma", "--config $DIR/puma.rb", plainHTTP, 2, syscall.SIGTERM, syscall.SIGUSR2, true},
		phpFPM,
		{"gRPC", os.Args[0], grpcRole, overGRPC, 1, syscall.SIGTERM, syscall.SIGHUP, true},
	}
)

// findFPM allows for Debian's, which has the version in its name.
func findFPM() string {
	found, _ := filepath.Glob("/usr/sbin/php-fpm*")
	return append(found, "php-fpm")[0]
}

func (s appServer) installed() bool {
	return installed(s.program) && (s.name != "uvicorn" || installed("uvicorn"))
}

// start runs it on the given cores.
func (s appServer) start(address, cores string, maxRequests int, posts string) *process {
	settings := map[string]string{"DIR": appDir(), "ADDRESS": address, "WORKERS": strconv.Itoa(s.workers), "MAX_REQUESTS": strconv.Itoa(maxRequests), "POSTS": posts}
	command := []string{"env"}
	for name, value := range settings {
		command = append(command, name+"="+value)
	}
	command = append(command, s.program)
	for arg := range strings.FieldsSeq(s.args) {
		command = append(command, os.Expand(arg, func(name string) string { return settings[name] }))
	}
	return start(s.name, address, cores, command...)
}

// forLoads has the load's workers.
func (s appServer) forLoads() app {
	return app{protocol: s.protocol, weight: 1.3, start: func(l mock.Load) (string, func()) {
		s.workers = l.Workers
		p := s.start(mock.FreeAddress(), loadCore, 0, os.DevNull)
		time.Sleep(2 * time.Second) // for its workers
		return p.address, p.stop
	}}
}
