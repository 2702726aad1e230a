package main

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

const (
	serviceTime, slowTime = 5 * time.Millisecond, 300 * time.Millisecond
	idleTimeout           = 2 * time.Second
)

var page, download = make([]byte, 200), make([]byte, 512<<10)

// layout is a cluster's shape.
type layout uint8

const (
	threeUpstreams layout = iota
	oneUpstream
	behindForwarder // one
	withBackup      // one, and its backup
)

type behaviour int32

const (
	normal      behaviour = iota
	hangs                 // probes too
	unavailable           // 503, to probes too
	resets                // 30% of requests
	slow
	stalls  // on 3% of requests
	lies    // only the health endpoint fails
	cuts    // 30% of responses, half way
	expires // a connection that has been idle for idleTimeout, just as a request comes
)

// cluster is some upstreams, and a count of what they were asked.
type cluster struct {
	nodes     []*node
	addresses []string // for the proxy
	backup    string
	closers   []io.Closer

	mu       sync.Mutex
	received int
	posts    map[string]int // a POST that an upstream has read counts as run, whatever it answers
}

type node struct {
	*cluster
	address   string
	behaviour atomic.Int32
	server    *http.Server
	conns     sync.Map // of *net.TCPConn
}

func newCluster(shape layout) *cluster {
	c := &cluster{posts: make(map[string]int)}
	for range map[layout]int{threeUpstreams: 3, oneUpstream: 1, behindForwarder: 1, withBackup: 2}[shape] {
		n := &node{cluster: c, address: mock.FreeAddress()}
		n.start()
		c.nodes, c.addresses = append(c.nodes, n), append(c.addresses, n.address)
	}
	if shape == withBackup {
		c.addresses, c.backup = c.addresses[:1], c.addresses[1]
	}
	if shape == behindForwarder {
		c.addresses[0] = mock.FreeAddress()
		c.closers = append(c.closers, must(mock.Forwarder(c.addresses[0], c.nodes[0].address)))
	}
	return c
}

func (c *cluster) close() {
	for _, n := range c.nodes {
		n.crash()
	}
	for _, closer := range c.closers {
		check(closer.Close())
	}
}

// usedKey finds when a connection last had a request.
type usedKey struct{}

func (n *node) start() {
	listener, server := must(net.Listen("tcp", n.address)), &http.Server{Handler: n}
	n.server = server
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		n.conns.Store(conn, true)
		return context.WithValue(ctx, usedKey{}, new(time.Time))
	}
	go func() { _ = server.Serve(listener) }()
}

func (n *node) crash() { _ = n.server.Close() }

func (n *node) dropSYNs() {
	n.crash()
	n.closers = append(n.closers, must(mock.BlackHole(n.address)))
}

func (n *node) losePackets() {
	for conn := range n.conns.Range {
		_ = mock.DropPackets(conn.(*net.TCPConn), true) // it may have closed
	}
}

// kill is a crash, and a start 1.5 s later.
func (n *node) kill() {
	n.crash()
	time.Sleep(1500 * time.Millisecond)
	n.start()
}

// restart stops gracefully, and is back a second later.
func (n *node) restart() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = n.server.Shutdown(ctx)
	<-ctx.Done()
	n.crash()
	n.start()
}

func (n *node) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	b, isProbe := behaviour(n.behaviour.Load()), r.URL.Path == "/health"
	used := r.Context().Value(usedKey{}).(*time.Time)
	if b == expires && !used.IsZero() && time.Since(*used) >= idleTimeout {
		mock.Reset(w)
		return
	}
	defer func() { *used = time.Now() }()
	_, _ = io.Copy(io.Discard, r.Body)
	if !isProbe {
		n.mu.Lock()
		n.received++
		if r.Method == http.MethodPost {
			n.posts[r.URL.Path]++
		}
		n.mu.Unlock()
	}
	switch {
	case b == hangs:
		<-r.Context().Done()
		panic(http.ErrAbortHandler)
	case b == unavailable, b == lies && isProbe:
		w.WriteHeader(http.StatusServiceUnavailable)
	case isProbe:
	case b == resets && rand.Float64() < 0.3:
		mock.Reset(w)
	case b == slow, b == stalls && rand.Float64() < 0.03:
		time.Sleep(slowTime)
	case b == cuts && rand.Float64() < 0.3:
		serveContent(halfWriter{w}, r)
	default:
		serveContent(w, r)
	}
}

func serveContent(w http.ResponseWriter, r *http.Request) {
	time.Sleep(serviceTime)
	content := page
	if r.URL.RawQuery == "download" {
		content = download
	}
	w.Header().Set("Etag", `"1"`)
	http.ServeContent(w, r, "file.bin", time.Time{}, bytes.NewReader(content))
}

// halfWriter sends half of its first write, and then hangs up.
type halfWriter struct{ http.ResponseWriter }

func (w halfWriter) Write(p []byte) (int, error) {
	_, _ = w.ResponseWriter.Write(p[:len(p)/2])
	_ = http.NewResponseController(w.ResponseWriter).Flush()
	panic(http.ErrAbortHandler)
}
