package caddytest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func backend(name string, u fmt.Stringer, options ...string) string {
	return fmt.Sprintf("backend %s %s {\n%s\n}\n", name, u, strings.Join(options, "\n"))
}

func TestBackendsShareByWeight(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy {\n%s%s%sfailover\nhold off\n}", backend("a", a, "weight 70"), backend("b", b, "weight 30"), backend("c", d, "weight 0"))
	counts := c.tally(2000)
	between(t, "requests at A", counts["A"], 1300, 1500)
	equal(t, "requests at A and B", counts["A"]+counts["B"], 2000)
	a.stop()
	b.stop()
	c.get("/").expect(t, 502)
	equal(t, "requests at C", d.count(), 0)
}

func TestBrokenBackendsShareFailsUnlessFailoverSaysOtherwise(t *testing.T) {
	t.Parallel()
	a, dead, backup := newUpstream(t, "A"), inline.dead(t, "dead"), newUpstream(t, "backup")
	c := startCaddy(t, "respond ok")
	for _, test := range []struct{ other, options, failure string }{
		{"", "", "500"},
		{"", "error_status destination_not_found 404", "404"},
		{"", "failover unavailable", "500"},
		{"", "failover invalid", ""},
		{dead.address, "", "502"},
		{dead.address, "health_check connect", "503"},
		{dead.address, "failover invalid", "502"},
		{dead.address, "failover", ""},
	} {
		c.reload("resilient_proxy {\nbackend good %s\nbackend other %s\nbackup %s\n%s\n}", a, test.other, backup, test.options)
		if test.failure == "503" {
			c.awaitState(dead, "unhealthy")
		}
		counts := c.tally(200)
		equal(t, fmt.Sprint("requests that A served or that failed, in ", test), counts["A"]+counts[test.failure], 200)
		if test.failure != "" {
			between(t, fmt.Sprint("failures in ", test), counts[test.failure], 65, 135)
		}
	}
}

func TestBackendIsInvalidOnlyIfItsNamesNeverExisted(t *testing.T) {
	t.Parallel()
	dns, a := newDNS(t), newUpstream(t, "A")
	const config = "resilient_proxy {\nbackend app app.test.:%s\nhold 100ms\ntransport http {\nkeepalive off\nresolvers %s\n}\n}"
	c := startCaddy(t, config, portOf(a.address), dns.Address)
	c.get("/").expectError(t, 500, "destination_not_found")
	equal(t, "state", c.pools()[0].Backends[0].State, "invalid")
	contains(t, c.pools()[0].Backends[0].Reason, "host names")

	dns.Set("app.test.", "A 127.0.0.1")
	eventually(t, "the name is found", func() bool { return c.get("/").status == 200 })
	dns.Remove("app.test.")
	c.reload(config, portOf(a.address), dns.Address)
	c.get("/").expectError(t, 502, "dns_error")

	dns.Suffer(mock.ServerFailure)
	c.reload(strings.Replace(config, "app.test", "other.test", 1), portOf(a.address), dns.Address)
	c.get("/").expectError(t, 502, "dns_error")
}

func TestBackupServesOnlyWhenThePriorityIsDownOrHasFailedTheRequest(t *testing.T) {
	t.Parallel()
	a, b, backup := newUpstreams(t)
	const config = "resilient_proxy %s %s {\nbackup %s\nlb_retries 5\n%s\n}"
	c := startCaddy(t, config, a.does(answers(503, "busy")), b.does(answers(503, "busy")), backup, "")
	c.post().expect(t, 503, "busy")
	c.get("/").expect(t, 200, "C")
	equal(t, "requests at A and B", a.count()+b.count(), 3)
	c.reload(config, a, b, backup, "retry_on 503")
	c.get("/").expect(t, 200, "C")

	a.does(nil).stop()
	b.stop()
	equal(t, "requests at the backup", c.tally(20)["C"], 20)
	a.start()
	eventually(t, "traffic returns", func() bool { return c.tally(10)["A"] == 10 })
}

func TestStickyClientsStayOnTheirBackend(t *testing.T) {
	t.Parallel()
	old1, old2, next := newUpstream(t, "v1"), newUpstream(t, "v1"), newUpstream(t, "v2")
	const config = "resilient_proxy {\nbackend old %s %s {\nweight %d\n}\nbackend next %s\nlb_policy %s\n}"
	c := startCaddy(t, config, old1, old2, 1, next, "header X-User")
	versions := make(map[string]int)
	for user := range 60 {
		counts := c.tally(4, fmt.Sprint("X-User: ", user))
		equal(t, "versions seen by one user", len(counts), 1)
		versions["v1"] += counts["v1"] / 4
	}
	between(t, "users on v1", versions["v1"], 15, 45)

	c.reload(config, old1, old2, 1, next, "cookie")
	var cookie string
	eventually(t, "a client lands on the first v1", func() bool {
		before := old1.count()
		cookie, _, _ = strings.Cut(c.get("/").header.Get("Set-Cookie"), ";")
		return old1.count() > before
	})
	equal(t, "requests on v1", c.tally(20, "Cookie: "+cookie)["v1"], 20)
	equal(t, "cookies for a client that has one", len(c.get("/", "Cookie: "+cookie).header["Set-Cookie"]), 0)

	old1.stop()
	for range 10 {
		equal(t, "cookies after a move", len(c.get("/", "Cookie: "+cookie).expect(t, 200, "v1").header["Set-Cookie"]), 1)
	}
	c.reload(config, old1, old2, 0, next, "cookie")
	c.get("/", "Cookie: "+cookie).expect(t, 200, "v2")
}

func TestStickyPoliciesMapClientsAsStockDoes(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	c := startCaddy(t, "respond ok")
	for _, policy := range []string{"ip_hash", "client_ip_hash", "uri_hash", "query q", "header X-User", "header Host",
		"cookie id secret {\nfallback header X-User\nmax_age 1h\n}", "header X-Absent {\nfallback uri_hash\n}"} {
		var seen [2]string
		for i, directive := range []string{"reverse_proxy", "resilient_proxy"} {
			c.reload("%s %s %s %s {\nlb_policy %s\n}", directive, a, b, d, policy)
			for n := range 20 {
				r := c.get(fmt.Sprint("/", n, "?q=", n), fmt.Sprint("X-User: ", n), fmt.Sprint("Host: h", n))
				seen[i] += r.body + r.header.Get("Set-Cookie")
			}
		}
		equal(t, policy, seen[1], seen[0])
	}
}

func TestBackendAddressesDecideTheScheme(t *testing.T) {
	t.Parallel()
	c := startCaddy(t, "resilient_proxy {\nbackend a {\nto h2c://%s\n}\nheader_down X-Up {rp.upstream.port}\n}", overH2C.upstream(t, "A"))
	equal(t, "Via", c.get("/").expect(t, 200).header.Get("Via"), "2.0 Caddy")
}
