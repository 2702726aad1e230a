package caddytest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

func TestAPIRefusesWhatIsWrong(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := startCaddy(t, "resilient_proxy %s {\nname api\n}", a)
	for _, test := range []struct {
		method, path string
		status       int
		text         string
	}{
		{"POST", "/", 405, "GET"},
		{"DELETE", "/pools/api", 405, "GET"},
		{"GET", "/drain?upstream=" + a.address, 405, "POST"},
		{"GET", "/pools/api/resume", 405, "POST"},
		{"POST", "/drain", 400, "upstream"},
		{"POST", "/drain?upstream=" + a.address + "&wait=soon", 400, "wait"},
		{"POST", "/drain?upstream=" + a.address + "&wait=-1s", 400, "wait"},
		{"POST", "/drain?upstream=" + a.address + "&pool=api", 400, "pool"},
		{"POST", "/drain?upstream=127.0.0.1:1", 404, "127.0.0.1:1"},
		{"POST", "/pools/other/drain?upstream=" + a.address, 404, "other"},
		{"POST", "/drain?backend=default", 400, "backend"},
		{"POST", "/pools/api/drain?backend=default&upstream=" + a.address, 400, "either"},
		{"GET", "/pools/api/switch?backend=default", 405, "POST"},
		{"POST", "/pools/api/switch", 400, "backend"},
		{"POST", "/pools/api/switch?reset=true&over=1m", 400, "over"},
		{"POST", "/pools/api/switch?backend=default&over=soon", 400, "over"},
		{"POST", "/pools/api/switch?backend=other", 404, "other"},
		{"GET", "/pools/other", 404, "other"},
		{"GET", "/pools/other/ready", 404, "other"},
		{"GET", "/nothing", 404, ""},
	} {
		c.api(test.method, test.path).expect(t, test.status, test.text)
	}
	drain := "http://" + c.admin + "/resilient_proxy/drain?upstream=" + a.address
	c.fetch("POST", drain, "", "Origin: http://elsewhere.test").expect(t, 403)
	c.fetch("POST", drain, "", "Host: elsewhere.test").expect(t, 403)
	equal(t, "state", c.state(a).State, "healthy")
}

func TestDrainWaitsForRequestsAndStreams(t *testing.T) {
	t.Parallel()
	released := make(chan struct{})
	a, b := newUpstream(t, "A").echoing().on("/work", until(released)), newUpstream(t, "B")
	c := startCaddy(t, "resilient_proxy %s %s {\nname api\nlb_policy first\n}\nresilient_proxy /solo %[1]s {\nname solo\n}", a, b)
	s, working := c.socket(), later(func() reply { return c.get("/work") })
	eventually(t, "A has the request", func() bool { return a.count() == 2 })

	c.api("POST", "/pools/api/drain?upstream=http://"+a.address+"&wait=50ms").expect(t, 504, `"in_flight":1`)
	s.expectGoingAway(t)
	equal(t, "state", c.state(a).State, "draining")
	c.get("/").expect(t, 200, "B")
	c.get("/solo").expect(t, 200, "A")
	c.api("GET", "/pools/solo/ready").expect(t, 200)

	waiting := later(func() reply { return c.api("POST", "/drain?upstream="+a.address+"&wait=15s") })
	eventually(t, "the other pool cannot serve", func() bool { return c.api("GET", "/pools/solo/ready").status == 503 })
	close(released)
	receive(t, working).expect(t, 200)
	receive(t, waiting).expect(t, 200)
	equal(t, "state", c.state(a).State, "drained")
	eventually(t, "idle connections close", func() bool { return a.open.Load() == 0 })

	c.api("POST", "/resume?upstream="+a.address).expect(t, 200)
	c.get("/").expect(t, 200, "A")
}

// succeeds is cli for a command that should, and returns all that it printed.
func (c *instance) succeeds(args string) string {
	c.t.Helper()
	return c.exits(0, args)
}

func (c *instance) exits(want int, args string) string {
	c.t.Helper()
	stdout, stderr, code := c.cli(strings.Fields(args)...)
	if code != want {
		c.t.Errorf("%s: exit code %d, want %d\n%s%s", args, code, want, stdout, stderr)
	}
	return stdout + stderr
}

// cli runs caddy resilient-proxy, and returns its output, its errors and its exit code.
func (c *instance) cli(args ...string) (stdout, stderr string, code int) {
	var out, errs strings.Builder
	cmd := command(c.t, "caddy", append([]string{"resilient-proxy"}, args...)...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, "CADDY_ADMIN="+c.admin), &out, &errs
	if exit, ok := errors.AsType[*exec.ExitError](cmd.Run()); ok {
		code = exit.ExitCode()
	}
	return out.String(), errs.String(), code
}

func TestCommand(t *testing.T) {
	t.Parallel()
	a, hostile := newUpstream(t, "A").does(hangs), scripted(t, says("\x1b[2J\tnonsense\r\n"))
	c := startCaddy(t, "resilient_proxy /bad %s {\nname bad\n}\nresilient_proxy %s {\nname api\n}", hostile, a)
	c.get("/bad").expect(t, 502)
	conn, _ := c.dial(plainGET)
	eventually(t, "A has the request", func() bool { return a.count() == 1 })

	table, _, _ := c.cli("status", "--address", c.admin)
	rows := strings.Split(table, "\n")
	equal(t, "the results", strings.Join(strings.Fields(rows[2]), " "), "bad "+c.address+" /bad 0 0 1 0")
	rows = rows[4:]
	equal(t, "the state's column", strings.Index(rows[1], "healthy"), strings.Index(rows[0], "STATE"))
	contains(t, rows[2], "1 of 1", "bad_response")
	equal(t, "control characters", strings.ContainsAny(table, "\x1b\t"), false)

	text, _, _ := c.cli("status", "api", "--json", "--config", writeFile(t, "Caddyfile", c.caddyfile("respond ok")))
	var pools []poolState
	check(json.Unmarshal([]byte(text), &pools))
	equal(t, "in flight", pools[0].upstream(a.address).InFlight, 1)

	for _, test := range []struct {
		args, text string
		code       int
	}{
		{"drain " + a.address, "draining, with 1 in flight", 0},
		{"drain " + a.address + " --wait 300ms", "waiting for 1 in flight", 2},
		{"drain 127.0.0.1:1", "unknown upstream", 1},
		{"drain " + a.address + " --pool other", "unknown pool", 1},
		{"drain", "expected either an upstream's address", 1},
		{"drain --backend default", "--pool", 1},
		{"drain --pool api --backend other", "unknown backend", 1},
		{"switch api", "expected either a backend", 1},
		{"switch api default --reset", "expected either a backend", 1},
		{"switch api other", "unknown backend", 1},
		{"switch api default --over -1s", "expected a duration", 1},
		{"drian " + a.address, "unknown command", 1},
		{"status --address 127.0.0.1:1", "refused", 1},
		{"resume " + a.address + " --wait 5s --json", `"pools":["api"]`, 0},
	} {
		stdout, stderr, code := c.cli(strings.Fields(test.args)...)
		equal(t, "exit code of "+test.args, code, test.code)
		contains(t, stdout+stderr, test.text)
	}
	check(conn.Close())
	stdout, _, code := c.cli("drain", a.address, "--wait", "15s")
	equal(t, "result", fmt.Sprint(stdout, code), a.address+": drained\n0")
}

func init() { caddy.RegisterModule(printEvent{}) }

type printEvent struct{}

func (printEvent) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "events.handlers.print", New: func() caddy.Module { return new(printEvent) }}
}

func (printEvent) UnmarshalCaddyfile(*caddyfile.Dispenser) error { return nil }

func (printEvent) Handle(_ context.Context, e caddy.Event) error {
	if host, ok := e.Data["host"]; ok {
		fmt.Fprintf(os.Stderr, "event %s %v %s\n", e.Name(), host, e.Origin().CaddyModule().ID)
	}
	return nil
}

func TestEachChangeIsOneEventAndOneLogLine(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := newCaddy(t)
	c.globals = "events {\non * print\n}"
	c.start("resilient_proxy %s {\nhealth_uri /health\n%s}", a, often)
	c.awaitState(a.on("/health", answers(500, "")), "unhealthy")
	a.awaitProbes(3)
	c.awaitState(a.on("/health", nil), "healthy")
	c.api("POST", "/drain?upstream="+a.address)
	c.awaitLog("event drained " + a.address + " http.handlers.resilient_proxy")
	equal(t, "events", fmt.Sprint(regexp.MustCompile(`event \w+`).FindAllString(c.log.String(), -1)), "[event unhealthy event healthy event drained]")
	equal(t, "log lines", strings.Count(c.log.String(), "upstream state changed"), 3)
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	a, b := newUpstream(t, "A").does(answers(503, "")).on("/slow", hangs), newUpstream(t, "B")
	c := startCaddy(t, "resilient_proxy %s %s {\nname api\nlb_policy first\nretry_on 503\nhedge 1s\n}", a, b)
	c.get("/")
	c.do("POST", "/", "")
	c.get("/slow")
	for name, want := range map[string]float64{
		`requests_total{pool="api"}`:                    3,
		`attempts_total{outcome="5xx"`:                  2,
		`attempts_total{outcome="2xx"`:                  2,
		`attempts_total{outcome="overtaken"`:            1,
		`latency_seconds_count`:                         4,
		`retries_total{cause="503"`:                     1,
		`retries_denied_total.*reason="unsafe_request"`: 1,
		`hedges_total`:                                  1,
		`hedges_won_total`:                              1,
		`upstream_state.*state="healthy"`:               2,
		`in_flight`:                                     0,
		`held_requests`:                                 0,
		`failing_open`:                                  0,
		`ready`:                                         1,
	} {
		equal(t, name, c.metric("caddy_resilient_proxy_"+name), want)
	}
}

func TestNoHeaderValueOrQueryIsShown(t *testing.T) {
	forEach(t, plainHTTP1, func(t *testing.T, tr transport) {
		const ok = "HTTP/1.1 200 OK\r\n"
		c := startCaddy(t, "respond ok")
		for _, response := range []string{
			ok + "Set-Cookie: id=hunter2\x00\r\n\r\n", ok + "Set-Cookie id=hunter2\r\n\r\n", ok + " id=hunter2\r\n\r\n", "Set-Cookie: id=hunter2\r\n\r\n",
			ok + "Content-Length: hunter2\r\n\r\n", ok + "Content-Length: 1\r\nContent-Length: hunter2\r\n\r\n", ok + "Transfer-Encoding: hunter2\r\n\r\n",
			"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: hunter2\r\n\r\n",
			ok + "Transfer-Encoding: chunked\r\n\r\n0\r\nSet-Cookie id=hunter2\r\n\r\n",
		} {
			a := scripted(t, says(response))
			c.reload("resilient_proxy %s {\n%s\n}", a, tr)
			c.get("/bad")
			eventually(t, "there is an error", func() bool { return c.state(a).LastError != "" })
			equal(t, "the API has it, after "+response, strings.Contains(c.api("GET", "/pools").body, "hunter2"), false)
		}
		for _, response := range []string{"nonsense\r\n", "HTTP/1.1 302 Found\r\nLocation: /%zz?hunter2\r\n\r\n", "HTTP/1.1 302 Found\r\nLocation: /bad?hunter2\r\nConnection: close\r\n\r\n"} {
			a := scripted(t, says(response))
			c.reload("resilient_proxy %s {\nhealth_uri /bad?token=hunter2\nhealth_follow_redirects\n%s\n}", a, tr)
			c.awaitState(a, "unhealthy")
			equal(t, "the API has it, after "+response, strings.Contains(c.api("GET", "/pools").body, "hunter2"), false)
		}
		equal(t, "the log has it", strings.Contains(c.log.String(), "hunter2"), false)
	})
}
