package caddytest

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quic-go/quic-go/http3"
	"golang.org/x/net/http2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func TestHTTP2IsSpokenOverTLS(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		a := overH2.upstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) { answers(200, r.Proto)(w, r) })
		c := startCaddy(t, "%s %s {\n%s\n}", proxy, a, overH2)
		equal(t, "requests over HTTP/2", c.tally(3)["HTTP/2.0"], 3)
		equal(t, "connections", a.conns.Load(), 1)
		c.reload("%s %s {\n%s\n}", proxy, a, overH2.with("versions 1.1"))
		c.get("/").expect(t, 200, "HTTP/1.1")
	})
}

// framed is an HTTP/2 upstream that calls greet on each connection, and then answer on each request.
func (tr transport) framed(t *testing.T, greet func(*http2.Framer), answer func(f *http2.Framer, stream uint32)) *upstream {
	return rawUpstream(t, func(conn net.Conn, in *bufio.Reader) {
		if tr.tls {
			conn = tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{mock.Certificate()}, NextProtos: []string{"h2"}})
			in = bufio.NewReader(conn)
		}
		_, _ = in.Discard(len(http2.ClientPreface))
		framer := http2.NewFramer(conn, in)
		_ = framer.WriteSettings()
		greet(framer)
		for {
			frame, err := framer.ReadFrame()
			if err != nil {
				return
			}
			if frame.Header().Type == http2.FrameHeaders {
				answer(framer, frame.Header().StreamID)
			}
		}
	})
}

func writeOK(f *http2.Framer, stream uint32) {
	const status200 = 0x88 // in HPACK's static table
	_ = f.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: []byte{status200}, EndStream: true, EndHeaders: true})
}

func refuseStream(f *http2.Framer, stream uint32) {
	_ = f.WriteRSTStream(stream, http2.ErrCodeRefusedStream)
}

// withOneStream takes one request at a time on each connection. Go's server would end some that are over its limit with PROTOCOL_ERROR.
func (tr transport) withOneStream(t *testing.T, delay time.Duration) *upstream {
	var mu sync.Mutex
	busy := make(map[*http2.Framer]bool)
	return tr.framed(t, func(f *http2.Framer) {
		_ = f.WriteSettings(http2.Setting{ID: http2.SettingMaxConcurrentStreams, Val: 1})
	}, func(f *http2.Framer, stream uint32) {
		mu.Lock()
		defer mu.Unlock()
		if busy[f] {
			refuseStream(f, stream)
			return
		}
		busy[f] = true
		time.AfterFunc(delay, func() {
			mu.Lock()
			defer mu.Unlock()
			delete(busy, f)
			writeOK(f, stream)
		})
	})
}

// Go gives a new HTTP/2 connection to any request, so the one that dialled it may find no stream left.
func TestBurstThatContendsForStreamsNeedsNoRetry(t *testing.T) {
	t.Parallel()
	c := startCaddy(t, "respond ok")
	for _, delay := range []time.Duration{time.Millisecond, time.Second} {
		for _, site := range []struct {
			upstream  *upstream
			transport string
			size      int
		}{
			{overH2C.withOneStream(t, delay), overH2C.with(), 100},
			{overH2.withOneStream(t, delay), overH2.with(), 24},
			{overH2C.upstream(t, "A").does(after(delay, answers(200, ""))), overH2C.with("keepalive off"), 100},
			{overH2C.upstream(t, "A").does(after(delay, answers(200, "", "Connection: close"))), overH2C.with(), 50},
		} {
			c.reload("resilient_proxy %s {\nlb_retries 0\n%s\n}", site.upstream, site.transport)
			equal(t, fmt.Sprintf("failed of %d that take %v, with %s", site.size, delay, site.transport), atOnce(site.size, c.inARow(2)), 0)
		}
	}
	equal(t, "changes of state", strings.Count(c.log.String(), "state changed"), 0)
}

func TestUpstreamThatSendsGoAwayIsLeftForItsPeer(t *testing.T) {
	forEach(t, []transport{overH2C, overH2}, func(t *testing.T, tr transport) {
		b, c := tr.upstream(t, "B").does(digests), startCaddy(t, "respond ok")
		for _, code := range []http2.ErrCode{http2.ErrCodeNo, http2.ErrCodeInternal} {
			goAway := func(f *http2.Framer) { _ = f.WriteGoAway(0, code, nil) }
			for _, a := range []*upstream{
				tr.framed(t, goAway, func(*http2.Framer, uint32) {}),
				tr.framed(t, func(*http2.Framer) {}, func(f *http2.Framer, _ uint32) { goAway(f) }),
			} {
				c.reload("resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\n%s\n}", a, b, tr)
				for _, body := range []string{"", "pay", "pay", noise(30 << 10)} {
					c.do("POST", "/", body).expect(t, 200, digest(body))
				}
				between(t, "connections", int(a.conns.Load()), 1, 12) // two for each request, and pings
			}
		}
		a := tr.framed(t, func(f *http2.Framer) { _ = f.WriteGoAway(0, http2.ErrCodeNo, nil) }, func(*http2.Framer, uint32) {})
		c.reload("resilient_proxy %s {\n%s\n}", a, tr)
		c.get("/").expectError(t, 502, "connection_refused")
		between(t, "connections with no peer", int(a.conns.Load()), 1, 16) // two for each of six attempts, and pings

		// This GOAWAY says that the request may have run.
		a = tr.framed(t, func(*http2.Framer) {}, func(f *http2.Framer, stream uint32) {
			_ = f.WriteGoAway(stream, http2.ErrCodeInternal, nil)
			_ = f.WriteRSTStream(stream, http2.ErrCodeProtocol)
		})
		before := b.count()
		c.reload("resilient_proxy %s %s {\nlb_policy first\n%s\n}", a, b, tr)
		c.do("POST", "/", "pay").expect(t, 502)
		equal(t, "repeats", b.count()-before+int(a.conns.Load())-1, 0)
	})
}

// Each request may take the streams of the others, about to be refused, as a sign that it is serving.
func TestBurstLeavesAnUpstreamThatSendsGoAway(t *testing.T) {
	t.Parallel()
	const size = 32
	for _, delay := range []time.Duration{0, 200 * time.Millisecond} {
		a := overH2C.framed(t, func(*http2.Framer) {}, func(f *http2.Framer, _ uint32) {
			time.Sleep(delay) // the load under test
			_ = f.WriteGoAway(0, http2.ErrCodeNo, nil)
		})
		c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\n%s\n}", a, overH2C.upstream(t, "B"), overH2C)
		equal(t, "failed", atOnce(size, c.post), 0)
		between(t, "connections with a delay of "+delay.String(), int(a.conns.Load()), 1, 20*size)
	}
}

// Each request may take the streams that others get as a sign that it only lost a connection to them.
// Stock is left out, since it dials such an upstream thousands of times.
func TestUpstreamThatShedsStreamsOnNewConnectionsIsLeftForItsPeer(t *testing.T) {
	t.Parallel()
	const clients, each, capacity = 16, 10, 2
	for name, shed := range map[string]func(*http2.Framer, uint32){
		"REFUSED_STREAM": refuseStream,
		"GOAWAY":         func(f *http2.Framer, _ uint32) { _ = f.WriteGoAway(0, http2.ErrCodeNo, nil) },
	} {
		var busy atomic.Int64
		a := overH2C.framed(t, func(*http2.Framer) {}, func(f *http2.Framer, stream uint32) {
			defer busy.Add(-1)
			if busy.Add(1) > capacity {
				shed(f, stream)
				return
			}
			time.Sleep(100 * time.Millisecond) // the load under test
			writeOK(f, stream)
		})
		b := overH2C.upstream(t, "B").does(after(100*time.Millisecond, answers(200, "")))
		c := startCaddy(t, "resilient_proxy %s %s {\n%s\n}", a, b, overH2C.with("keepalive off"))
		equal(t, "failed with "+name, atOnce(clients, c.inARow(each)), 0)
		between(t, "requests at the peer with "+name, b.count(), clients*each/2, clients*each)
		between(t, "connections with "+name, int(a.conns.Load()), 1, 5*clients*each)
	}
}

func TestConnectionDialledAfterAGoAwayIsUsed(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		for _, tr := range []transport{overH2C, overH2} {
			var streams atomic.Int64
			a := tr.framed(t, func(*http2.Framer) {}, func(f *http2.Framer, stream uint32) {
				if streams.Add(1) == 1 {
					_ = f.WriteGoAway(0, http2.ErrCodeNo, nil)
					return
				}
				writeOK(f, stream)
			})
			startCaddy(t, "%s %s {\nlb_retries 0\n%s\n}", proxy, a, tr).get("/").expect(t, 200)
			equal(t, "connections over "+tr.name, a.conns.Load(), 2)
		}
	})
}

func TestOnlyUpstreamThatRefusesAStreamIsTriedAgain(t *testing.T) {
	onBoth(t, func(t *testing.T, proxy string) {
		var streams atomic.Int64
		a := overH2C.framed(t, func(*http2.Framer) {}, func(f *http2.Framer, stream uint32) {
			if streams.Add(1)%2 == 1 {
				refuseStream(f, stream)
				return
			}
			writeOK(f, stream)
		})
		c := startCaddy(t, "%s h2c://%s {\nfail_duration 1h\n}", proxy, a)
		equal(t, "served", c.tally(5)[""], 5)
	})
}

func TestHeaderOverTheUpstreamsLimitIsTheClientsFault(t *testing.T) {
	forEach(t, []transport{overH2C, overH2}, func(t *testing.T, tr transport) {
		a, b := tr.dead(t, "A"), tr.dead(t, "B")
		a.configure = func(s *http.Server) { s.MaxHeaderBytes = 8 << 10 }
		b.configure = a.configure
		c := startCaddy(t, "resilient_proxy %s %s {\nfail_duration 1h\nlb_policy round_robin\nheader_up Transfer-Encoding {query.te}\n%s\n}", a.start(), b.start(), tr)
		for _, size := range []int{10 << 10, 60 << 10, 10 << 10, 60 << 10} { // before and after the limit is known
			c.get("/", "Cookie: a="+strings.Repeat("x", size)).expect(t, 431)
			equal(t, "states", c.state(a).State+c.state(b).State, "healthyhealthy")
		}
		c.get("/?te=gzip").expectError(t, 400, "http_request_error")
		equal(t, "states", c.state(a).State+c.state(b).State, "healthyhealthy")
		c.get("/").expect(t, 200)
	})
}

func TestInvalidTrailerNameIsTheClientsFault(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		c := startCaddy(t, "resilient_proxy %s {\nfail_duration 1h\n%s\n}", tr.upstream(t, "A"), tr)
		_, in := c.dial(request("POST /", "Transfer-Encoding: chunked", "Trailer: a b", "", "0\r\n\r\n"))
		readReply(in).expect(t, 400)
		c.get("/").expect(t, 200)
	})
}

func serveHTTP3(t *testing.T, u *upstream) *http3.Server {
	server := &http3.Server{Handler: u, TLSConfig: &tls.Config{Certificates: []tls.Certificate{mock.Certificate()}}}
	packets := must(net.ListenPacket("udp", u.address))
	go func() { _ = server.Serve(packets) }()
	t.Cleanup(func() {
		_ = server.Close()
		_ = packets.Close()
	})
	return server
}

func TestPOSTAfterAnHTTP3UpstreamsGracefulStopGoesToItsPeer(t *testing.T) {
	t.Parallel()
	a, b := inline.dead(t, "A"), inline.dead(t, "B").does(digests)
	stopping := serveHTTP3(t, a)
	serveHTTP3(t, b)
	c := startCaddy(t, "resilient_proxy https://%s https://%s {\nlb_policy first\ntransport http {\nversions 3\ntls_insecure_skip_verify\n}\n}", a, b)
	c.get("/").expect(t, 200, "A")
	check(stopping.Shutdown(t.Context()))
	c.do("POST", "/", "pay").expect(t, 200, digest("pay"))
}

func TestRefusedClientCertificateIsUnsent(t *testing.T) {
	forEach(t, []transport{overTLS, netHTTPS, overH2}, func(t *testing.T, tr transport) {
		certificate, key := certificateFiles(t)
		a, b := tr.dead(t, "A"), tr.upstream(t, "B").does(digests)
		a.configure = func(s *http.Server) {
			s.TLSConfig.ClientAuth, s.TLSConfig.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool()
		}
		a.start()
		c := startCaddy(t, "respond ok")
		for _, option := range []string{"", "tls_client_auth " + certificate + " " + key} {
			c.reload("resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\n%s\n}", a, b, tr.with(option))
			for range 10 {
				for _, body := range []string{"", "pay", noise(30 << 10)} {
					c.do("POST", "/", body).expect(t, 200, digest(body))
				}
			}
		}
		c.reload("resilient_proxy %s %s {\nhealth_check tls\n%s%s\n}", a, b, often, tr)
		c.awaitState(a, "unhealthy")
		contains(t, c.state(a).Reason, "tls: ", "certificate")
		equal(t, "the peer's state", c.state(b).State, "healthy")
	})
}

// With many requests at once, an HTTP/2 connection's writes are gathered.
func TestManyRequestsAtOnceShareAnHTTP2Connection(t *testing.T) {
	forEach(t, []transport{overH2C, overH2}, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A").does(digests).on("/hang", hangs)
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		var waiting []<-chan reply
		for range 16 {
			waiting = append(waiting, later(func() reply { return c.do("POST", "/hang", "pay") }))
		}
		eventually(t, "they are at the upstream", func() bool { return a.count() == len(waiting) })
		c.get("/").expect(t, 200) // it does not wait for company

		var turn atomic.Int64
		atOnce(60, func() reply {
			body := noise([]int{1, 100, 16<<10 - 9, 31 << 10, 33 << 10, 300 << 10}[turn.Add(1)%6])
			return c.do("POST", "/", body).expect(t, 200, digest(body))
		})
		a.stop()
		for _, r := range waiting {
			receive(t, r).expect(t, 502)
		}
		equal(t, "requests at the upstream", a.count(), 16+1+60)
	})
}
