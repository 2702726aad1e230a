package caddytest

import (
	"context"
	"crypto/tls"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/coder/websocket"
	"github.com/quic-go/quic-go/http3"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

type socket struct {
	*websocket.Conn
	ctx context.Context
}

func (c *instance) dialSocket() (socket, error) {
	conn, _, err := websocket.Dial(c.t.Context(), "ws://"+c.address+"/ws", nil)
	if err != nil {
		return socket{}, err
	}
	conn.SetReadLimit(-1)
	c.t.Cleanup(func() { _ = conn.CloseNow() })
	return socket{conn, c.t.Context()}, nil
}

func (c *instance) socket() socket { return must(c.dialSocket()) }

func (s socket) read() (string, error) {
	ctx, cancel := context.WithTimeout(s.ctx, patience)
	defer cancel()
	_, message, err := s.Read(ctx)
	return string(message), err
}

func (s socket) echo(message string) (string, error) {
	if err := s.Write(s.ctx, websocket.MessageBinary, []byte(message)); err != nil {
		return "", err
	}
	return s.read()
}

func (s socket) expectEcho(t *testing.T, message string) {
	t.Helper()
	if got, err := s.echo(message); got != message {
		t.Fatalf("got %.20q and %v, want an echo", got, err)
	}
}

func (s socket) expectGoingAway(t *testing.T) {
	t.Helper()
	_, err := s.read()
	equal(t, "close status", websocket.CloseStatus(err), websocket.StatusGoingAway)
}

func (u *upstream) echoing() *upstream { return u.on("/ws", mock.EchoWebSocket) }

func TestWebSocket(t *testing.T) {
	forEach(t, []transport{inline, netHTTP, overTLS, overH2}, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").echoing()
		c := startCaddy(t, "log\nresilient_proxy %s %s {\nlb_policy first\nretry_timeout 5s\n%s\n}", tr.dead(t, "dead"), a, tr)
		s := c.socket()
		for _, size := range []int{0, 125, 126, 70_000, 3 << 20} {
			s.expectEcho(t, noise(size))
		}
		equal(t, "work", [2]int{c.state(a).InFlight, c.state(a).Streams}, [2]int{0, 1})
		c.terminate()
		s.expectGoingAway(t)
	})
}

func TestStreamTimeoutAndBufferSize(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").echoing()
	c := startCaddy(t, "resilient_proxy %s {\nstream_timeout 1s\nstream_buffer_size 16\n}", a)
	c.socket().expectEcho(t, noise(1000))
	eventually(t, "the stream ends", func() bool { return c.state(a).Streams == 0 })
}

func TestUpgradeCarriesEarlyBytesAndHalfCloses(t *testing.T) {
	forEach(t, http1, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(func(w http.ResponseWriter, _ *http.Request) {
			conn, buffers, _ := w.(http.Hijacker).Hijack()
			defer conn.Close()
			_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: shell\r\n\r\nhello ")
			heard, _ := io.ReadAll(buffers)
			_, _ = conn.Write(heard)
		})
		conn, in := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr).dial("GET / HTTP/1.1\r\nHost: x\r\nConnection: upgrade\r\nUpgrade: shell\r\n\r\nearly")
		readReply(in).expect(t, 101)
		check(conn.(interface{ CloseWrite() error }).CloseWrite())
		equal(t, "the rest", string(must(io.ReadAll(in))), "hello early")
	})
}

// A text frame "hi" with a masking key of zeros, and its echo.
const maskedHi, unmaskedHi = "\x81\x82\x00\x00\x00\x00hi", "\x81\x02hi"

func TestWebSocketFromAnHTTP2Client(t *testing.T) {
	t.Parallel()
	c := newCaddy(t).secure().start("resilient_proxy %s", newUpstream(t, "A").echoing())
	config := trustMock()
	config.NextProtos, config.ServerName = []string{"h2"}, "localhost"
	plain, _ := c.dial("")
	conn := tls.Client(plain, config)
	must(io.WriteString(conn, http2.ClientPreface))
	framer := http2.NewFramer(conn, conn)
	check(framer.WriteSettings())
	var block lockedBuffer
	encoder := hpack.NewEncoder(&block)
	for _, field := range [][2]string{
		{":method", "CONNECT"}, {":protocol", "websocket"}, {":scheme", "https"}, {":authority", c.address}, {":path", "/ws"}, {"sec-websocket-version", "13"},
	} {
		check(encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]}))
	}
	check(framer.WriteHeaders(http2.HeadersFrameParam{StreamID: 1, BlockFragment: []byte(block.String()), EndHeaders: true}))
	check(framer.WriteData(1, false, []byte(maskedHi)))
	for {
		if data, ok := must(framer.ReadFrame()).(*http2.DataFrame); ok {
			equal(t, "echo", string(data.Data()), unmaskedHi)
			return
		}
	}
}

func TestHTTP3Client(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A").echoing().does(func(w http.ResponseWriter, r *http.Request) {
		answers(200, r.Header.Get("Via")+" "+r.Method+" "+r.Header.Get("Content-Length")+strings.Join(r.TransferEncoding, ""))(w, r)
	})
	c := newCaddy(t).secure().start("resilient_proxy %s", a)
	transport := &http3.Transport{TLSClientConfig: trustMock()}
	defer transport.Close()
	c.client = &http.Client{Transport: transport, Timeout: patience}
	equal(t, "GET", c.get("/").body, "3.0 Caddy GET ")
	equal(t, "POST", c.do("POST", "/", "abc").body, "3.0 Caddy POST 3")

	source, sink := io.Pipe()
	defer sink.Close()
	req := must(http.NewRequestWithContext(t.Context(), http.MethodConnect, c.url("/ws"), source))
	req.Proto, req.Header = "websocket", http.Header{"Sec-Websocket-Version": {"13"}}
	res := must(c.client.Do(req))
	defer res.Body.Close()
	must(io.WriteString(sink, maskedHi))
	equal(t, "echo", readText(res.Body, len(unmaskedHi)), unmaskedHi)
}

func TestIdleWebSocketKeepsNoLargeBuffer(t *testing.T) {
	t.Parallel()
	const sockets = 300
	c := startCaddy(t, "resilient_proxy %s", newUpstream(t, "A").echoing())
	before := c.footprint()
	for range sockets {
		s := c.socket()
		for _, size := range []int{100_000, 1, 1, 1, 1} { // its buffers grow, and shrink again
			s.expectEcho(t, noise(size))
		}
	}
	between(t, "KiB of heap for each", (c.footprint().heapKiB-before.heapKiB)/sockets, 1, 21)
}
