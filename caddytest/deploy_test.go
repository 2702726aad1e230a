package caddytest

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// runApp is a server process, which is killed without ceremony.
func runApp(address string) {
	http.HandleFunc("/ws", mock.EchoWebSocket)
	http.HandleFunc("/", after(20*time.Millisecond, answers(200, os.Getenv("VERSION"))))
	check(http.ListenAndServe(address, nil))
}

func TestRollingDeployFailsNoRequest(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	apps := make(map[string]*exec.Cmd)
	stop := func(address string) {
		if app := apps[address]; app != nil {
			check(app.Process.Kill())
			_ = app.Wait()
		}
	}
	restart := func(address, version string) {
		mu.Lock()
		defer mu.Unlock()
		stop(address)
		app := command(t, "app", address)
		app.Env, apps[address] = append(app.Env, "VERSION="+version), app
		check(app.Start())
		eventually(t, "the app listens", func() bool {
			conn, err := net.Dial("tcp", address)
			return err == nil && conn.Close() == nil
		})
	}
	addresses := []string{mock.FreeAddress(), mock.FreeAddress(), mock.FreeAddress()}
	for _, address := range addresses {
		restart(address, "v1")
		defer stop(address)
	}
	c := startCaddy(t, "resilient_proxy %s %s %s {\nhealth_check connect\nhealth_interval 200ms\n}", addresses[0], addresses[1], addresses[2])

	// The script's restart command asks this test to do it, so that the test owns every process.
	restarter := newUpstream(t, "restarter").does(func(_ http.ResponseWriter, r *http.Request) { restart(r.URL.RawQuery, "v2") })
	hook := writeFile(t, "restart", fmt.Sprintf("#!/bin/sh\nexec %s -fsS \"http://%s/?$1\"\n", needs(t, "curl"), restarter))
	check(os.Chmod(hook, 0o700))
	deploy := exec.Command("sh", append([]string{"../examples/rolling-deploy.sh", hook}, addresses...)...)
	deploy.Env = command(t, "caddy").Env
	deploy.Env = append(deploy.Env, "CADDY="+must(os.Executable()), "CADDY_ADMIN="+c.admin)

	ctx, cancel := context.WithCancel(t.Context())
	var chatters sync.WaitGroup
	for range 6 {
		chatters.Go(func() { chat(ctx, c) })
	}
	made := underLoad(t, func(n int) reply { return c.do([]string{"GET", "POST"}[n%2], "/", "") }, func() {
		if output, err := deploy.CombinedOutput(); err != nil {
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
