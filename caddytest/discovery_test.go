package caddytest

import (
	"fmt"
	"os"
	"testing"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func newDNS(t *testing.T) *mock.DNS {
	dns := must(mock.NewDNS())
	t.Cleanup(dns.Close)
	dns.Set("node.test.", "A 127.0.0.1")
	return dns
}

func srv(priority, weight int, u *upstream) string {
	return fmt.Sprintf("SRV %d %d %s node.test.", priority, weight, portOf(u.address))
}

func dynamic(dns *mock.DNS, source string) string {
	return fmt.Sprintf("dynamic %s {\nrefresh 100ms\nresolvers %s\n}\n", source, dns.Address)
}

func (c *instance) discovered(u *upstream) upstreamState {
	return c.pools()[0].upstream("node.test.:" + portOf(u.address))
}

func awaitQueries(t *testing.T, dns *mock.DNS, n int) {
	t.Helper()
	until := dns.Queries() + n
	eventually(t, "DNS is asked", func() bool { return dns.Queries() >= until })
}

func TestSRVPrioritiesAndWeightsSurviveADNSOutage(t *testing.T) {
	t.Parallel()
	dns := newDNS(t)
	a, b, d := newUpstreams(t)
	dns.Set("app.test.", srv(10, 3, a), srv(10, 1, b), srv(20, 1, d))
	c := startCaddy(t, "resilient_proxy {\n%s}", dynamic(dns, "srv app.test."))
	counts := c.tally(800)
	between(t, "requests at A", counts["A"], 520, 680)
	equal(t, "requests at A and B", counts["A"]+counts["B"], 800)

	dns.Suffer(mock.ServerFailure)
	c.awaitLog("lookup_failed")
	a.stop()
	b.stop()
	equal(t, "requests at C", c.tally(20)["C"], 20)

	dns.Suffer(mock.Silence)
	c.reload("resilient_proxy {\n%sheader_up X-New 1\nretry_timeout 2s\n}", dynamic(dns, "srv app.test."))
	equal(t, "requests at C, with lookups hanging, after a reload", c.tally(20)["C"], 20)
}

func TestDiscoveredUpstreamsAreProbedAndKeepTheirState(t *testing.T) {
	t.Parallel()
	dns := newDNS(t)
	a, b, d := newUpstreams(t)
	dns.Set("app.test.", srv(1, 0, a.on("/health", answers(500, ""))), srv(1, 0, b))
	c := startCaddy(t, "resilient_proxy {\nbackend app {\n%s}\nhealth_uri /health\nhealth_interval 1h\n}", dynamic(dns, "srv app.test."))
	eventually(t, "A fails its probe", func() bool { return c.discovered(a).State == "unhealthy" })
	dns.Set("app.test.", srv(1, 0, a), srv(1, 0, b), srv(1, 0, d))
	eventually(t, "C is probed", func() bool { return d.probes.Load() == 1 })
	equal(t, "requests at A", c.tally(30)["A"], 0)
	equal(t, "probes at A", a.probes.Load(), 1)

	c.api("POST", "/drain?upstream=node.test:"+portOf(b.address)).expect(t, 200)
	awaitQueries(t, dns, 10)
	equal(t, "state", c.discovered(b).State, "drained")
	dns.Set("app.test.", srv(1, 0, d))
	eventually(t, "B leaves", func() bool { return c.discovered(b).State == "absent" })
	dns.Set("app.test.", srv(1, 0, b))
	eventually(t, "B returns without its drain", func() bool { return c.get("/").body == "B" })
}

func TestStaticUpstreamsAreTheFallbackOfAnEmptyAnswer(t *testing.T) {
	t.Parallel()
	dns := newDNS(t)
	a, static, _ := newUpstreams(t)
	source := dynamic(dns, "a app.test. "+portOf(a.address))
	c := startCaddy(t, "resilient_proxy %s {\n%s}", static, source)
	for _, vanish := range []func(){func() { dns.Remove("app.test.") }, func() { dns.Set("app.test.") }} {
		dns.Set("app.test.", "A 127.0.0.1")
		eventually(t, "A is found", func() bool { return c.tally(10)["A"] == 10 })
		vanish()
		eventually(t, "the fallback serves", func() bool { return c.tally(10)["B"] == 10 })
	}
	c.reload("resilient_proxy {\nbackend app {\n%s}\n}", source)
	c.get("/").expectError(t, 503, "destination_unavailable")
	equal(t, "state", c.pools()[0].Backends[0].State, "unavailable")
}

func TestMultiKeepsItsOrderWhileAnswersRotate(t *testing.T) {
	t.Parallel()
	dns := newDNS(t)
	a, b, d := newUpstreams(t)
	dns.Set("one.test.", srv(5, 1, a), srv(5, 1, b))
	c := startCaddy(t, "resilient_proxy {\nlb_policy first\ndynamic multi {\n%s%s}\n}",
		dynamic(dns, "srv one.test.")[len("dynamic "):], dynamic(dns, "a node.test. "+portOf(d.address))[len("dynamic "):])
	eventually(t, "both answers are in", func() bool { return len(c.pools()[0].Backends[0].Upstreams) == 3 })
	chosen := c.get("/").body
	for range 5 {
		awaitQueries(t, dns, 3)
		equal(t, "upstream", c.get("/").body, chosen)
	}
	a.stop()
	b.stop()
	c.get("/").expect(t, 200, "C")
}

func TestAnswerTooLargeForUDPArrivesWhole(t *testing.T) {
	t.Parallel()
	dns := newDNS(t)
	var records []string
	for n := range 200 {
		records = append(records, fmt.Sprint("A 127.0.1.", n+1))
	}
	dns.Set("many.test.", records...)
	c := startCaddy(t, "resilient_proxy {\n%s}", dynamic(dns, "a many.test. 9"))
	eventually(t, "all are listed", func() bool { return len(c.pools()[0].Backends[0].Upstreams) == 200 })
}

func TestTenantsNeverShareAnAnswer(t *testing.T) {
	t.Parallel()
	dns := newDNS(t)
	a, b, _ := newUpstreams(t)
	dns.Set("a.test.", srv(1, 1, a))
	dns.Set("b.test.", srv(1, 1, b))
	c := startCaddy(t, "resilient_proxy {\n%shealth_uri /health\nhold off\n}", dynamic(dns, "srv {header.X-Tenant}.test."))
	for range 10 {
		c.get("/", "X-Tenant: a").expect(t, 200, "A")
		c.get("/", "X-Tenant: b").expect(t, 200, "B")
		c.get("/", "X-Tenant: nobody").expectError(t, 503, "destination_unavailable")
	}
	a.stop()
	c.get("/", "X-Tenant: a").expect(t, 502)
	equal(t, "probes", a.probes.Load()+b.probes.Load(), 0)
}

func TestAddressesFromPlaceholdersAddNoLabels(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy 127.0.0.1:{header.X-Port}")
	for range 3 {
		c.get("/", "X-Port: "+portOf(a.address)).expect(t, 200, "A")
		c.get("/", "X-Port: "+portOf(b.address)).expect(t, 200, "B")
	}
	c.get("/", "X-Port: 1-9").expect(t, 502)
	equal(t, "connections to A", a.conns.Load(), 1)
	equal(t, "attempts", c.metric(`caddy_resilient_proxy_attempts_total.*upstream="\(per request\)"`), 6)
}

func TestFailureOfOneAddressFamilyKeepsTheAnswer(t *testing.T) {
	t.Parallel()
	dns, a := newDNS(t), newUpstream(t, "A")
	c := startCaddy(t, "resilient_proxy {\n%s}", dynamic(dns, "a node.test. "+portOf(a.address)))
	c.get("/").expect(t, 200)
	dns.Suffer(mock.FailureOfA)
	for range 15 {
		awaitQueries(t, dns, 3)
		c.get("/").expect(t, 200)
	}
}

func TestGracePeriodCoversANameThatVanishes(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		dns, a := newDNS(t), newUpstream(t, "A")
		dns.Set("app.test.", srv(1, 1, a))
		c := startCaddy(t, "%s {\ndynamic srv app.test. {\nrefresh 50ms\ngrace_period 60ms\nresolvers %s\n}\ntransport http {\nresolvers %[2]s\n}\n}", proxy, dns.Address)
		c.get("/").expect(t, 200)
		dns.Remove("app.test.")
		until := dns.Queries() + 10
		eventually(t, "DNS has been asked again", func() bool { return c.get("/").expect(t, 200).status == 200 && dns.Queries() >= until })
	})
}

func TestSRVTargetsUseTheirResolvedAddresses(t *testing.T) {
	t.Parallel()
	dns, a := newDNS(t), overTLS.upstream(t, "A")
	hole := must(mock.BlackHole("127.0.0.2:" + portOf(a.address)))
	defer hole.Close()
	dns.Set("app.test.", srv(1, 1, a))
	c := startCaddy(t, "respond ok")
	// Only the source's resolver knows the target, and the order of its addresses rotates.
	for _, option := range []string{"tls_server_name {host}", ""} {
		dns.Set("node.test.", "A 127.0.0.2", "A 127.0.0.1")
		c.reload("resilient_proxy {\n%s%s\n}", dynamic(dns, "srv app.test."), overTLS.with(option, "keepalive off", "dial_timeout 1m", "dial_fallback_delay 20ms"))
		for range 10 {
			awaitQueries(t, dns, 1)
			c.get("/").expect(t, 200, "A")
		}
	}
}

func TestAddressInAFileIsReadForEachRequest(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a, b, _ := newUpstreams(t)
		file := writeFile(t, "current", a.address)
		c := startCaddy(t, "%s tcp/{file.%s}", proxy, file)
		c.get("/").expect(t, 200, "A")
		check(os.WriteFile(file, []byte(b.address), 0o600))
		c.get("/").expect(t, 200, "B")
	})
}

func TestNameFromAHeaderIsNotShown(t *testing.T) {
	t.Parallel()
	c := startCaddy(t, "resilient_proxy {header.X-Tenant}.test.:80 {\n%s\n}", inline.with("resolvers "+newDNS(t).Address))
	c.get("/", "X-Tenant: hunter2").expectError(t, 502, "dns_error")
	equal(t, "last error", c.pools()[0].upstream("(per request)").LastError, "connect: dns_error")
}
