package caddytest

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// scripted answers /bad with script, and any other path with that path.
func scripted(t *testing.T, script func(net.Conn)) *upstream {
	return rawUpstream(t, func(conn net.Conn, in *bufio.Reader) {
		for misbehaved := false; ; {
			req, err := http.ReadRequest(in)
			switch {
			case err != nil:
				return
			case misbehaved:
				t.Error("a connection was used again after it had misbehaved")
			case req.URL.Path == "/bad":
				misbehaved = true
				script(conn)
			default:
				_, _ = fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(req.URL.Path), req.URL.Path)
			}
		}
	})
}

func says(text string) func(net.Conn) {
	return func(conn net.Conn) { _, _ = io.WriteString(conn, text) }
}

func repeats(start, text string) func(net.Conn) {
	return func(conn net.Conn) {
		_, err := io.WriteString(conn, start)
		for n := 0; err == nil && n < 1_000_000; n++ {
			_, err = io.WriteString(conn, text)
		}
	}
}

func TestMisbehavingUpstreamGetsAClearErrorAndLosesItsConnection(t *testing.T) {
	forEach(t, plainHTTP1, func(t *testing.T, tr transport) {
		c := startCaddy(t, "respond ok")
		for name, script := range map[string]func(net.Conn){
			"conflicting lengths": says("HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab"),
			"negative length":     says("HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n"),
			"unknown coding":      says("HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n"),
			"not HTTP":            says("SSH-2.0-OpenSSH\r\n\r\n"),
			"bare CR in a value":  says("HTTP/1.1 200 OK\r\nX: a\rSet-Cookie: b\r\nContent-Length: 0\r\n\r\n"),
			"unrequested 101":     says("HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"),
			"bare 101":            says("HTTP/1.1 101 Switching Protocols\r\n\r\n"),
			"status 099":          says("HTTP/1.1 099 Low\r\nContent-Length: 0\r\n\r\n"),
			"endless headers":     repeats("HTTP/1.1 200 OK\r\n", "X-Again: and again\r\n"),
			"endless line":        repeats("HTTP/1.1 200 OK\r\nX: ", "long"),
			"endless 1xx":         repeats("", "HTTP/1.1 102 Processing\r\n\r\n"),
		} {
			t.Log(name)
			c.reload("resilient_proxy %s {\n%s\n}", scripted(t, script), tr.with("max_response_header 64KB"))
			c.get("/first").expect(t, 200, "/first")
			conn, in := c.dial("GET /bad HTTP/1.1\r\nHost: x\r\n\r\n")
			r := readReply(in)
			for r.status == 102 {
				r = readReply(in)
			}
			check(conn.Close())
			errorType := "http_protocol_error"
			if name == "endless headers" || name == "endless line" {
				errorType = "http_response_header_section_size"
			}
			r.expectError(t, 502, errorType)
			c.get("/next").expect(t, 200, "/next")
		}
	})
}

func TestStrayBytesReachNoOtherClient(t *testing.T) {
	t.Parallel()
	const answer, stray = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nsecret"
	delivered, written := make(chan struct{}), make(chan struct{})
	c := startCaddy(t, "resilient_proxy %s", scripted(t, says(answer+stray)))
	c.get("/bad").expect(t, 200, "ok")
	c.do("POST", "/mine", "").expect(t, 200, "/mine")
	c.do("HEAD", "/bad", "").expect(t, 200)
	c.do("POST", "/mine", "").expect(t, 200, "/mine")

	c.reload("resilient_proxy %s", scripted(t, func(conn net.Conn) {
		says(answer)(conn)
		<-delivered
		says(stray)(conn)
		close(written)
	}))
	c.get("/bad").expect(t, 200, "ok")
	close(delivered)
	receive(t, written)
	c.do("POST", "/mine", "").expect(t, 200, "/mine")
}

func TestStallAtAnyPointEndsAtItsTimeout(t *testing.T) {
	forEach(t, plainHTTP1, func(t *testing.T, tr transport) {
		c := startCaddy(t, "respond ok")
		for _, timeout := range []string{"read_timeout 300ms", "response_header_timeout 300ms"} {
			for _, start := range []string{"", "HTTP/1.1 2", "HTTP/1.1 200 OK\r\nX: ", "HTTP/1.1 200 OK\r\nX: y\r\n"} {
				t.Logf("%s after %q", timeout, start)
				c.reload("resilient_proxy %s {\n%s\n}", scripted(t, says(start)), tr.with(timeout))
				c.get("/bad").expectError(t, 504, "http_response_timeout")
			}
		}
		c.reload("resilient_proxy %s {\n%s\n}", scripted(t, says("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf")), tr.with("read_timeout 300ms"))
		r := c.get("/bad")
		equal(t, "reply", fmt.Sprint(r.body, " ", r.err), "half unexpected EOF")

		deaf := rawUpstream(t, func(net.Conn, *bufio.Reader) { <-t.Context().Done() })
		c.reload("resilient_proxy %s {\n%s\n}", deaf, tr.with("write_timeout 300ms"))
		c.upload(50<<20).expectError(t, 504, "http_response_timeout")
	})
}

// upload sends size bytes while it waits for the reply.
func (c *instance) upload(size int64) reply {
	conn, in := c.dial(fmt.Sprintf("PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n", size))
	defer conn.Close()
	go func() { _, _ = io.CopyN(conn, mock.Zeros{}, size) }()
	return readReply(in)
}

func TestEarlyRefusalOfAnUploadIsPrompt(t *testing.T) {
	forEach(t, plainHTTP1, func(t *testing.T, tr transport) {
		a := rawUpstream(t, func(conn net.Conn, in *bufio.Reader) {
			if _, err := http.ReadRequest(in); err == nil {
				says("HTTP/1.1 413 Content Too Large\r\nContent-Length: 7\r\n\r\ntoo big")(conn)
				<-t.Context().Done()
			}
		})
		c := startCaddy(t, "log\nresilient_proxy %s {\nlb_retry_match method PUT\nlb_retries 3\nfail_duration 1m\n%s\n}", a, tr)
		for range 3 {
			c.upload(50<<20).expect(t, 413, "too big")
		}
		_, in := c.dial("PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 100000\r\n\r\nand then the client stalls")
		readReply(in).expect(t, 413, "too big")
		equal(t, "connections", a.conns.Load(), 4)
		equal(t, "last error", c.state(a).LastError, "")
	})
}

func TestUpstreamThatDiesMidBodyAbortsTheClient(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		seen := make(chan struct{})
		a, b := tr.upstream(t, "A").does(func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, "so far")
			w.(http.Flusher).Flush()
			<-seen
			panic(http.ErrAbortHandler)
		}), tr.upstream(t, "B")
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\n%s\n}\nhandle_errors {\nrespond appended\n}", a, b, tr)
		res := must(c.client.Get(c.url("/")))
		equal(t, "the start", readText(res.Body, 6), "so far")
		close(seen)
		r := replyOf(res)
		equal(t, "the rest", fmt.Sprint(r.body, r.err), "unexpected EOF")
		equal(t, "requests at B", b.count(), 0)
		contains(t, c.state(a).LastError, "response body")
	})
}

func readText(from io.Reader, size int) string {
	text := make([]byte, size)
	must(io.ReadFull(from, text))
	return string(text)
}

func TestNoPlaceholderPutsALineBreakOnTheWire(t *testing.T) {
	forEach(t, plainHTTP1, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
			answers(200, r.Header.Get("Injected"))(w, r)
		})
		c := startCaddy(t, "respond ok")
		for _, option := range []string{
			"header_up X {query.q}", "header_up {query.q} x", "header_up Host {query.q}", "header_up User-Agent {query.q}",
			"method {query.q}", "rewrite /{query.q}", "rewrite /?{query.q}", "header_down X {query.q}",
		} {
			c.reload("resilient_proxy %s {\n%s\n%s\n}", a, option, tr)
			r := c.get("/?q=a%0D%0AInjected:%20yes%0D%0AX:")
			if r.status != 200 && r.status != 400 || strings.Contains(r.body, "yes") || r.header.Get("Injected") != "" {
				t.Errorf("%s: got %v", option, r)
			}
		}
	})
}

func TestSlowClientIsNotTheUpstreamsFault(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").does(digests)
	c := startCaddy(t, "resilient_proxy %s {\nfail_duration 1m\ntransport http {\nresponse_header_timeout 300ms\n}\n}", a)
	conn, in := c.dial("PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 4\r\n\r\nab")
	time.Sleep(600 * time.Millisecond) // the pause is the input
	must(io.WriteString(conn, "cd"))
	readReply(in).expect(t, 200, digest("abcd"))
}

func TestStrayBytesInsideTLSReachNoOtherClient(t *testing.T) {
	t.Parallel()
	a := overTLS.upstream(t, "A").on("/bad", func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := w.(http.Hijacker).Hijack()
		defer conn.Close()
		// The body is read in one piece of exactly its size, so the rest stays in the TLS layer.
		says("HTTP/1.1 200 OK\r\nContent-Length: 300\r\n\r\n" + noise(300) + "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nsecret")(conn)
		_, _ = io.Copy(io.Discard, conn)
	})
	c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, overTLS.with("read_buffer 64"))
	c.get("/bad").expect(t, 200, noise(300))
	equal(t, "the next response", c.do("POST", "/", "").body, "A")
}

func TestCutOffHeaderHasItsOwnErrorType(t *testing.T) {
	forEach(t, plainHTTP1, func(t *testing.T, tr transport) {
		c := startCaddy(t, "respond ok")
		for _, start := range []string{"HTTP/1.1 2", "HTTP/1.1 200 OK\r\nCu", "HTTP/1.1 200 OK\r\nX: y\r\n"} {
			a := scripted(t, func(conn net.Conn) {
				says(start)(conn)
				_ = conn.Close()
			})
			c.reload("resilient_proxy %s {\n%s\n}", a, tr)
			c.get("/bad").expectError(t, 502, "http_response_incomplete")
			c.reload("resilient_proxy %s {\nerror_status http_protocol_error 503\n%s\n}", a, tr)
			c.get("/bad").expectError(t, 503, "http_response_incomplete")
		}
	})
}

func TestHandshakeTimeoutIsA504(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		silent := rawUpstream(t, func(_ net.Conn, in *bufio.Reader) { _, _ = io.Copy(io.Discard, in) })
		c := startCaddy(t, "respond ok")
		for _, option := range []string{"", netHTTP.options, "tls_server_name {host}"} {
			c.reload("%s %s {\n%s\n}", proxy, silent, overTLS.with(option, "tls_timeout 100ms"))
			c.get("/").expect(t, 504)
		}
	})
}
