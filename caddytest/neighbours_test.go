package caddytest

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
)

// These tests put the proxy among other handlers: behind forward_auth, and before a fallback.

func forwardAuth(auth *upstream) string {
	return fmt.Sprintf("forward_auth %s {\nuri /auth\n}\n", auth)
}

func TestEveryAttemptSeesWhatTheFirstSaw(t *testing.T) {
	t.Parallel()
	auth := newUpstream(t, "auth").does(answers(200, "", "X-Host: 127.0.0.2", "X-User: ann"))
	wrong, right := newUpstream(t, "wrong"), inline.dead(t, "right")
	port := portOf(wrong.address)
	right.address = "127.0.0.2:" + port
	c := startCaddy(t, "respond ok")
	for _, proxy := range []string{stock, ours} {
		c.reload("%s%s {rp.header.X-Host}:%s {\nlb_retries 2\n}", forwardAuth(auth), proxy, port)
		c.do("POST", "/", "pay").expect(t, 502)
	}

	users := make(chan string, 10)
	busy := times(1, answers(503, "", "X-Host: 127.0.0.1", "X-User: eve"))
	right.start().does(func(w http.ResponseWriter, r *http.Request) {
		users <- r.Header.Get("X-User")
		busy(w, r)
	})
	for _, retry := range []string{"retry_on 503", "lb_retry_match expression `{rp.status_code} == 503 && {rp.header.X-User} == 'eve'`"} {
		for _, first := range []string{forwardAuth(auth), fmt.Sprintf("resilient_proxy %s {\nhandle_response {\nvars a b\n}\n}\n", auth)} {
			busy = times(1, answers(503, "", "X-Host: 127.0.0.1", "X-User: eve"))
			c.reload("route {\n%sresilient_proxy {rp.header.X-Host}:%s {\nlb_retries 1\n%s\nheader_up X-User {rp.header.X-User}\nheader_down X-Last {rp.header.X-User}\n}\n}", first, port, retry)
			equal(t, "the last response's header", c.get("/").expect(t, 200, "ok").header.Get("X-Last"), "{http.reverse_proxy.header.X-User}")
			equal(t, "users", receive(t, users)+" "+receive(t, users), "ann ann")
		}
	}
	equal(t, "requests at the wrong host", wrong.count(), 0)

	// The upstream's own placeholders change with each attempt, but not in an address.
	c.reload("%sresilient_proxy 127.0.0.1:%s {rp.upstream.host}:{rp.upstream.port} {\nlb_policy first\n}", forwardAuth(auth), portOf(inline.dead(t, "dead").address))
	equal(t, "the upstream", c.get("/").expect(t, 200).header.Get("X-User"), "ann")
}

func TestMatcherAfterACutSeesWhatForwardAuthSet(t *testing.T) {
	t.Parallel()
	a, b, auth := newUpstreams(t)
	auth.does(answers(200, "", "X-User: ann"))
	c := startCaddy(t, "%sresilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\nlb_retries 1\nlb_retry_match vars {rp.header.X-User} ann\n}", forwardAuth(auth), a, b)
	for _, fault := range []http.HandlerFunc{
		resets,
		cutsAfter(0, sized("lost", "X-User: eve")),
	} {
		a.does(fault)
		eventually(t, "it is repeated", func() bool { return c.do("POST", fmt.Sprint("/?", a.count()), "").body == "B" })
	}
}

func TestFallbackGetsAnUnsentPOST(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		auth, dead := newUpstream(t, "auth").does(answers(200, "", "X-User: ann")), inline.dead(t, "dead")
		fallback := newUpstream(t, "F").does(func(w http.ResponseWriter, r *http.Request) {
			answers(200, r.Header.Get("X-User")+" "+digest(string(must(io.ReadAll(r.Body)))))(w, r)
		})
		c := newCaddy(t)
		c.sites = fmt.Sprintf("&(fallback) {\nreverse_proxy %s {\nheader_up X-User {rp.header.X-User}\n}\n}", fallback)
		c.start("respond ok")
		for _, second := range []string{stock, ours, "invoke"} {
			errorRoute := fmt.Sprintf("%s %s {\nheader_up X-User {rp.header.X-User}\n}", second, fallback)
			if second == "invoke" {
				errorRoute = "invoke fallback"
			}
			for _, option := range []string{"", "lb_try_duration 100ms\nlb_try_interval 30ms"} {
				c.reload("%s%s %s {\n%s\n}\nhandle_errors {\n%s\n}", forwardAuth(auth), proxy, dead, option, errorRoute)
				for _, body := range []string{"pay", noise(100 << 10)} {
					equal(t, "Proxy-Status", c.do("POST", "/", body).expect(t, 200, "ann "+digest(body)).header.Get("Proxy-Status"), "")
				}
			}
		}
	})
}

func TestAnotherSitesFallbackChangesNothing(t *testing.T) {
	t.Parallel()
	c := newCaddy(t)
	c.sites = fmt.Sprintf("http://other.test:%s {\nerror 502\nhandle_errors {\nreverse_proxy %s\n}\n}", portOf(c.address), newUpstream(t, "F"))
	c.start("resilient_proxy %s", inline.dead(t, "dead"))
	c.get("/", "Host: other.test").expect(t, 200, "F")
	contains(t, strings.Join(c.get("/").header["Proxy-Status"], ""), "connection_refused")
}
