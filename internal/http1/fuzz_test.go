package http1

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

func addResponses(f *testing.F) {
	for _, seed := range []string{
		"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nETag: \"a\"\r\nx-a:  b\t\r\nX-A: c\r\nConnection: Keep-Alive\r\n\r\nok",
		"HTTP/1.1 404 \r\nContent-Length: 0\r\nKeep-Alive: timeout=5\r\n\r\nstray",
		"HTTP/1.1 200 OK\r\nContent-Length: 9\r\nX: a\r\n b\r\n\r\nshort",
		"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
		"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nX: y\r\n\r\n",
		"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n",
		"HTTP/1.0 200 OK\nContent-Encoding: gzip\n\n\x1f\x8b",
		"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\nPragma: no-cache\r\n\r\n",
	} {
		f.Add([]byte(seed))
	}
}

func describe(res *http.Response, in *bufio.Reader) string {
	body, err := io.ReadAll(res.Body)
	rest, _ := io.ReadAll(in)
	return fmt.Sprintf("%q %d %s %q %d %v %v %v %q %v %q",
		res.Status, res.StatusCode, res.Proto, res.Header, res.ContentLength, res.Close, res.TransferEncoding, res.Trailer, body, err, rest)
}

// The shortcut must agree with net/http on whatever it takes, and must not touch what it leaves.
func FuzzPlainResponse(f *testing.F) {
	addResponses(f)
	f.Fuzz(func(t *testing.T, wire []byte) {
		x, in := Exchange{Request: &http.Request{Method: http.MethodGet}}, bufio.NewReader(bytes.NewReader(wire))
		_, _ = in.Peek(1)
		if buffered := in.Buffered(); !x.readPlainResponse(in) {
			if in.Buffered() != buffered || len(x.header) > 0 {
				t.Fatal("it left something behind")
			}
			return
		}
		reference := bufio.NewReader(bytes.NewReader(wire))
		res, err := http.ReadResponse(reference, x.Request)
		if err != nil {
			t.Fatal("net/http refuses it:", err)
		}
		defer res.Body.Close()
		if got, want := describe(&x.response, in), describe(res, reference); got != want {
			t.Fatalf("got  %s\nwant %s", got, want)
		}
	})
}

type playback struct {
	net.Conn
	*strings.Reader
	closed bool
}

func (p *playback) Read(b []byte) (int, error) { return p.Reader.Read(b) }
func (*playback) Write(b []byte) (int, error)  { return len(b), nil }

func (p *playback) Close() error {
	p.closed = true
	return nil
}

// Whatever an upstream says, its connection ends up closed, or idle with nothing left in hand.
func FuzzResponseReader(f *testing.F) {
	addResponses(f)
	options := &Options{Transport: &http.Transport{MaxIdleConnsPerHost: 1, MaxResponseHeaderBytes: 512}, Yield: func() {}}
	f.Fuzz(func(t *testing.T, wire []byte) {
		socket, pool := &playback{Reader: strings.NewReader(string(wire))}, &Pool{sweeping: true} // so that no timer starts
		c := pool.NewConn(socket, sockets.NewWatcher(nil, nil), options)
		x := Exchange{Request: &http.Request{Method: http.MethodGet, URL: &url.URL{Path: "/"}}}
		res, failure := x.Do(t.Context(), c)
		if failure == nil && CheckStatus(x.Request, res) != nil {
			_ = res.Body.Close()
			return
		}
		var bodyErr error
		if failure == nil {
			_, bodyErr = io.Copy(io.Discard, res.Body)
			_ = res.Body.Close()
			if res.StatusCode < 200 || res.StatusCode > 999 {
				t.Fatal("status", res.StatusCode)
			}
		} else if !failure.Sent || !failure.UpstreamFault() {
			t.Fatal("misclassified:", failure)
		}
		idle := len(pool.conns) == 1
		if idle == socket.closed || idle && (failure != nil || c.in.Buffered() > 0 || bodyErr != nil && !res.Uncompressed) {
			t.Fatalf("idle %v and closed %v, after %v and %v", idle, socket.closed, failure, bodyErr)
		}
	})
}
