package caddytest

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

const often = "health_interval 50ms\n"

func TestProbesWorkOnEveryTransport(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		a := tr.dead(t, "A")
		c := startCaddy(t, "respond ok")
		for _, check := range []string{"health_check connect", "health_check tls", "health_uri /health"} {
			if check == "health_check tls" && !tr.tls {
				continue
			}
			a.stop()
			c.reload("resilient_proxy %s {\n%s\n%s%s\n}", a, check, often, tr)
			c.awaitState(a, "unhealthy")
			contains(t, c.state(a).Reason, "connect: connection refused")
			c.get("/").expectError(t, 503, "destination_unavailable")
			a.start()
			c.awaitState(a, "healthy")
		}
		equal(t, "requests other than probes", a.count(), 0)
	})
}

func TestTLSCheckCompletesAHandshake(t *testing.T) {
	t.Parallel()
	plain, untrusted := newUpstream(t, "plain"), overTLS.upstream(t, "untrusted")
	c := startCaddy(t, "resilient_proxy https://%s https://%s {\nhealth_check tls\n}", plain, untrusted)
	c.awaitState(plain, "unhealthy")
	c.awaitState(untrusted, "unhealthy")
	contains(t, c.state(untrusted).Reason, "certificate")
}

func TestStockProbeOptionsApply(t *testing.T) {
	t.Parallel()
	seen := make(chan string, 1000)
	a, side := newUpstream(t, "A"), newUpstream(t, "side")
	side.on("/health", func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, "/ready?deep=1", http.StatusTemporaryRedirect)
	})
	side.on("/ready", func(w http.ResponseWriter, r *http.Request) {
		seen <- fmt.Sprint(r.Method, " ", r.URL, " ", r.Host, " ", r.Header.Get("X-For"), " ", string(must(io.ReadAll(r.Body))))
		answers(202, "all is well")(w, r)
	})
	const config = `resilient_proxy %s {
		health_uri /health
		%s
		health_method POST
		health_request_body {"a":1}
		health_headers {
			Host inside.test
			X-For {http.reverse_proxy.active.target_upstream}
		}
		health_follow_redirects
		health_status %s
		health_body %s
	}`
	c := startCaddy(t, config, a, "health_port "+portOf(side.address), "202", "well$")
	equal(t, "probe", receive(t, seen), "POST /ready?deep=1 inside.test "+a.address+` {"a":1}`)
	c.reload(config, a, "health_upstream "+side.address, "2xx", "^well")
	eventually(t, "the body fails", func() bool { return strings.Contains(c.state(a).Reason, "health_body") })
	c.reload(config, a, "health_upstream "+side.address, "200", "well")
	eventually(t, "the status fails", func() bool { return c.state(a).Reason == "http: status 202" })
	equal(t, "probes at A", a.probes.Load(), 0)
}

func TestHealthSchemeLetsProbesDiffer(t *testing.T) {
	t.Parallel()
	a, side := overTLS.upstream(t, "A"), newUpstream(t, "side")
	c := startCaddy(t, "resilient_proxy %s {\nhealth_uri /health\nhealth_port %s\nhealth_scheme http\n%s%s\n}", a, portOf(side.address), often, overTLS)
	side.awaitProbes(2)
	c.get("/").expect(t, 200, "A")
}

func TestProbeResultsCountConsecutively(t *testing.T) {
	t.Parallel()
	var n atomic.Int64
	alternates := func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(200 + 300*int(n.Add(1)%2)) }
	a := newUpstream(t, "A").on("/health", alternates)
	c := startCaddy(t, "resilient_proxy %s {\nhealth_uri /health\nhealth_fails 3\nhealth_passes 2\n%s}", a, often)
	a.awaitProbes(12)
	equal(t, "changes of state", strings.Count(c.log.String(), "state changed"), 0)
	a.on("/health", answers(500, ""))
	c.awaitState(a, "unhealthy")
	a.on("/health", alternates).awaitProbes(12)
	equal(t, "changes of state", strings.Count(c.log.String(), "state changed"), 1)
}

func TestFailOpenIsTheLastResort(t *testing.T) {
	t.Parallel()
	a, backup := newUpstream(t, "A").on("/health", answers(500, "")), newUpstream(t, "backup")
	dead := inline.dead(t, "dead")
	c := startCaddy(t, "resilient_proxy %s %s {\nbackup %s\nhealth_uri /health\nfail_open\n%s}", dead, a, backup, often)
	c.awaitState(a, "unhealthy")
	c.awaitState(dead, "unhealthy")
	equal(t, "requests at the backup", c.tally(10)["backup"], 10)
	equal(t, "failing open", c.pools()[0].FailingOpen, false)

	backup.on("/health", answers(500, ""))
	c.awaitState(backup, "unhealthy")
	equal(t, "requests at A", c.tally(50)["A"], 50)
	between(t, "attempts at the dead one", c.state(dead).Attempts, 1, 5)
	equal(t, "failing open", c.pools()[0].FailingOpen, true)
	c.api("GET", "/pools/"+c.pools()[0].Name+"/ready").expect(t, 200)
	c.awaitLog(`"state":"failing_open"`)
}

func TestFailOpenPercentSpreadsTheLoad(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s %s {\nlb_policy round_robin\nhealth_uri /health\nfail_open 50%%\n%s}", a.on("/health", answers(500, "")), b, d, often)
	c.awaitState(a, "unhealthy")
	equal(t, "requests at A with two of three healthy", c.tally(30)["A"], 0)
	c.awaitState(b.on("/health", answers(500, "")), "unhealthy")
	equal(t, "requests at A with one of three healthy", c.tally(30)["A"], 10)
}

func TestFailOpenNeverOverridesADeliberateNo(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").on("/health", answers(500, "")).on("/ready", answers(503, ""))
	c := startCaddy(t, "resilient_proxy %s {\nhealth_uri /health\nready_uri /ready\nready_interval 50ms\nready_header\nfail_open\nhold 100ms\n}", a)
	c.get("/").expectError(t, 503, "destination_unavailable")
	c.awaitState(a.on("/ready", answers(404, "")), "unhealthy")
	c.get("/").expect(t, 200)

	c.api("POST", "/drain?upstream="+a.address).expect(t, 200)
	c.get("/").expectError(t, 503, "destination_unavailable")
	c.api("POST", "/resume?upstream="+a.address).expect(t, 200)

	a.does(answers(200, "", "Upstream-State: draining"))
	c.get("/").expect(t, 200)
	c.get("/").expectError(t, 503, "destination_unavailable")
}

func TestBrokenHealthEndpointsLoseNoRequestAndFunnelNone(t *testing.T) {
	t.Parallel()
	var broken atomic.Bool
	breaks := func(fault http.HandlerFunc) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if broken.Load() {
				fault(w, r)
			}
		}
	}
	a, b, d := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s %s {\nlb_policy round_robin\nhealth_uri /health\nhealth_timeout 1s\nfail_open\n%s}",
		a.on("/health", breaks(answers(500, ""))), b.on("/health", breaks(answers(500, ""))), d.on("/health", breaks(hangs)), often)
	underLoad(t, func(int) reply { return c.do("POST", "/", "pay") }, func() {
		a.awaitProbes(3)
		broken.Store(true)
		eventually(t, "the pool fails open", func() bool { return c.pools()[0].FailingOpen })
		a.awaitProbes(3)
	})
	between(t, "C's lead over A", d.count()-a.count(), -10, 10)
}

func TestReadinessIsApartFromLiveness(t *testing.T) {
	t.Parallel()
	answered, finished := make(chan struct{}), make(chan struct{})
	a, backup := newUpstream(t, "A").on("/ready", until(answered)).on("/work", until(finished)), newUpstream(t, "backup")
	c := startCaddy(t, "resilient_proxy %s {\nbackup %s\nready_uri /ready\nready_interval 50ms\n}", a, backup)

	working := later(func() reply { return c.get("/work") })
	c.awaitHeld(1) // for the first round, although the backup is ready
	close(answered)
	eventually(t, "A has the request", func() bool { return a.count() == 1 })

	c.awaitState(a.on("/ready", answers(503, "")), "not_ready")
	c.get("/").expect(t, 200, "backup")
	close(finished)
	receive(t, working).expect(t, 200, "released")

	c.awaitState(a.on("/ready", nil), "healthy")
	b := newUpstream(t, "B").on("/ready", hangs)
	c.reload("resilient_proxy %s %s {\nready_uri /ready\n}", a, b)
	equal(t, "requests at A while B has no result", c.tally(20)["A"], 20)
}

func TestUpstreamStateHeader(t *testing.T) {
	t.Parallel()
	a, b := newUpstream(t, "A"), newUpstream(t, "B").does(digests)
	const config = "resilient_proxy %s %s {\nlb_policy first\n%s\n}"
	c := startCaddy(t, config, a, b, "ready_header")
	resume := func() { c.api("POST", "/resume?upstream="+a.address).expect(t, 200) }

	a.does(answers(200, "A", "Upstream-State: draining", "Retry-After: 1"))
	begin := time.Now()
	equal(t, "the header at the client", c.get("/").expect(t, 200, "A").header.Get("Upstream-State"), "")
	equal(t, "reason", c.state(a).Reason, "Upstream-State: draining")
	c.awaitState(a, "healthy")
	equal(t, "waited for Retry-After", time.Since(begin) >= time.Second, true)

	a.does(answers(503, "", "Upstream-State: Refused"))
	body := noise(500 << 10)
	c.do("POST", "/", body).expect(t, 200, digest(body))
	resume()

	a.does(answers(500, "A", "Upstream-State: refused")) // only a 503 can refuse
	c.do("POST", "/", "pay").expect(t, 500, "A")

	a.does(answers(503, "", "Upstream-State: refused"))
	b.does(resets)
	c.do("POST", "/", "pay").expectError(t, 502, "connection_terminated") // it may have run, which A's 503 would hide
	resume()

	c.reload(config, a, b, "ready_header\nready_uri /ready\nready_interval 50ms")
	c.get("/")
	c.awaitState(a, "healthy") // at its next readiness pass

	c.reload(config, a, b, "")
	equal(t, "the header without ready_header", c.do("POST", "/", "pay").expect(t, 503).header.Get("Upstream-State"), "refused")
}

func TestUnixSocketWithAHealthPortServes(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a := inline.dead(t, "A").on("/health", answers(404, ""))
		a.address = "unix/" + socketPath(t)
		side := inline.dead(t, "side")
		c := startCaddy(t, "%s %s {\nhealth_uri /health\nhealth_port %s\n%s}", proxy, a.start(), portOf(side.address), often)
		eventually(t, "there have been two rounds", func() bool {
			return a.conns.Load() >= 2 || strings.Count(c.log.String(), "health check failed") >= 2
		})
		c.get("/").expect(t, 200, "A")
		if proxy == ours {
			side.on("/health", answers(500, "")).start()
			c.awaitState(a, "unhealthy")
		}
	})
}

// forwardProxy is an HTTP proxy, which may allow no CONNECT.
func forwardProxy(t *testing.T, tunnels bool) *upstream {
	return rawUpstream(t, func(conn net.Conn, in *bufio.Reader) {
		req, err := http.ReadRequest(in)
		if err != nil {
			return
		}
		if req.Method == http.MethodConnect && !tunnels {
			says("HTTP/1.1 403 Forbidden\r\n\r\n")(conn)
			return
		}
		target, err := net.Dial("tcp", req.URL.Host)
		if err != nil {
			says("HTTP/1.1 502 Bad Gateway\r\n\r\n")(conn)
			return
		}
		defer target.Close()
		if req.Method == http.MethodConnect {
			says("HTTP/1.1 200 OK\r\n\r\n")(conn)
		} else {
			_ = req.Write(target)
		}
		go func() { _, _ = io.Copy(conn, target) }()
		_, _ = io.Copy(target, in)
	})
}

func TestConnectCheckReachesThroughAForwardProxy(t *testing.T) {
	t.Parallel()
	c := startCaddy(t, "respond ok")
	for _, test := range []struct {
		transport
		tunnels bool
	}{{inline, true}, {inline, false}, {overTLS, true}} {
		a, options := test.dead(t, "A"), test.with("network_proxy url http://"+forwardProxy(t, test.tunnels).address)
		c.reload("resilient_proxy %s {\nhealth_check connect\nheader_up Host {upstream_hostport}\n%s%s\n}", a, often, options)
		c.awaitState(a, "unhealthy")
		contains(t, c.state(a).Reason, "connect: the forward proxy")
		c.awaitState(a.start(), "healthy")
		equal(t, "the check sent a request", a.count() > 0, !test.tunnels)
		c.get("/").expect(t, 200, "A")
	}
	c.reload("resilient_proxy https://%s {\ntransport http {\nnetwork_proxy url http://%s\n}\n}", inline.dead(t, "A"), forwardProxy(t, true))
	c.get("/").expectError(t, 502, "connection_refused")
}
