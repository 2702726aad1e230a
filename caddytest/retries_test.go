package caddytest

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

var policies = []string{
	"adaptive", "random", "random_choose 2", "least_conn", "round_robin", "weighted_round_robin 5 1", "first",
	"ip_hash", "client_ip_hash", "uri_hash", "query q", "header X-User", "cookie",
}

func TestPeerCoversForARefusedConnectionUnderEveryPolicy(t *testing.T) {
	t.Parallel()
	a, b := inline.dead(t, "A"), newUpstream(t, "B").does(digests)
	c := startCaddy(t, "respond ok")
	for _, policy := range policies {
		c.reload("resilient_proxy %s %s {\nlb_policy %s\nlb_retries 1\noutlier_ejection off\n}", a, b, policy)
		for n := range 10 {
			c.do("POST", fmt.Sprint("/", n, "?q=", n), "pay", fmt.Sprint("X-User: ", n)).expect(t, 200, digest("pay"))
		}
	}
}

func TestUnsentUploadGoesWholeToThePeer(t *testing.T) {
	body := noise(20 << 20)
	forEach(t, transports, func(t *testing.T, tr transport) {
		a, b := tr.dead(t, "A"), tr.upstream(t, "B").does(digests)
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nlb_retries 1\n%s\n}", a, b, tr)
		c.do("POST", "/", body).expect(t, 200, digest(body))
	})
}

func TestFirstRetryOutlivesTheTryWindow(t *testing.T) {
	forEach(t, plainHTTP1, func(t *testing.T, tr transport) {
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nlb_try_duration 500ms\n%s\n}", blackHole(t), newUpstream(t, "B"), tr.with("dial_timeout 1s"))
		c.do("POST", "/", "pay").expect(t, 200, "B")
	})
}

func TestSentPOSTIsNeverRepeated(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		a, b := tr.upstream(t, "A").on("/pay", resets), tr.upstream(t, "B")
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nlb_retries 5\n%s\n}", a, b, tr)
		for i, body := range []string{"", "amount=1"} {
			c.get("/").expect(t, 200, "A") // so that the connection is a reused one
			c.do("POST", "/pay", body, "Idempotency-Key: 1").expectError(t, 502, "connection_terminated")
			equal(t, "requests at A", a.count(), 2*(i+1))
		}
		equal(t, "requests at B", b.count(), 0)
	})
}

func TestIdleConnectionsAreNotEachTriedInTurn(t *testing.T) {
	forEach(t, http1, func(t *testing.T, tr transport) {
		released := make(chan struct{})
		a := tr.upstream(t, "A").does(until(released))
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		var warming sync.WaitGroup
		for range 16 {
			warming.Go(func() { c.get("/") })
		}
		eventually(t, "A has 16 requests", func() bool { return a.count() == 16 })
		close(released)
		warming.Wait()

		a.does(times(1, resets))
		conns := a.conns.Load()
		c.get("/").expect(t, 200, "ok")
		equal(t, "new connections for the resend", a.conns.Load()-conns, 1)

		a.does(resets).hits.Store(0)
		c.get("/").expectError(t, 502, "connection_terminated")
		equal(t, "requests at A", a.count(), 2)
	})
}

func TestFailedHandshakeIsUnsent(t *testing.T) {
	t.Parallel()
	plain, b := newUpstream(t, "A"), overTLS.upstream(t, "B")
	silent := rawUpstream(t, func(_ net.Conn, in *bufio.Reader) { _, _ = io.Copy(io.Discard, in) })
	c := startCaddy(t, "resilient_proxy %s %s %s {\nlb_policy first\n%s\n}", plain, silent, b, overTLS.with("tls_timeout 500ms"))
	c.do("POST", "/", "pay").expect(t, 200, "B")
	contains(t, c.state(plain).Reason, "tls: ")

	c.reload("resilient_proxy https://%s {\nhold off\n}", b)
	c.get("/").expectError(t, 502, "tls_certificate_error")
}

func TestRefusedStreamIsUnsent(t *testing.T) {
	t.Parallel()
	var streams atomic.Int64
	refuser := overH2C.framed(t, func(*http2.Framer) {}, func(f *http2.Framer, stream uint32) {
		streams.Add(1)
		refuseStream(f, stream)
	})
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\n%s\n}", refuser, overH2C.upstream(t, "B").does(digests), overH2C)
	for i, body := range []string{"", "pay", noise(30 << 10)} {
		c.do("POST", "/", body).expect(t, 200, digest(body))
		equal(t, "streams refused", streams.Load(), int64(i+1))
	}
}

func TestLastRealResponseIsDeliveredWhole(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		busy := answers(503, `{"error":"busy"}`, "Content-Type: application/json", "X-Why: load")
		a, b := tr.upstream(t, "A").does(busy), tr.upstream(t, "B").does(busy)
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nretry_on 503\nlb_retries 1\n%s\n}", a, b, tr)
		for range 2 {
			equal(t, "header", c.get("/").expect(t, 503, `{"error":"busy"}`).header.Get("X-Why"), "load")
			equal(t, "requests at B", b.count(), 1)
			b.stop()
		}
	})
}

func TestResponseTooLargeOrSlowToKeepLeavesItsStatus(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").on("/large", answers(503, noise(3<<20))).on("/slow", func(w http.ResponseWriter, r *http.Request) {
		answers(503, "the start")(w, r)
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nretry_on 503\nlb_retries 1\noutlier_ejection off\n}", a, inline.dead(t, "B"))
	equal(t, "large body", c.get("/large").expect(t, 503).body, "")
	equal(t, "slow body", c.get("/slow").expect(t, 503).body, "")

	c.reload("resilient_proxy %s", a) // with no retry to make, nothing is dropped
	equal(t, "length", len(c.get("/large").expect(t, 503).body), 3<<20)
}

func TestWhichRequestsAreRetried(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	garbles := func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := w.(http.Hijacker).Hijack()
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nCut: o")
		_ = conn.Close()
	}
	const timeout = "transport http {\nresponse_header_timeout 300ms\n}"
	c := startCaddy(t, "respond ok")
	for _, test := range []struct {
		options, method string
		fault           http.HandlerFunc
		attempts        int
	}{
		{"", "GET", answers(502, ""), 2},
		{"", "QUERY", answers(503, ""), 2},
		{"", "GET", answers(500, ""), 1},
		{"", "GET", resets, 2},
		{"", "HEAD", garbles, 2},
		{timeout, "GET", hangs, 2},
		{timeout, "POST", hangs, 1},
		{"", "POST", answers(503, ""), 1},
		{"", "PUT", resets, 1},
		{"", "DELETE", resets, 1},
		{"method POST", "GET", resets, 1},
		{"method GET", "POST", resets, 2},
		{"lb_retries 0", "GET", resets, 1},
		{"lb_policy first", "GET", answers(503, ""), 1},
		{"lb_policy cookie", "GET", answers(503, ""), 1},
		{"lb_retries 9", "GET", answers(503, ""), 2},
		{"lb_try_duration 5s", "GET", answers(503, ""), 2},
		{"lb_retries 4\nretry_on 503", "GET", answers(503, ""), 5},
		{"retry_on 500", "GET", answers(503, ""), 1},
		{"retry_on 500", "GET", resets, 1},
		{"retry_on 5XX", "GET", answers(507, ""), 2},
		{"retry_on 429, 500-504", "GET", answers(504, ""), 2},
		{"retry_on 5xx", "POST", answers(500, ""), 1},
		{"retry_on empty_response", "GET", garbles, 1},
		{"retry_on bad_response", "GET", garbles, 2},
		{"retry_on bad_response", "GET", resets, 1},
		{"retry_on timeout\n" + timeout, "GET", hangs, 2},
		{"retry_on timeout\ntransport http {\nread_timeout 300ms\n}", "GET", hangs, 2},
		{"retry_on connect\n" + timeout, "GET", hangs, 1},
		{"retry_on @busy\n@busy header X-Busy *", "GET", answers(200, "", "X-Busy: 1"), 2},
		{"retry_on grpc_unavailable", "POST", answers(200, "", "Grpc-Status: 14"), 1},
		{"retry_on grpc_unavailable\nlb_retry_match method POST", "POST", answers(200, "", "Grpc-Status: 14"), 2},
		{"lb_retry_match method GET POST\nlb_retries 100", "POST", answers(503, ""), 1},
		{"lb_retry_match method POST", "POST", resets, 2},
		{"lb_retry_match method POST", "GET", resets, 1},
		{"lb_retry_match method POST\nretry_on 503", "POST", answers(503, ""), 2},
		{"lb_retry_match expression `{rp.status_code} == 409`", "POST", answers(409, ""), 2},
		{"lb_retry_match expression `{rp.status_code} == 409`", "GET", resets, 1},
		{"lb_retry_match expression `{rp.header.X-Again} == 'yes'`", "POST", answers(200, "", "X-Again: yes"), 2},
		{"lb_retry_match expression `{rp.is_transport_error} == true`", "POST", resets, 2},
		{"retry_budget 0 0", "GET", answers(503, ""), 1},
		{"retry_budget 0 0", "GET", resets, 2},
		{"retry_buffer 2", "GET", resets, 1},
		{"retry_on 503\nlb_retries 5", "GET", answers(503, "", "Retry-After: 2"), 2},
	} {
		c.reload("respond ok") // so that no connection is reused
		c.reload("resilient_proxy %s %s {\n%s\n}", a.does(test.fault), b.does(test.fault), test.options)
		a.hits.Store(0)
		b.hits.Store(0)
		c.do(test.method, "/", "body")
		equal(t, fmt.Sprintf("attempts for %s with %q", test.method, test.options), a.count()+b.count(), test.attempts)
	}
}

func TestUnsentRequestTriesEveryUpstream(t *testing.T) {
	t.Parallel()
	var dead string
	for range 20 {
		dead += " " + mock.FreeAddress()
	}
	b := newUpstream(t, "B")
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nretry_on 418\nretry_budget 0 0\n}", dead, b)
	c.do("POST", "/", "pay").expect(t, 200, "B")

	c.reload("resilient_proxy %s %s {\nlb_policy first\nlb_retries 0\n}", mock.FreeAddress(), b)
	c.get("/").expectError(t, 502, "connection_refused")
}

func TestReplayIsIdenticalOrAbsent(t *testing.T) {
	const limit = 200 << 10
	forEach(t, transports, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.CopyN(io.Discard, r.Body, limit/2)
			mock.Reset(w)
		})
		b := tr.upstream(t, "B").does(digests)
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nlb_retry_match method PUT\nretry_buffer %d\n%s\n}", a, b, limit, tr)
		for _, size := range []int{limit - 1, limit, limit + 1, 5 * limit} {
			for _, length := range []int64{int64(size), -1} {
				body, before := noise(size), b.count()
				req := must(http.NewRequest("PUT", c.url("/"), strings.NewReader(body)))
				req.ContentLength = length
				switch r := c.send(req); {
				case size <= limit || b.count() > before:
					r.expect(t, 200, digest(body))
					equal(t, "a body declared too large was replayed", length > limit, false)
				case r.err == nil: // the reply can be lost with an upload that is cut short
					r.expect(t, 502)
				}
			}
		}
		eventually(t, "the records are freed", func() bool { return c.metric("caddy_resilient_proxy_recorded_bytes") == 0 })
	})
}

func TestRetryStartsWhileTheClientIsUploading(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.CopyN(io.Discard, r.Body, 5)
			mock.Reset(w)
		})
		b := tr.upstream(t, "B").does(digests)
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nlb_retry_match method PUT\n%s\n}", a, b, tr)
		conn, in := c.dial("PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 10\r\n\r\nfirst")
		eventually(t, "the retry reaches B", func() bool { return b.count() == 1 })
		must(io.WriteString(conn, "later"))
		readReply(in).expect(t, 200, digest("firstlater"))
	})
}

func TestClientsFaultsCountAgainstNoUpstream(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		var complete atomic.Int64
		reads := func(_ http.ResponseWriter, r *http.Request) {
			if _, err := io.Copy(io.Discard, r.Body); err != nil {
				panic(http.ErrAbortHandler)
			}
			complete.Add(1)
		}
		a, b := tr.upstream(t, "A").does(reads), tr.upstream(t, "B").does(reads)
		c := startCaddy(t, "request_body {\nmax_size 100KB\n}\nresilient_proxy %s %s {\nlb_retry_match method PUT\nfail_duration 1m\nheader_up X-Q {query.q}\n%s\n}", a, b, tr)
		for range 4 {
			_, in := c.dial("PUT / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\nnot a size\r\n")
			readReply(in).expectError(t, 400, "http_request_error")
			c.get("/?q=a%0D%0AX-Injected:%201").expectError(t, 400, "http_request_error")
		}
		c.do("PUT", "/", noise(110_000)).expect(t, 413)
		equal(t, "bodies that looked complete", complete.Load(), 0)
		equal(t, "retries", c.metric("caddy_resilient_proxy_retries_total"), -1)
		equal(t, "states", c.state(a).State+c.state(b).State, "healthyhealthy")
	})
}

func TestBudgetStopsAStorm(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s %s {\nlb_retries 3\n}", a.does(answers(503, "")), b.does(answers(503, "")), d.does(answers(503, "")))
	begin := time.Now()
	equal(t, "503s", c.tally(2000)["503"], 2000)
	windows := 1 + int(time.Since(begin)/(9*time.Second))
	between(t, "attempts", a.count()+b.count()+d.count(), 2300, 2400+100*windows)
	equal(t, "ejections", c.metric(`caddy_resilient_proxy_upstream_state.*state="ejected"`), 0)
}

func TestConnectionIsRetiredAheadOfItsAdvertisedTimeout(t *testing.T) {
	forEach(t, http1, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(answers(200, "", "Keep-Alive: timeout=2, max=100"))
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		c.do("POST", "/", "pay").expect(t, 200)
		c.do("POST", "/", "pay").expect(t, 200)
		equal(t, "connections", a.conns.Load(), 1)
		time.Sleep(1950 * time.Millisecond) // the idle time is the input
		c.do("POST", "/", "pay").expect(t, 200)
		equal(t, "connections", a.conns.Load(), 2)
	})
}

func TestClosedIdleConnectionIsNoticedBeforeUse(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := startCaddy(t, "resilient_proxy %s {\nlb_retries 0\n}", a)
	for range 5 {
		c.do("POST", "/", "pay").expect(t, 200)
		a.stop()
		eventually(t, "A has closed its connections", func() bool { return a.open.Load() == 0 })
		a.start()
	}
}

func TestGatewayAPIRetries(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := startCaddy(t, "respond ok")
	const slowTwice = "lb_retries 2\ntransport http {\nresponse_header_timeout 200ms\n}"
	for _, test := range []struct {
		options string
		handler http.HandlerFunc
		status  int
	}{
		{"retry_on 500\nlb_retries 3", times(2, answers(500, "")), 200},
		{"retry_on 500\nlb_retries 3", times(4, answers(500, "")), 500},
		{"retry_on 500\nlb_retries 3", times(1, answers(503, "")), 503},
		{"lb_retries 3\nerror_status connection_terminated 503", times(2, resets), 200},
		{"lb_retries 3\nerror_status connection_terminated 503", times(4, resets), 503},
		{slowTwice, times(2, hangs), 200},
		{slowTwice, times(3, hangs), 504},
		{"retry_on 500\nlb_retries 5\nretry_timeout 400ms", times(4, after(100*time.Millisecond, answers(500, ""))), 504},
	} {
		c.reload("resilient_proxy %s {\n%s\n}", a.does(test.handler), test.options)
		equal(t, test.options, c.get("/").status, test.status)
	}
}

func TestRetryTimeoutEndsAtTheResponseHeader(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(hangs).on("/stream", func(w http.ResponseWriter, r *http.Request) {
			w.(http.Flusher).Flush()
			after(1200*time.Millisecond, answers(200, "late"))(w, r)
		})
		c := startCaddy(t, "resilient_proxy %s {\nretry_timeout 800ms\n%s\n}", a, tr)
		c.get("/").expectError(t, 504, "http_response_timeout")
		c.get("/stream").expect(t, 200, "late")
	})
}

func TestConnectRaceSendsOnce(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		b := tr.upstream(t, "B").does(digests)
		c := startCaddy(t, "resilient_proxy %s %s %s {\nlb_policy round_robin\n%s\n}", blackHole(t), blackHole(t), b, tr.with("dial_timeout 1m"))
		for range 4 {
			c.do("POST", "/", "pay").expect(t, 200, digest("pay"))
		}
		equal(t, "requests at B", b.count(), 4)
		between(t, "races", c.metric(`caddy_resilient_proxy_retries_total{cause="connect_race"`), 1, 8)
	})
}

func TestRacesAndHedgesStayInTheirPriority(t *testing.T) {
	t.Parallel()
	slow, backup := newUpstream(t, "A").does(after(300*time.Millisecond, answers(200, "A"))), newUpstream(t, "backup")
	c := startCaddy(t, "resilient_proxy %s {\nbackup %s\nhedge 10ms\n}", slow, backup)
	c.get("/").expect(t, 200, "A")

	c.reload("resilient_proxy %s {\nbackup %s\nretry_timeout 700ms\n}", blackHole(t), backup)
	c.get("/").expectError(t, 504, "http_response_timeout")
	equal(t, "requests at the backup", backup.count(), 0)
}

func TestHedgeWinsAndCancelsTheOther(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		cancelled := make(chan struct{}, 1)
		a := tr.upstream(t, "A").does(after(300*time.Millisecond, answers(200, "A"))).on("/hang", func(_ http.ResponseWriter, r *http.Request) {
			<-r.Context().Done()
			cancelled <- struct{}{}
		})
		b := tr.upstream(t, "B").on("/bad", answers(500, "B"))
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\nhedge 100ms\n%s\n}", a, b, tr)
		c.get("/bad").expect(t, 200, "A")
		c.get("/hang").expect(t, 200, "B")
		receive(t, cancelled)
		c.do("POST", "/", "").expect(t, 200, "A")
		c.do("GET", "/", "a body").expect(t, 200, "A")
		if upgrade := c.get("/", "Connection: upgrade", "Upgrade: websocket"); tr == overH2C {
			upgrade.expectError(t, 502, "http_protocol_error")
		} else {
			upgrade.expect(t, 200, "A")
		}
		equal(t, "hedges", b.count(), 2)
	})
}

func TestErrorRoutesGetTheErrorAndAnUnsentBody(t *testing.T) {
	t.Parallel()
	a, fallback := inline.dead(t, "A"), newUpstream(t, "F").does(digests)
	c := startCaddy(t, "resilient_proxy %s {\nproxy_status_name \"edge one\"\n}\nhandle_errors 502 {\nresilient_proxy %s\n}", a, fallback)
	for _, body := range []string{"pay", noise(1 << 20)} {
		equal(t, "Proxy-Status", c.do("POST", "/", body).expect(t, 200, digest(body)).header.Get("Proxy-Status"), "")
	}
	a.does(resets).start()
	c.do("POST", "/", "pay").expect(t, 502)
	equal(t, "requests at the fallback", fallback.count(), 2)

	c.reload("resilient_proxy %s {\nproxy_status_name \"edge one\"\n}\nhandle_errors {\nrespond sorry\n}", a)
	equal(t, "Proxy-Status", c.get("/").expect(t, 502, "sorry").header.Get("Proxy-Status"), `"edge one"; error=connection_terminated`)
}

func TestAttemptsAreExplained(t *testing.T) {
	t.Parallel()
	a, b := inline.dead(t, "A"), newUpstream(t, "B").on("/busy", answers(503, ""))
	c := startCaddy(t, `log
		header >X-Attempts {http.resilient_proxy.attempts}
		resilient_proxy %s %s {
			lb_policy first
			retry_on 503
		}`, a, b)
	contains(t, c.get("/").header.Get("X-Attempts"), a.address+" connect ", "ms; "+b.address+" 200 ")
	c.awaitLog(`"resilient_proxy_attempts":"` + a.address + " connect")
	contains(t, c.do("POST", "/busy", "").header.Get("X-Attempts"), b.address+" 503 ", "stopped: unsafe_request")
	c.awaitLog("stopped: unsafe_request")
}
