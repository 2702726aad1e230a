package upstreams

import (
	"fmt"
	"net/http"
	"net/url"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/stats"
)

// All that a request does under the registry's lock, with a little that it does outside.
func BenchmarkRegistryLock(b *testing.B) {
	for _, size := range []int{1, 3, 1000} {
		for _, learns := range []bool{false, true} {
			b.Run(fmt.Sprintf("upstreams=%d/adaptive_limit=%t", size, learns), func(b *testing.B) {
				rules := hosts.Rules{EjectUnreachable: true, EjectFaulty: true, HidesFaults: true, LearnsLimit: learns}
				p := newTestPool(b, Config{Backends: []*Backend{staticBackend(0, size)}, Policy: policy(b, "adaptive"), Rules: rules, Hold: time.Second})
				r := &http.Request{Method: http.MethodGet, URL: &url.URL{Path: "/"}}
				b.RunParallel(func(pb *testing.PB) {
					s := new(Selection)
					for seed := uint64(0); pb.Next(); seed++ {
						now := time.Now()
						*s = Selection{Protect: true}
						s.Start(p, r, true, seed, now)
						lease, _ := s.Acquire(b.Context(), now, now, nil)
						lease.Report(hosts.Report{Status: http.StatusOK, Waited: time.Millisecond}, now)
						lease.Release()
					}
				})
			})
		}
	}
}

func BenchmarkHistoryLock(b *testing.B) {
	h, now := history.New(), time.Now()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			h.NoteRequest(now)
			h.NoteResult(stats.Served, "", time.Millisecond, now)
		}
	})
}
