// Package proxy is the HTTP side of a request: it prepares what goes upstream,
// has package retries get a response, and gives that to the client.
// What it puts on either wire is what stock reverse_proxy would.
package proxy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/headers"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// Proxy serves one handler's requests.
type Proxy struct {
	// Stock holds the options that are reverse_proxy's own. Its methods are not used.
	Stock *reverseproxy.Handler
	Forwarding
	// Backends has those with a transport or header_up of their own, by name.
	Backends    map[string]*Forwarding
	Retries     *retries.Policy
	ErrorStatus map[outcome.Type]int
	Logger      *zap.Logger

	// These are set once the whole config is known, before the first request.
	Pool    *upstreams.Pool
	History *history.History

	trusted          []netip.Prefix
	changesHeaders   bool // for some backend
	requestBuffers   int64
	responseBuffers  int64
	needsLength      bool // some transport cannot send a body of unknown length
	buffersByDefault bool // only because of that
	copiesResponse   bool // some handle_response route has a copy_response
	debug            bool
}

// Forwarding is how requests go to a backend.
type Forwarding struct {
	Client *transport.Client
	// RequestOps are a backend's own. Provision puts the transport's and the pool's before them.
	RequestOps []*headers.HeaderOps
}

func (p *Proxy) forwarding(l *upstreams.Lease) *Forwarding {
	if p.Backends == nil {
		return &p.Forwarding
	}
	return cmp.Or(p.Backends[l.Backend()], &p.Forwarding)
}

func (p *Proxy) forwardings(yield func(*Forwarding) bool) {
	if !yield(&p.Forwarding) {
		return
	}
	for _, f := range p.Backends {
		if !yield(f) {
			return
		}
	}
}

// Provision prepares the stock options.
func (p *Proxy) Provision(ctx caddy.Context) error {
	s := p.Stock
	for _, expression := range s.TrustedProxies {
		prefix, err := caddyhttp.CIDRExpressionToPrefix(expression)
		if err != nil {
			return fmt.Errorf("trusted_proxies: %w", err)
		}
		p.trusted = append(p.trusted, prefix)
	}
	if err := p.provisionHeaders(ctx); err != nil {
		return fmt.Errorf("headers: %w", err)
	}
	if s.Rewrite != nil {
		if err := s.Rewrite.Provision(ctx); err != nil {
			return fmt.Errorf("rewrite: %w", err)
		}
	}
	for i := range s.HandleResponse {
		if err := p.provisionResponseHandler(ctx, &s.HandleResponse[i]); err != nil {
			return fmt.Errorf("handle_response %d: %w", i, err)
		}
	}
	p.provisionBuffers()
	p.debug = p.Logger.Core().Enabled(zap.DebugLevel)
	return nil
}

func (p *Proxy) provisionHeaders(ctx caddy.Context) error {
	pool := cmp.Or(p.Stock.Headers, new(headers.Handler))
	for f := range p.forwardings {
		ops := []*headers.HeaderOps{nil, pool.Request}
		if t, ok := f.Client.Transport.(reverseproxy.RequestHeaderOpsTransport); ok {
			ops[0] = t.RequestHeaderOps()
		}
		f.RequestOps = slices.DeleteFunc(append(ops, f.RequestOps...), func(o *headers.HeaderOps) bool { return o == nil })
		for _, o := range f.RequestOps {
			if err := o.Provision(ctx); err != nil {
				return err
			}
			p.changesHeaders = true
		}
	}
	return pool.Provision(ctx)
}

func (p *Proxy) provisionBuffers() {
	p.requestBuffers, p.responseBuffers = p.Stock.RequestBuffers, p.Stock.ResponseBuffers
	if p.requestBuffers < 0 || p.responseBuffers < 0 {
		p.Logger.Warn("buffering has no limit, so a large body can use up all memory")
	}
	// A body is prepared before its backend is known, so it is buffered if any of them needs that.
	for f := range p.forwardings {
		if t, ok := f.Client.Transport.(reverseproxy.ContentLengthRequiredTransport); ok && t.RequiresContentLength() {
			p.needsLength = true
		}
		if t, ok := f.Client.Transport.(reverseproxy.BufferedTransport); ok {
			request, response := t.DefaultBufferSizes()
			p.requestBuffers, p.responseBuffers = cmp.Or(p.requestBuffers, request), cmp.Or(p.responseBuffers, response)
		}
	}
	p.buffersByDefault = p.needsLength && p.Stock.RequestBuffers == 0
}
