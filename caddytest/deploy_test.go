package caddytest

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// runApp is a server process, which is killed without ceremony.
func runApp(address string) {
	http.HandleFunc("/ws", mock.EchoWebSocket)
	http.HandleFunc("/health", answers(200, ""))
	status, version := 200, os.Getenv("VERSION")
	if version == "broken" {
		status = 500
	}
	http.HandleFunc("/", after(20*time.Millisecond, answers(status, version)))
	check(http.ListenAndServe(address, nil))
}

type app struct {
	t       *testing.T
	address string
	process atomic.Pointer[exec.Cmd]
}

func startApp(t *testing.T, version string) *app {
	a := &app{t: t, address: mock.FreeAddress()}
	t.Cleanup(a.stop)
	a.restart(version)
	return a
}

func (a *app) stop() {
	if process := a.process.Swap(nil); process != nil {
		check(process.Process.Kill())
		_ = process.Wait()
	}
}

func (a *app) restart(version string) {
	a.stop()
	process := command(a.t, "app", a.address)
	process.Env = append(process.Env, "VERSION="+version)
	check(process.Start())
	a.process.Store(process)
	eventually(a.t, "the app listens", func() bool {
		conn, err := net.Dial("tcp", a.address)
		return err == nil && conn.Close() == nil
	})
}

func TestRollingDeployFailsNoRequest(t *testing.T) {
	t.Parallel()
	apps := make(map[string]*app)
	var addresses []string
	for range 3 {
		a := startApp(t, "v1")
		apps[a.address], addresses = a, append(addresses, a.address)
	}
	c := startCaddy(t, "resilient_proxy %s %s %s {\nhealth_check connect\nhealth_interval 200ms\n}", addresses[0], addresses[1], addresses[2])

	restarter := newUpstream(t, "restarter").does(func(_ http.ResponseWriter, r *http.Request) { apps[r.URL.RawQuery].restart("v2") })
	ctx, cancel := context.WithCancel(t.Context())
	var chatters sync.WaitGroup
	for range 6 {
		chatters.Go(func() { chat(ctx, c) })
	}
	made := underLoad(t, func(n int) reply { return c.do([]string{"GET", "POST"}[n%2], "/", "") }, func() {
		if output, err := c.rollingDeploy(restarter, "60s", addresses...); err != nil {
			t.Errorf("%v\n%s", err, output)
		}
	})
	cancel()
	chatters.Wait()
	t.Log(made, "requests")
	equal(t, "requests on the new version", c.tally(20)["v2"], 20)
}

// chat keeps a WebSocket open, and comes back whenever it is told, in good order, to go away.
func chat(ctx context.Context, c *instance) {
	for ctx.Err() == nil {
		s, err := c.dialSocket()
		for err == nil && ctx.Err() == nil {
			// A write can lose the race with the close frame, which the read then finds.
			_ = s.Write(s.ctx, websocket.MessageText, []byte("hello"))
			_, err = s.read()
		}
		if err != nil && websocket.CloseStatus(err) != websocket.StatusGoingAway {
			c.t.Error("a WebSocket failed:", err)
			return
		}
	}
}

func TestRollingDeployStopsAtABuildThatFailsItsChecks(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s {\nhealth_uri /health\nhealth_interval 1h\nhealth_fails 3\n}", a, b)
	eventually(t, "A has passed a probe", func() bool { return a.probes.Load() == 1 })
	restarter := newUpstream(t, "restarter").does(func(http.ResponseWriter, *http.Request) { a.on("/health", answers(500, "")) })
	output, err := c.rollingDeploy(restarter, "1s", a.address, b.address)
	contains(t, fmt.Sprint(output, err), "not resumed after 1s: http: status 500", "exit status 2")
	equal(t, "restarts", restarter.count(), 1)
	equal(t, "states", c.state(a).State+" "+c.state(b).State, "drained healthy")

	resuming := later(func() reply { return c.api("POST", "/resume?wait=15s&upstream="+a.address) })
	a.awaitProbes(2)
	equal(t, "requests at B", c.tally(20)["B"], 20)
	a.on("/health", nil)
	receive(t, resuming).expect(t, 200)
	equal(t, "state", c.state(a).State, "healthy")
}

func TestResumeWithoutChecksWaitsForAConnect(t *testing.T) {
	t.Parallel()
	a := inline.dead(t, "A")
	c := startCaddy(t, "resilient_proxy %s {\nfail_duration 1h\n}", a)
	c.get("/").expect(t, 502)
	c.api("POST", "/drain?upstream="+a.address)
	c.api("POST", "/resume?wait=300ms&upstream="+a.address).expect(t, 504, "connection refused", `"drained":true`)
	resuming := later(func() reply { return c.api("POST", "/resume?wait=15s&upstream="+a.address) })
	a.start()
	receive(t, resuming).expect(t, 200)
	c.get("/").expect(t, 200)
}

func TestLaterCommandWinsOverOneThatIsWaiting(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").does(hangs)
	c := startCaddy(t, "resilient_proxy %s {\nhealth_uri /health\nhealth_interval 1h\n}", a)
	c.dial(plainGET)
	eventually(t, "A has the request", func() bool { return a.count() == 1 })
	for _, drain := range []func() reply{
		func() reply { return c.api("POST", "/drain?wait=15s&upstream="+a.address) },
		func() reply {
			_, stderr, code := c.cli("drain", a.address, "--wait", "15s")
			return reply{status: map[int]int{1: 409}[code], body: stderr}
		},
	} {
		draining := later(drain)
		c.awaitState(a, "draining")
		c.api("POST", "/resume?upstream="+a.address).expect(t, 200)
		receive(t, draining).expect(t, 409, "resumed while draining")
		equal(t, "state", c.state(a).State, "healthy")
	}

	c.api("POST", "/drain?upstream="+a.address)
	a.on("/health", answers(500, ""))
	resuming := later(func() reply { return c.api("POST", "/resume?wait=15s&upstream="+a.address) })
	a.awaitProbes(3)
	c.api("POST", "/drain?upstream="+a.address)
	a.on("/health", nil)
	receive(t, resuming).expect(t, 409, "drained again")
	equal(t, "state", c.state(a).State, "draining")
}

// rollingDeploy runs the example. Its restart command is a request to restarter, so that the test owns every process.
func (c *instance) rollingDeploy(restarter *upstream, wait string, addresses ...string) (string, error) {
	hook := writeFile(c.t, "restart", fmt.Sprintf("#!/bin/sh\nexec %s -fsS \"http://%s/?$1\"\n", needs(c.t, "curl"), restarter))
	check(os.Chmod(hook, 0o700))
	deploy := exec.Command("sh", append([]string{"../examples/rolling-deploy.sh", hook}, addresses...)...)
	deploy.Env = command(c.t, "caddy").Env
	deploy.Env = append(deploy.Env, "CADDY="+must(os.Executable()), "CADDY_ADMIN="+c.admin, "WAIT="+wait)
	output, err := deploy.CombinedOutput()
	return string(output), err
}
