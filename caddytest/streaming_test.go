package caddytest

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"testing"
)

func TestExpectGetsExactlyOneContinue(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(digests).on("/no", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) })
		c := startCaddy(t, "respond ok")
		for _, option := range []string{"", "expect_continue_timeout 10s"} {
			c.reload("resilient_proxy %s {\n%s\n}", a, tr.with(option))
			conn, in := c.dial("PUT / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 3\r\n\r\n")
			readReply(in).expect(t, 100)
			must(io.WriteString(conn, "abc"))
			readReply(in).expect(t, 200, digest("abc"))
		}
		_, in := c.dial("PUT /no HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 3\r\n\r\n")
		readReply(in).expect(t, 403)
	})
}

func TestStreamsAreFlushedAtOnce(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		events := make(chan string)
		a := tr.upstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
			maps.Copy(w.Header(), r.URL.Query())
			for range 2 {
				w.(http.Flusher).Flush()
				_, _ = io.WriteString(w, <-events)
			}
		})
		c := startCaddy(t, "resilient_proxy /timed %[1]s {\nflush_interval 20ms\n%[2]s\n}\nresilient_proxy %[1]s {\n%[2]s\n}", a, tr)
		for _, uri := range []string{"/", "/?Content-Type=text/event-stream&Content-Length=6", "/?Incremental=?1&Content-Length=6", "/timed?Content-Length=6"} {
			res := must(c.client.Get(c.url(uri))) // it returns while the stream is still silent
			for _, event := range []string{"one", "two"} {
				events <- event
				equal(t, "event", readText(res.Body, 3), event)
			}
			check(res.Body.Close())
		}
	})
}

func TestFullDuplex(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
			control := http.NewResponseController(w)
			_ = control.EnableFullDuplex()
			for piece := make([]byte, 4); control.Flush() == nil; {
				if _, err := io.ReadFull(r.Body, piece); err != nil {
					return
				}
				_, _ = w.Write(piece)
			}
		})
		for _, c := range []*instance{newCaddy(t), newCaddy(t).secure()} {
			c.start("log\nresilient_proxy %s {\n%s\n}", a, tr)
			source, sink := io.Pipe()
			res := must(c.client.Post(c.url("/"), "text/plain", source))
			for n := range 5 {
				must(fmt.Fprint(sink, "say", n))
				equal(t, "echo", readText(res.Body, 4), fmt.Sprint("say", n))
			}
			check(sink.Close())
			replyOf(res).expect(t, 200)
		}
	})
}

func TestTrailersCrossEveryTransport(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
			digests(w, r)
			w.(http.Flusher).Flush()
			w.Header().Set(http.TrailerPrefix+"X-Echo", r.Trailer.Get("X-Sum"))
		})
		c := newCaddy(t).secure().start("resilient_proxy %s %s {\nlb_policy first\n%s\n}", tr.dead(t, "dead"), a, tr)
		req := must(http.NewRequest("POST", c.url("/"), strings.NewReader("abc")))
		req.Trailer = http.Header{"X-Sum": {"42"}}
		equal(t, "trailer", c.send(req).expect(t, 200, digest("abc")).trailer.Get("X-Echo"), "42")
	})
}

func TestBufferedRequestGetsALength(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
		answers(200, fmt.Sprint("length ", r.ContentLength))(w, r)
	})
	_, in := startCaddy(t, "resilient_proxy %s {\nrequest_buffers unlimited\n}", a).dial(chunkedRequests[0])
	readReply(in).expect(t, 200, "length 4")
}

func TestHeadersAreExpandedForEachAttemptAndRoutesSeeOnlyTheLast(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").does(answers(503, "", "X-From: A", "X-Only-A: 1"))
	b := newUpstream(t, "B").does(func(w http.ResponseWriter, r *http.Request) {
		answers(404, "", "X-From: "+strings.Join(r.Header["X-To"], ","))(w, r)
	})
	c := startCaddy(t, `resilient_proxy %s %s {
		lb_policy first
		retry_on 503
		header_up +X-To {upstream_hostport}
		handle_response {
			respond "{rp.status_code} from {rp.header.X-From} after {rp.retries} {rp.header.X-Only-A}"
		}
	}`, a, b)
	equal(t, "body", c.get("/").body, "404 from "+b.address+" after 1 {http.reverse_proxy.header.X-Only-A}")
}

func TestPlaceholdersOutliveTheHandler(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) { answers(200, "", "X-Id: "+r.URL.Path)(w, r) })
	c := startCaddy(t, `log
		log_append id {rp.header.X-Id}
		log_append status {rp.status_code}
		log_append took {rp.duration_ms}
		log_append upstream_took {rp.upstream.duration}
		log_append trail {http.resilient_proxy.attempts}
		resilient_proxy %s`, a)
	c.get("/one")
	c.get("/two")
	c.awaitLog(`"id":"/two"`)
	contains(t, c.log.String(), `"id":"/one"`, `"trail":"`+a.address+" 200 ")
	equal(t, "unresolved placeholders", strings.Contains(c.log.String(), "null"), false)
}
