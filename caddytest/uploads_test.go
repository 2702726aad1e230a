package caddytest

import (
	"bufio"
	"io"
	"net"
	"net/http"
	"testing"
	"time"
)

// webhook answers at once, and then reads the body.
func webhook(t *testing.T, response string) (*upstream, <-chan string) {
	bodies := make(chan string, 100)
	return rawUpstream(t, func(conn net.Conn, in *bufio.Reader) {
		for {
			req, err := http.ReadRequest(in)
			if err != nil {
				return
			}
			says(response)(conn)
			body, _ := io.ReadAll(req.Body)
			bodies <- digest(string(body))
		}
	}), bodies
}

var acceptances = []string{
	"HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n",
	"HTTP/1.1 202 Accepted\r\nContent-Length: 2\r\n\r\nok",
	"HTTP/1.1 202 Accepted\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
}

// postInTwo pauses in the middle of the body.
func (c *instance) postInTwo(body string, pause time.Duration) reply {
	source, sink := io.Pipe()
	go func() {
		_, _ = io.WriteString(sink, body[:len(body)/2])
		time.Sleep(pause) // the pause is the input
		_, _ = io.WriteString(sink, body[len(body)/2:])
		_ = sink.Close()
	}()
	req := must(http.NewRequest("POST", c.url("/"), source))
	req.ContentLength = int64(len(body))
	return c.send(req)
}

// net/http gives such an upload 50 ms, which a busy machine can miss, so its paths need only deliver most.
func TestUploadOutlastsAnEarlyAcceptance(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		c, body := startCaddy(t, "respond ok"), noise(30<<10)
		for _, tr := range plainHTTP1 {
			for _, response := range acceptances[:2] {
				a, bodies := webhook(t, response)
				c.reload("%s %s {\n%s\n}", proxy, a, tr)
				whole, least := 0, 5
				for range 20 {
					if c.postInTwo(body, 20*time.Millisecond).status == 202 && receive(t, bodies) == digest(body) {
						whole++
					}
				}
				if proxy == ours && tr == inline {
					least = 20
				}
				between(t, "whole uploads over "+tr.name, whole, least, 20)
			}
		}
	})
}

func TestSlowUploadOutlastsAnEarlyAcceptance(t *testing.T) {
	t.Parallel()
	body := noise(30 << 10)
	for _, c := range []*instance{newCaddy(t), newCaddy(t).secure()} {
		c.start("respond ok")
		for _, response := range acceptances {
			for _, route := range []string{"", "handle_response {\nrespond 202\n}"} {
				a, bodies := webhook(t, response)
				c.reload("resilient_proxy %s {\n%s\n}", a, route)
				c.postInTwo(body, 150*time.Millisecond).expect(t, 202)
				equal(t, "the upload", receive(t, bodies), digest(body))
			}
		}
	}

	a, bodies := webhook(t, acceptances[1])
	conn, in := startCaddy(t, "resilient_proxy %s", a).dial("POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 4\r\n\r\nab")
	readReply(in).expect(t, 202, "ok")
	must(io.WriteString(conn, "cd"))
	equal(t, "an upload that waits for the response", receive(t, bodies), digest("abcd"))
}

func TestStreamThatWaitsForTheResponseToEndGetsIt(t *testing.T) {
	t.Parallel()
	a, _ := webhook(t, acceptances[2])
	_, in := startCaddy(t, "resilient_proxy %s", a).dial(request("POST /", "Transfer-Encoding: chunked", "", "2\r\nab\r\n"))
	readReply(in).expect(t, 202, "ok")
}

func TestHeaderDoesNotWaitForASmallBody(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		const header = "POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 3\r\n\r\n"
		a := newUpstream(t, "A").does(digests)
		c := startCaddy(t, "%s %s", proxy, a)
		conn, in := c.dial(header)
		eventually(t, "A has the header", func() bool { return a.count() == 1 })
		must(io.WriteString(conn, "pay"))
		readReply(in).expect(t, 200, digest("pay"))
		if proxy == ours {
			c.reload("resilient_proxy %s {\nretry_timeout 200ms\n}", a)
			_, in = c.dial(header)
			readReply(in).expectError(t, 504, "http_response_timeout")
			equal(t, "state", c.state(a).State, "healthy")
		}
	})
}
