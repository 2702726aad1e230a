package caddytest

import (
	"bufio"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/netutil"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// upstream is a server that can be stopped, restarted and told how to behave.
// It prints as its address. Unless told otherwise, it answers with its name.
type upstream struct {
	t             *testing.T
	name, address string
	transport     transport
	server        *http.Server
	listener      net.Listener
	slots         int // the most connections that it accepts at once, if not 0
	configure     func(*http.Server)
	listening     func(net.Listener)

	hits, conns, open atomic.Int64 // requests other than probes; connections ever, and now
	probes            atomic.Int64
	handlers          sync.Map // by path; "" for any other
}

// transport is a way for the proxy to reach an upstream.
type transport struct {
	name, options string
	tls, http2    bool
}

var (
	inline     = transport{name: "inline"}
	netHTTP    = transport{name: "net/http", options: "expect_continue_timeout 1ns"}
	limited    = transport{name: "limited", options: "max_conns_per_host 1000\nkeepalive_idle_conns 1000"}
	overTLS    = transport{name: "TLS", options: "tls_insecure_skip_verify", tls: true}
	netHTTPS   = transport{name: "net/http TLS", options: overTLS.options + "\n" + netHTTP.options, tls: true}
	overH2C    = transport{name: "h2c", options: "versions h2c", http2: true}
	overH2     = transport{name: "HTTP/2", options: "tls_insecure_skip_verify", tls: true, http2: true}
	http1      = []transport{inline, netHTTP, overTLS, netHTTPS}
	plainHTTP1 = []transport{inline, netHTTP}
	transports = []transport{inline, netHTTP, overTLS, netHTTPS, overH2C, overH2}
)

func forEach(t *testing.T, transports []transport, test func(*testing.T, transport)) {
	t.Parallel()
	for _, tr := range transports {
		t.Run(tr.name, func(t *testing.T) {
			t.Parallel()
			test(t, tr)
		})
	}
}

// forAll is forEach for a test that mostly waits, and so need not take turns for the cores.
func forAll(t *testing.T, transports []transport, test func(*testing.T, transport)) {
	t.Parallel()
	var tests sync.WaitGroup
	for _, tr := range transports {
		tests.Go(func() { t.Run(tr.name, func(t *testing.T) { test(t, tr) }) })
	}
	tests.Wait()
}

// with is the transport's block.
func (tr transport) with(options ...string) string {
	return "transport http {\n" + tr.options + "\n" + strings.Join(options, "\n") + "\n}"
}

func (tr transport) String() string { return tr.with() }

// dead is an upstream that has not started.
func (tr transport) dead(t *testing.T, name string) *upstream {
	u := &upstream{t: t, name: name, address: mock.FreeAddress(), transport: tr}
	t.Cleanup(u.stop)
	return u
}

func (tr transport) upstream(t *testing.T, name string) *upstream { return tr.dead(t, name).start() }

func newUpstream(t *testing.T, name string) *upstream { return inline.upstream(t, name) }

func newUpstreams(t *testing.T) (a, b, c *upstream) {
	return newUpstream(t, "A"), newUpstream(t, "B"), newUpstream(t, "C")
}

// blackHole is an upstream that never answers a connect.
func blackHole(t *testing.T) *upstream {
	u := inline.dead(t, "hole")
	hole := must(mock.BlackHole(u.address))
	t.Cleanup(func() { check(hole.Close()) })
	return u
}

func (u *upstream) String() string { return u.address }

func (u *upstream) start() *upstream {
	network, address := "tcp", u.address
	if path, ok := strings.CutPrefix(address, "unix/"); ok {
		network, address = "unix", path
	}
	var listener net.Listener
	var config net.ListenConfig
	config.SetMultipathTCP(false) // such a listener cannot be told to drop packets
	eventually(u.t, "the address is free", func() bool {
		var err error
		listener, err = config.Listen(context.Background(), network, address)
		return err == nil
	})
	server := &http.Server{Handler: u, Protocols: new(http.Protocols), ConnState: func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			u.conns.Add(1)
			u.open.Add(1)
		case http.StateClosed, http.StateHijacked:
			u.open.Add(-1)
		}
	}}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(u.transport.http2)
	server.Protocols.SetUnencryptedHTTP2(u.transport.http2)
	server.TLSConfig = &tls.Config{Certificates: []tls.Certificate{mock.Certificate()}, ClientAuth: tls.RequestClientCert}
	if u.configure != nil {
		u.configure(server)
	}
	if u.listening != nil {
		u.listening(listener)
	}
	if u.slots > 0 {
		listener = netutil.LimitListener(listener, u.slots)
	}
	u.server, u.listener = server, listener
	go func() {
		if u.transport.tls {
			_ = server.ServeTLS(listener, "", "")
		} else {
			_ = server.Serve(listener)
		}
	}()
	return u
}

func (u *upstream) stop() {
	if u.server != nil {
		_ = u.listener.Close() // the server may not have reached it yet
		_ = u.server.Close()
	}
}

func (u *upstream) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	isProbe := r.URL.Path == "/health" || r.URL.Path == "/ready"
	handler, _ := u.handlers.Load(r.URL.Path)
	if isProbe {
		u.probes.Add(1)
	} else if u.hits.Add(1); handler == nil {
		handler, _ = u.handlers.Load("")
	}
	if handler, _ := handler.(http.HandlerFunc); handler != nil {
		handler(w, r)
		return
	}
	_, _ = io.Copy(io.Discard, r.Body)
	_, _ = io.WriteString(w, u.name)
}

// on sets the handler of one path, and does that of any but the probes'. nil restores the default.
func (u *upstream) on(path string, handler http.HandlerFunc) *upstream {
	u.handlers.Store(path, handler)
	return u
}

func (u *upstream) does(handler http.HandlerFunc) *upstream { return u.on("", handler) }

func (u *upstream) count() int { return int(u.hits.Load()) }

// awaitProbes waits for n more.
func (u *upstream) awaitProbes(n int64) {
	u.t.Helper()
	until := u.probes.Load() + n
	eventually(u.t, u.name+" is probed", func() bool { return u.probes.Load() >= until })
}

func answers(status int, body string, headers ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		for _, header := range headers {
			name, value, _ := strings.Cut(header, ": ")
			w.Header().Add(name, value)
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

func resets(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	mock.Reset(w)
}

func hangs(_ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	<-r.Context().Done()
}

func after(delay time.Duration, handler http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-time.After(delay):
			handler(w, r)
		case <-r.Context().Done():
		}
	}
}

// until answers once for each value sent, or for ever once the channel is closed.
func until(released <-chan struct{}) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-released:
			_, _ = io.WriteString(w, "released")
		case <-r.Context().Done():
		}
	}
}

// together answers once n requests have come.
func together(n int64) http.HandlerFunc {
	var seen atomic.Int64
	all := make(chan struct{})
	return func(w http.ResponseWriter, r *http.Request) {
		if seen.Add(1) == n {
			close(all)
		}
		until(all)(w, r)
	}
}

// times uses handler for n requests, and then answers "ok".
func times(n int64, handler http.HandlerFunc) http.HandlerFunc {
	var seen atomic.Int64
	return func(w http.ResponseWriter, r *http.Request) {
		if seen.Add(1) <= n {
			handler(w, r)
		} else {
			answers(200, "ok")(w, r)
		}
	}
}

func digests(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	_, _ = io.WriteString(w, digest(string(body)))
}

func digest(body string) string { return fmt.Sprintf("%d:%x", len(body), sha256.Sum256([]byte(body))) }

func noise(size int) string {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(content)
	return string(content)
}

// rawUpstream hands each connection to serve.
func rawUpstream(t *testing.T, serve func(net.Conn, *bufio.Reader)) *upstream {
	u := inline.dead(t, "raw")
	listener := must(net.Listen("tcp", u.address))
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			u.conns.Add(1)
			go func() {
				defer conn.Close()
				_ = conn.SetDeadline(time.Now().Add(3 * patience))
				serve(conn, bufio.NewReader(conn))
			}()
		}
	}()
	return u
}

// dial opens a raw connection to the main site and sends text on it.
func (c *instance) dial(text string) (net.Conn, *bufio.Reader) { return dial(c.t, c.address, text) }

func dial(t *testing.T, address, text string) (net.Conn, *bufio.Reader) {
	conn := must(net.Dial("tcp", address))
	t.Cleanup(func() { _ = conn.Close() })
	check(conn.SetDeadline(time.Now().Add(patience)))
	must(io.WriteString(conn, text))
	return conn, bufio.NewReader(conn)
}

func readReply(in *bufio.Reader) reply {
	res, err := http.ReadResponse(in, nil)
	if err != nil {
		return reply{err: err}
	}
	return replyOf(res)
}
