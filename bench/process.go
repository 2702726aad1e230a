package main

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// process is a server that the benchmark has started.
type process struct {
	name    string
	address string
	admin   string // Caddy's
	cmd     *exec.Cmd
	stopped sync.Once
}

var (
	startedLock sync.Mutex
	started     []*process
)

func writeFile(pattern, content string) string {
	f := must(os.CreateTemp(workDir, pattern))
	must(f.WriteString(content))
	check(f.Close())
	return f.Name()
}

// installed reports whether a peer is on the PATH, and says so if it is not.
func installed(program string) bool {
	_, err := exec.LookPath(program)
	if err != nil {
		fmt.Printf("%s is missing, so it is left out.\n\n", program)
	}
	return err == nil
}

func start(name, address, core string, args ...string) *process {
	p := &process{name: name, address: address, cmd: exec.Command("taskset", append([]string{"-c", core}, args...)...)}
	output := must(os.CreateTemp(workDir, "output"))
	defer output.Close()
	p.cmd.Stdout, p.cmd.Stderr = output, output
	p.cmd.Env = append(os.Environ(), "XDG_DATA_HOME="+workDir, "XDG_CONFIG_HOME="+workDir)
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // so that its workers can be stopped with it
	check(p.cmd.Start())
	startedLock.Lock()
	started = append(started, p)
	startedLock.Unlock()
	for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(20 * time.Millisecond) {
		if conn, err := net.Dial("tcp", address); err == nil {
			check(conn.Close())
			return p
		} else if time.Now().After(deadline) {
			check(fmt.Errorf("%s did not start: %s", name, must(os.ReadFile(output.Name()))))
		}
	}
}

func (p *process) signal(s syscall.Signal) { check(p.cmd.Process.Signal(s)) }

// signalGroup reaches its workers too.
func (p *process) signalGroup(s syscall.Signal) { _ = syscall.Kill(-p.cmd.Process.Pid, s) } // they may have exited

func (p *process) wait() { _ = p.cmd.Wait() } // its status may be a signal

func (p *process) stop() {
	p.stopped.Do(func() {
		p.signalGroup(syscall.SIGKILL)
		p.wait()
	})
}

func stopAll() {
	startedLock.Lock()
	defer startedLock.Unlock()
	for _, p := range started {
		p.stop()
	}
	started = nil
}

// cpu is the time that all of the process's threads have run, in the kernel too.
func (p *process) cpu() (total time.Duration) {
	for _, file := range must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", p.cmd.Process.Pid))) {
		if content, err := os.ReadFile(file); err == nil { // a thread may have just ended
			total += time.Duration(must(strconv.ParseInt(strings.Fields(string(content))[0], 10, 64)))
		}
	}
	return total
}

// mebibytes reads VmRSS, or VmHWM for its peak.
func (p *process) mebibytes(field string) float64 {
	status := must(os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid)))
	return must(strconv.ParseFloat(string(regexp.MustCompile(field + `:\s*(\d+)`).FindSubmatch(status)[1]), 64)) / 1024
}

func caddyfile(admin, sites string, globals ...string) string {
	return fmt.Sprintf("{\nadmin %s\npersist_config off\nauto_https off\ndefault_bind 127.0.0.1\n%s\n}\n%s\n", admin, strings.Join(globals, "\n"), sites)
}

func port(address string) string { return address[strings.LastIndex(address, ":"):] }

// startCaddy serves one site with the given directives.
func startCaddy(name, directives string, globals ...string) *process {
	address, admin := mock.FreeAddress(), mock.FreeAddress()
	binary := *caddy
	if *baseline != "" && !strings.HasPrefix(name, ours) {
		name, binary, directives = "baseline", *baseline, strings.ReplaceAll(directives, stock, ours)
	}
	config := writeFile("Caddyfile", caddyfile(admin, port(address)+" {\n"+directives+"\n}", globals...))
	p := start(name, address, proxyCore, binary, "run", "--adapter", "caddyfile", "--config", config)
	p.admin = admin
	return p
}

func startNginx(name, address, core, http string) *process {
	config := writeFile("nginx", fmt.Sprintf(`daemon off; master_process off; error_log /dev/null crit; pid %[1]s/nginx%[2]s.pid;
worker_rlimit_nofile 16384; events { worker_connections 8192; }
http { access_log off; keepalive_requests 100000000; client_body_temp_path %[1]s; proxy_temp_path %[1]s;
fastcgi_temp_path %[1]s; uwsgi_temp_path %[1]s; scgi_temp_path %[1]s;
%[3]s
}`, workDir, port(address), http))
	return start(name, address, core, "nginx", "-e", "/dev/null", "-c", config)
}

const nginxProxyPass = `proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection "";
proxy_set_header Host $host; proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;`

func startNginxProxy(upstream, location string) *process {
	address := mock.FreeAddress()
	return startNginx("nginx", address, proxyCore, fmt.Sprintf(`upstream pool { %s keepalive 1024; keepalive_requests 100000000; }
server { listen %s backlog=4096; location / { %s } }`, upstream, address, location))
}

func startHAProxy(backend string) *process {
	address := mock.FreeAddress()
	config := writeFile("haproxy", fmt.Sprintf(`global
	maxconn 9000
	nbthread 1
defaults
	mode http
	timeout client 30s
	timeout server 30s
	timeout connect 3s
listen pool
	bind %s
	option forwardfor
	http-reuse always
%s
`, address, backend))
	return start("HAProxy", address, proxyCore, "haproxy", "-db", "-f", config)
}

// startTraefik takes the TOML of its dynamic config, which must define the router's service, "pool".
func startTraefik(dynamic string, flags ...string) *process {
	address := mock.FreeAddress()
	config := writeFile("traefik*.toml", "[http.routers.all]\nrule = \"PathPrefix(`/`)\"\nservice = \"pool\"\n"+dynamic)
	return start("Traefik", address, proxyCore, append([]string{
		"traefik", "--global.checkNewVersion=false", "--global.sendAnonymousUsage=false",
		"--entryPoints.web.address=" + address, "--providers.file.filename=" + config,
	}, flags...)...)
}

// each joins one copy of format for each item.
func each(format string, items []string) (joined string) {
	for i, item := range items {
		joined += strings.NewReplacer("$item", item, "$n", strconv.Itoa(i)).Replace(format)
	}
	return joined
}
