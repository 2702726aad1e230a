package caddytest

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

type failure struct {
	Pool, Method, Path, Error, Trail, Hint string
	Status                                 int
}

func (c *instance) failures() (failures []failure) {
	check(json.Unmarshal([]byte(c.api("GET", "/failures").expect(c.t, 200).body), &failures))
	return failures
}

// awaitResults takes served, rescued, failed and left. A request is counted just after its client has had it.
func (c *instance) awaitResults(want ...int) {
	c.t.Helper()
	var got []int
	eventually(c.t, "every request is counted", func() bool {
		r := c.pools()[0].Results
		got = []int{r.Served, r.Rescued, r.Failed, r.Left}
		return r.Served+r.Rescued+r.Failed+r.Left >= want[0]+want[1]+want[2]+want[3]
	})
	equal(c.t, "served, rescued, failed and left", fmt.Sprint(got), fmt.Sprint(want))
}

// givesUp makes n requests at once, whose clients leave after a while.
func (c *instance) givesUp(n int, path string, after time.Duration) {
	atOnce(n, func() reply {
		ctx, cancel := context.WithTimeout(c.t.Context(), after)
		defer cancel()
		return c.send(must(http.NewRequestWithContext(ctx, http.MethodGet, c.url(path), nil)))
	})
}

func TestFrozenUpstreamIsFailingAndItsClientsHaveFailed(t *testing.T) {
	t.Parallel()
	for _, history := range []int{0, 10} {
		for _, options := range []string{"", "lb_retries 0"} {
			t.Run(fmt.Sprint(history, options), func(t *testing.T) {
				t.Parallel()
				a := newUpstream(t, "A")
				c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, options)
				c.tally(history)
				a.does(hangs)
				c.givesUp(12, "/", 3*time.Second)
				c.awaitResults(history, 0, 12, 0)
				equal(t, "state", c.state(a).State+", "+c.state(a).Reason, "failing, not answering")
				equal(t, "the pool is failing", c.pools()[0].Failing, true)
				f := c.failures()[0]
				equal(t, "its failure", fmt.Sprint(f.Status, " ", f.Error), "499 client_gave_up")
				contains(t, f.Hint, "response_header_timeout")
				equal(t, "the metric", c.metric(`caddy_resilient_proxy_results_total.*result="failed"`), 12)
				equal(t, "waits of over a second", c.metric(`caddy_resilient_proxy_client_wait_seconds_count`)-c.metric(`caddy_resilient_proxy_client_wait_seconds_bucket.*le="1"`), 12)
				a.does(nil)
				c.tally(10)
				equal(t, "state", c.state(a).State, "healthy")
			})
		}
	}
}

func TestClientsThatLeaveASoundUpstreamHaveNotFailed(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").on("/poll", hangs).on("/slow", after(2*time.Second, answers(200, ""))).on("/events", func(w http.ResponseWriter, r *http.Request) {
		check(http.NewResponseController(w).Flush())
		hangs(w, r)
	})
	c := startCaddy(t, "resilient_proxy %s", a)
	atOnce(3, func() reply { return c.get("/slow") })
	c.givesUp(6, "/slow", 1200*time.Millisecond)
	c.givesUp(6, "/events", 2*time.Second)
	served := underLoad(t, func(int) reply { return c.get("/") }, func() { c.givesUp(6, "/poll", 3*time.Second) }) - 4
	c.givesUp(6, "/poll", 2*time.Second) // now known to be a long poll, and with no other traffic
	conn, _ := c.dial("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 100\r\n\r\nhalf")
	eventually(t, "A has the upload", func() bool { return c.state(a).InFlight == 1 })
	check(conn.Close())
	c.awaitResults(3+served, 0, 0, 25)
	equal(t, "state", c.state(a).State, "healthy")
}

func TestCutResponsesHaveFailedEverywhereThatTheyShow(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").does(cutsShort)
	c := startCaddy(t, "log\nresilient_proxy %s", a)
	for range 12 {
		equal(t, "it is cut", c.do("POST", "/pay?card=hunter2", "").err != nil, true)
	}
	c.awaitResults(0, 0, 12, 0)
	contains(t, c.succeeds("status"), "12 of 12", "failing", "response body")
	contains(t, c.succeeds("failures"), "POST", "/pay", "200 cut_response")
	c.awaitLog(`"resilient_proxy_attempts":"` + a.address + " cut_response")
	warning := regexp.MustCompile(`.*aborting with incomplete.*`).FindString(c.log.String())
	contains(t, warning, `"duration":`, `"method":"POST"`, `"uri":"/pay"`)
	equal(t, "the query is shown", strings.Contains(warning+c.api("GET", "/failures").body, "hunter2"), false)
}

func TestCanaryThatFailsIsFailingAndDeadUpstreamsStaySo(t *testing.T) {
	t.Parallel()
	stable, canary := newUpstream(t, "A"), newUpstream(t, "B").does(answers(500, ""))
	c := startCaddy(t, "resilient_proxy {\nhold off\nbackend stable %s\nbackend canary %s\nbackend invalid\n}", stable, canary)
	counts := c.tally(90)
	c.awaitResults(counts["A"], 0, counts["500"], 0)
	equal(t, "states", c.state(stable).State+", "+c.state(canary).State+", "+c.state(canary).Reason, "healthy, failing, status 500")
	equal(t, "the pool is failing", c.pools()[0].Failing, false)
	contains(t, c.succeeds("failures"), "destination_not_found", "With failover invalid")
	equal(t, "a hint that would not help the canary's share", strings.Contains(c.succeeds("failures"), "retry_on"), false)

	c.reload("resilient_proxy %s %s {\nhold off\n}", stable, canary)
	stable.stop()
	canary.stop()
	c.tally(5)
	since := time.Now()
	eventually(t, "their first trials are long due", func() bool {
		equal(t, "the pool is failing", c.pools()[0].Failing, true)
		return time.Since(since) > 3*time.Second || t.Failed()
	})
}

func TestOccasionalFailuresDoNotMakeAnUpstreamFailing(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").on("/bad", answers(500, "")).on("/absent", answers(404, ""))
	c := startCaddy(t, "resilient_proxy %s", a)
	for range 40 {
		c.get("/")
		c.get("/absent")
		c.get("/bad")
	}
	c.awaitResults(80, 0, 40, 0)
	equal(t, "changes of state", strings.Count(c.log.String(), "state changed"), 0)
}

func TestRescuesAreCountedByTheirMeans(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	a.on("/busy", answers(503, ""))
	c := startCaddy(t, "log\nresilient_proxy %s {\nbackup %s\nhealth_uri /health\nhealth_interval 20ms\nfail_open\n}", a, b)
	c.get("/").expect(t, 200, "A")
	c.awaitLog(`"resilient_proxy_upstream":"` + a.address + `"}`)
	c.get("/busy").expect(t, 200, "B")
	c.succeeds("drain " + b.address)
	c.succeeds("drain " + a.address)
	served := c.holds(2)
	c.succeeds("resume " + a.address)
	served("A")
	c.awaitLog(`"resilient_proxy_wait":`)
	a.on("/health", answers(500, ""))
	c.awaitState(a, "unhealthy")
	c.get("/").expect(t, 200, "A")
	c.awaitResults(1, 4, 0, 0)
	equal(t, "means", fmt.Sprint(c.pools()[0].Results.RescuedBy), "map[fail_open:1 hold:2 retry:1]")
	equal(t, "the metric", c.metric(`caddy_resilient_proxy_rescued_total{means="hold"`), 2)

	c.succeeds("drain " + a.address)
	equal(t, "its reason", c.state(a).Reason, "drain requested, and it fails its check: http: status 500")
	c.givesUp(1, "/", time.Second)
	c.awaitResults(1, 4, 1, 0)
}

func TestResultIsWhatTheClientGot(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").echoing().does(answers(500, "")).on("/ok", answers(200, "")).on("/grpc", answers(200, "", "Content-Type: application/grpc", "Grpc-Status: 14"))
	c := startCaddy(t, `request_body /large {
		max_size 1
	}
	resilient_proxy %s {
		@failed status 500
		handle_response @failed {
			respond /page "sorry" 200
			error /error 404
			copy_response /
		}
	}`, a.on("/large", digests))
	c.socket()
	c.awaitResults(1, 0, 0, 0)
	c.get("/page").expect(t, 200)
	_, in := c.dial("POST /large HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n")
	readReply(in).expect(t, 413)
	c.get("/error").expect(t, 404)
	c.awaitResults(4, 0, 0, 0)
	c.get("/").expect(t, 500)
	c.get("/grpc").expect(t, 200)
	c.awaitResults(4, 0, 2, 0)
}

func TestFailuresAreBoundedAndNameTheOptionThatWouldHaveHelped(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	for _, u := range []*upstream{a, b} {
		u.does(resets).on("/500", answers(500, "")).on("/health", answers(500, ""))
	}
	c := startCaddy(t, "respond ok")
	contains(t, c.succeeds("failures"), "No request has failed")
	for _, test := range [][4]string{
		{"", "POST", "/", "lb_retry_match"},
		{"", "GET", "/500", "Add 500 to retry_on"},
		{"retry_on 503", "GET", "/", "retry_on"},
		{"retry_buffer 10\nlb_retry_match method PUT", "PUT", "/", "retry_buffer"},
		{"health_uri /health", "GET", "/", "fail_open"},
	} {
		c.reload("resilient_proxy %s %s {\nname p\n%s\n}", a, b, test[0])
		before := len(c.failures())
		if strings.HasPrefix(test[0], "health") {
			c.awaitState(a, "unhealthy")
			c.awaitState(b, "unhealthy")
		}
		c.do(test[1], test[2], map[string]string{"PUT": noise(100_000)}[test[1]])
		eventually(t, "it is listed", func() bool { return len(c.failures()) > before })
		contains(t, c.failures()[before].Hint, test[3])
	}
	for n := range 110 {
		c.get(fmt.Sprintf("/%d/%%1b[2J/%s", n, strings.Repeat("x", 1000)))
	}
	eventually(t, "the last is listed", func() bool { return strings.HasPrefix(c.failures()[99].Path, "/109/") })
	equal(t, "failures", len(c.failures()), 100)
	between(t, "a path's length", len(c.failures()[0].Path), 200, 300)
	equal(t, "control characters", strings.Contains(c.succeeds("failures p"), "\x1b"), false)
	contains(t, c.exits(1, "failures other"), "unknown pool")
}

func TestPoolsShowTheirSites(t *testing.T) {
	t.Parallel()
	c := newCaddy(t)
	port := portOf(mock.FreeAddress())
	c.sites = "&(shared) {\nresilient_proxy 127.0.0.1:1 {\nname c\n}\n}\nhttp://a.test:" + port + ", http://b.test:" + port + " {\ninvoke /x shared\n}"
	c.start("handle_path /api/* {\nresilient_proxy /v2/* 127.0.0.1:1 {\nname a\n}\n}\nresilient_proxy 127.0.0.1:1 {\nname b\n}")
	var got []string
	for _, p := range c.pools() {
		got = append(got, fmt.Sprint(p.Sites))
	}
	equal(t, "sites", strings.Join(got, " "), fmt.Sprintf("[{%s /api/* > /v2/*}] [{%[1]s }] [{a.test:%s /x} {b.test:%[2]s /x}]", c.address, port))
}

func TestAlertsPassTheirTestsAndUseOurMetrics(t *testing.T) {
	t.Parallel()
	if output, err := exec.Command(needs(t, "promtool"), "test", "rules", "../examples/alerts_test.yml").CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, output)
	}
	c := startCaddy(t, "resilient_proxy 127.0.0.1:1")
	for _, name := range regexp.MustCompile(`caddy_resilient_proxy_\w+`).FindAllString(string(must(os.ReadFile("../examples/alerts.yml"))), -1) {
		between(t, name+" before any request", c.metric(name), 0, 1)
	}
}
