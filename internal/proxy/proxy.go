// Package proxy is the HTTP side of a request: it prepares what goes upstream,
// has package retries get a response, and gives that to the client.
// What it puts on either wire is what stock reverse_proxy would.
package proxy

import (
	"fmt"
	"net/netip"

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
	Stock       *reverseproxy.Handler
	Client      *transport.Client
	Retries     *retries.Policy
	ErrorStatus map[outcome.Type]int
	Logger      *zap.Logger

	// These are set once the whole config is known, before the first request.
	Pool    *upstreams.Pool
	History *history.History

	trusted          []netip.Prefix
	requestOps       []*headers.HeaderOps // the transport's, then the operator's
	requestBuffers   int64
	responseBuffers  int64
	needsLength      bool // the transport cannot send a body of unknown length
	buffersByDefault bool // only because of that
	copiesResponse   bool // some handle_response route has a copy_response
	debug            bool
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
	if t, ok := p.Client.Transport.(reverseproxy.RequestHeaderOpsTransport); ok {
		if ops := t.RequestHeaderOps(); ops != nil {
			if err := ops.Provision(ctx); err != nil {
				return err
			}
			p.requestOps = append(p.requestOps, ops)
		}
	}
	if p.Stock.Headers == nil {
		return nil
	}
	if ops := p.Stock.Headers.Request; ops != nil {
		p.requestOps = append(p.requestOps, ops)
	}
	return p.Stock.Headers.Provision(ctx)
}

func (p *Proxy) provisionBuffers() {
	p.requestBuffers, p.responseBuffers = p.Stock.RequestBuffers, p.Stock.ResponseBuffers
	if p.requestBuffers < 0 || p.responseBuffers < 0 {
		p.Logger.Warn("buffering has no limit, so a large body can use up all memory")
	}
	if t, ok := p.Client.Transport.(reverseproxy.ContentLengthRequiredTransport); ok {
		p.needsLength = t.RequiresContentLength()
	}
	if t, ok := p.Client.Transport.(reverseproxy.BufferedTransport); ok {
		request, response := t.DefaultBufferSizes()
		if p.requestBuffers == 0 {
			p.requestBuffers, p.buffersByDefault = request, p.needsLength
		}
		if p.responseBuffers == 0 {
			p.responseBuffers = response
		}
	}
}
