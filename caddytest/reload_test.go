package caddytest

import (
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func TestVerdictSurvivesAReloadWhileItsProbeHangs(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	const probes = "health_uri /health\nhealth_timeout 1m\n" + often
	c := startCaddy(t, "resilient_proxy %s %s {\n%s}", a.on("/health", answers(500, "")), b, probes)
	c.awaitState(a, "unhealthy")
	since := c.state(a).Since
	a.on("/health", hangs)
	for _, change := range []string{"header_up X-New 1", "name renamed", "to " + d.address, "health_passes 2", "transport http {\ndial_timeout 1s\n}"} {
		c.reload("resilient_proxy %s %s {\n%s%s\n}", a, b, probes, change)
		equal(t, "requests at A after "+change, c.tally(20)["A"], 0)
		equal(t, "since", c.state(a).Since, since)
	}
	c.reload("resilient_proxy /old %[1]s %[2]s {\n%[3]s}\nresilient_proxy %[1]s %[2]s {\n%[3]sname added\n}", a, b, probes)
	equal(t, "requests at A in a new pool", c.tally(20)["A"], 0)
	equal(t, "changes logged", strings.Count(c.log.String(), "state changed"), 1)
}

func TestPoolsThatProbeDifferentlyKeepTheirOwnVerdicts(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").on("/health", answers(500, ""))
	const config = "resilient_proxy /one %[1]s {\nhealth_uri /health\nheader_up X %[2]d\n}\nresilient_proxy /two %[1]s {\nhealth_uri /ready\nheader_up X %[2]d\n}"
	c := startCaddy(t, config, a, 0)
	eventually(t, "the first pool sees the failure", func() bool { return c.get("/one").status == 503 })
	a.on("/health", hangs)
	c.reload(config, a, 1)
	c.get("/one").expect(t, 503)
	c.get("/two").expect(t, 200)
}

func TestReloadKeepsConnectionsCountersEjectionAndDrains(t *testing.T) {
	t.Parallel()
	a, b, dead := newUpstream(t, "A"), newUpstream(t, "B"), inline.dead(t, "dead")
	c := startCaddy(t, "resilient_proxy %s %s %s {\nlb_policy first\n}", dead, b, a)
	c.api("POST", "/drain?upstream="+b.address).expect(t, 200)
	c.get("/").expect(t, 200, "A")
	name := c.pools()[0].Name

	c.reload("resilient_proxy %s %s %s {\nlb_policy first\nheader_up X 1\n}\nresilient_proxy /other %[1]s", b, dead, a)
	c.get("/").expect(t, 200, "A")
	c.get("/other").expectError(t, 503, "destination_unavailable")
	equal(t, "connections to A", a.conns.Load(), 1)
	equal(t, "attempts at A", c.metric(fmt.Sprintf(`caddy_resilient_proxy_attempts_total{outcome="2xx",pool=%q,upstream=%q`, name, a.address)), 2)
	equal(t, "ejected", c.metric(`caddy_resilient_proxy_upstream_state.*state="ejected"`), 1)

	c.reload("resilient_proxy %s", a)
	equal(t, "series of an upstream that has gone", c.metric(`caddy_resilient_proxy.*upstream="`+dead.address), -1)
	c.reload("resilient_proxy %s %s {\nlb_policy first\n}", b, a)
	c.get("/").expect(t, 200, "B")
	c.reload("respond ok")
	eventually(t, "idle connections close", func() bool { return a.open.Load()+b.open.Load() == 0 })
	equal(t, "pools", c.api("GET", "/pools").body, "[]\n")
}

func TestWebSocketOutlivesReloadsUntilItsUpstreamIsRemoved(t *testing.T) {
	forEach(t, []transport{inline, overTLS}, func(t *testing.T, tr transport) {
		a, b := tr.upstream(t, "A").echoing(), tr.upstream(t, "B")
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		s := c.socket()
		c.reload("resilient_proxy %s %s {\nhealth_check connect\nstream_close_delay 1s\n%s\n}", b, a, tr)
		s.expectEcho(t, "after a reload")
		equal(t, "streams", c.state(a).Streams, 1)

		begin := time.Now()
		c.reload("resilient_proxy %s {\n%s\n}", b, tr)
		s.expectGoingAway(t)
		equal(t, "waited for stream_close_delay", time.Since(begin) >= time.Second, true)
	})
}

func TestHeldRequestFindsTheUpstreamThatAReloadAdds(t *testing.T) {
	t.Parallel()
	c := startCaddy(t, "respond ok")
	for _, probe := range []string{"", "health_check connect"} {
		c.reload("resilient_proxy %s {\nname api\nlb_try_duration 15s\n%s\n}", inline.dead(t, "A"), probe)
		waiting := later(func() reply { return c.do("POST", "/", "pay") })
		c.awaitHeld(1)
		c.reload("resilient_proxy %s {\nname api\n}", newUpstream(t, "B").does(digests))
		receive(t, waiting).expect(t, 200, digest("pay"))
	}
}

// rejections are configs that fail at each stage, once their resilient_proxy handler has been provisioned.
func (c *instance) rejections(site string) []string {
	occupied := must(net.Listen("tcp", mock.FreeAddress()))
	c.t.Cleanup(func() { _ = occupied.Close() })
	config := c.caddyfile("%s", site)
	return []string{
		c.caddyfile("route {\n%s\nresilient_proxy :1 {\ntransport http {\ntls_client_auth absent absent\n}\n}\n}", site),
		config + ":" + portOf(occupied.Addr().String()) + " {\nrespond taken\n}",
	}
}

func TestValidateAndRejectedReloadsChangeNothing(t *testing.T) {
	t.Parallel()
	a, b := newUpstream(t, "A").echoing(), newUpstream(t, "B")
	c := startCaddy(t, "resilient_proxy %s {\nname api\nhealth_uri /health\n%s}", a, often)
	s, site := c.socket(), fmt.Sprintf("resilient_proxy %s {\nname api\nhealth_uri /health\nready_uri /ready\n}", b)
	check(command(t, "caddy", "validate", "--config", writeFile(t, "Caddyfile", c.caddyfile("%s", site))).Run())
	for _, config := range c.rejections(site) {
		c.load("text/caddyfile", config).expectRejection(t)
	}
	a.awaitProbes(3)
	equal(t, "connections to B", b.conns.Load(), 0)
	equal(t, "states", c.state(a).State+" "+c.state(b).State, "healthy absent")
	s.expectEcho(t, "still here")
}

// expectRejection allows for Caddy sending 200 with the adapter's warnings before it knows of the error.
func (r reply) expectRejection(t *testing.T) {
	t.Helper()
	contains(t, r.body, `"error"`)
}

func TestPoolNames(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := newCaddy(t)
	c.sites = fmt.Sprintf(":%s, :%s {\nresilient_proxy %s {\nname shared\n}\n}", portOf(mock.FreeAddress()), portOf(mock.FreeAddress()), a)
	c.start("resilient_proxy /a %[1]s\nresilient_proxy /b %[1]s {\nhedge\n}\nresilient_proxy /c unix//run/app.sock\nresilient_proxy /d :1 {\nname %[1]s-2\n}", a)
	var names []string
	for _, p := range c.pools() {
		names = append(names, p.Name)
		c.api("GET", "/pools/"+p.Name).expect(t, 200)
	}
	equal(t, "names", fmt.Sprint(names), fmt.Sprintf("[%[1]s %[1]s-2 %[1]s-3 shared unix-run-app.sock]", a))
	contains(t, c.load("text/caddyfile", c.caddyfile("resilient_proxy :1 {\nname shared\n}")).body, `name \"shared\" is used by two handlers`)
}

// footprint is what must not grow with reloads.
type footprint struct{ goroutines, descriptors, heapKiB int }

func (c *instance) footprint() footprint {
	c.debug("heap?gc=1") // twice, for sync.Pool and finalizers
	heap := regexp.MustCompile(`# HeapAlloc = (\d+)`).FindStringSubmatch(c.debug("heap?gc=1&debug=1"))
	return footprint{len(c.goroutines()), int(c.metric("process_open_fds")), must(strconv.Atoi(heap[1])) >> 10}
}

func (c *instance) awaitFootprint(baseline footprint) {
	c.t.Helper()
	c.client.CloseIdleConnections()
	var now footprint
	defer func() { c.t.Logf("footprint: %+v, from %+v", now, baseline) }()
	eventually(c.t, "the footprint is back at its baseline", func() bool {
		now = c.footprint()
		return now.goroutines <= baseline.goroutines+5 && now.descriptors <= baseline.descriptors+12 && now.heapKiB <= baseline.heapKiB+2048
	})
}

func TestManyReloadsUnderLoadLeaveNothingBehind(t *testing.T) {
	t.Parallel()
	var accepted sync.Map
	notes := func(w http.ResponseWriter, r *http.Request) {
		accepted.Store(r.URL.Path, true)
		answers(200, "")(w, r)
	}
	dns := newDNS(t)
	a, b, d := newUpstream(t, "A").does(notes), newUpstream(t, "B").does(notes), newUpstream(t, "C").does(notes)
	dns.Set("app.test.", srv(1, 1, d))
	site := func(n int) string {
		return fmt.Sprintf("resilient_proxy %s %s {\nhealth_uri /health\nhealth_interval 100ms\nfail_open\nheader_up X %d\nbackend found {\n%s}\n%s\n}",
			a, []string{"", b.address, mock.FreeAddress()}[n%3], n, dynamic(dns, "srv app.test."), []transport{inline, netHTTP}[n/7%2])
	}
	c := startCaddy(t, "%s", site(0))
	c.tally(20)
	baseline, rejections := c.footprint(), c.rejections(site(1))

	underLoad(t, func(n int) reply {
		path := fmt.Sprint("/", n)
		r := c.do("POST", path, "pay")
		if _, reached := accepted.Load(path); r.err != nil && !reached {
			return reply{status: 200} // Caddy's old server closed the connection before any handler saw the request
		}
		return r
	}, func() {
		for n := 1; n < 500; n++ {
			if n%10 == 0 {
				c.load("text/caddyfile", rejections[0]).expectRejection(t)
			} else {
				c.load("text/caddyfile", c.caddyfile("%s", site(n))).expect(t, 200)
			}
		}
		c.reload("%s", site(0))
	})
	c.awaitFootprint(baseline)
	begin := time.Now()
	a.awaitProbes(11)
	equal(t, "eleven probes took about a second", time.Since(begin) > 900*time.Millisecond, true)
	equal(t, "connections to the upstream that has gone", b.open.Load(), 0)

	c.reload("respond ok")
	eventually(t, "nothing of ours is running", func() bool {
		return !strings.Contains(regexp.MustCompile(`.*caddytest.*`).ReplaceAllString(strings.Join(c.goroutines(), ""), ""), "caddy-resilient-proxy")
	})
}
