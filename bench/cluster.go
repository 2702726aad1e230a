package main

import (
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

const serviceTime, slowTime = 5 * time.Millisecond, 300 * time.Millisecond

type behaviour int32

const (
	normal      behaviour = iota
	hangs                 // probes too
	unavailable           // 503, to probes too
	resets                // 30% of requests
	slow
	stalls // on 3% of requests
	lies   // only the health endpoint fails
)

// cluster is three upstreams, and a count of what they were asked.
type cluster struct {
	nodes []*node

	mu       sync.Mutex
	received int
	posts    map[string]int // a POST that an upstream has read counts as run, whatever it answers
}

type node struct {
	*cluster
	address   string
	behaviour atomic.Int32
	server    *http.Server
	hole      io.Closer
}

func newCluster() *cluster {
	c := &cluster{posts: make(map[string]int)}
	for range 3 {
		n := &node{cluster: c, address: mock.FreeAddress()}
		n.start()
		c.nodes = append(c.nodes, n)
	}
	return c
}

func (c *cluster) addresses() (addresses []string) {
	for _, n := range c.nodes {
		addresses = append(addresses, n.address)
	}
	return addresses
}

func (c *cluster) close() {
	for _, n := range c.nodes {
		n.crash()
		if n.hole != nil {
			check(n.hole.Close())
		}
	}
}

func (n *node) start() {
	listener, server := must(net.Listen("tcp", n.address)), &http.Server{Handler: n}
	n.server = server
	go func() { _ = server.Serve(listener) }()
}

func (n *node) crash() { _ = n.server.Close() }

func (n *node) dropSYNs() {
	n.crash()
	n.hole = must(mock.BlackHole(n.address))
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
	default:
		time.Sleep(serviceTime)
	}
}
