package healthcheck

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
)

var errNotReady = errors.New("not ready")

// Probe asks one upstream one question.
type Probe struct {
	check       hosts.Check
	kind        string
	fingerprint string

	interval, timeout time.Duration
	fails, passes     int

	client, traffic *transport.Client
	scheme          string
	target          *transport.Endpoint // instead of the upstream
	port            int

	uri             *url.URL
	method, body    string
	headers         http.Header
	status          int
	pattern         *regexp.Regexp
	maxBody         int64
	followRedirects bool
	service         string
}

func (p *Probe) ask(ctx context.Context, host *hosts.Host) hosts.Result {
	result := hosts.Result{Host: host, Started: time.Now()}
	ctx, cancel := context.WithTimeout(probeContext(ctx, host), p.timeout)
	defer cancel()
	switch err := p.send(ctx, host); {
	case err == nil:
	case errors.Is(err, errNotReady):
		result.NotReady = true
	case ctx.Err() != nil || time.Since(result.Started) >= p.timeout:
		result.Failure = fmt.Sprintf("%s: no answer in %v", p.kind, p.timeout)
		result.Away = p.kind == Connect || p.kind == TLS
	default:
		if failure, ok := errors.AsType[*outcome.Error](err); ok {
			err, result.Inconclusive, result.Away = failure, failure.Class == outcome.Local, failure.Unreachable() || failure.HungUp()
			if string(failure.Class) == p.kind {
				err = failure.Err
			}
		}
		result.Failure = fmt.Sprintf("%s: %s", p.kind, outcome.Brief(err))
	}
	return result
}

func (p *Probe) send(ctx context.Context, host *hosts.Host) (err error) {
	defer func() {
		if p := recover(); p != nil { // no server is above this goroutine to catch it
			err = fmt.Errorf("the transport panicked: %v", p)
		}
	}()
	ownSocket := p.target == nil && p.port == 0
	// The traffic's idle connections may fill every slot that the upstream has.
	// So a probe uses one of them, as stock's does, or else has them closed if it is kept waiting.
	if ownSocket && p.client == p.traffic && p.kind != Connect && p.kind != TLS {
		return p.sendTo(ctx, host.Endpoint)
	}
	if ownSocket {
		defer time.AfterFunc(p.timeout/4, func() { p.traffic.CloseIdle(host.Endpoint) }).Stop()
	}
	endpoint, err := cmp.Or(p.target, host.Endpoint).WithPort(p.port)
	if err != nil {
		return err
	}
	err = p.sendTo(ctx, endpoint)
	// A unix socket has no ports, and stock ignores its check. So with nothing on that port of this machine, a connect decides.
	if failure, ok := errors.AsType[*outcome.Error](err); ok && failure.Class == outcome.Connect && p.port != 0 && caddy.IsUnixNetwork(host.Endpoint.Network) {
		return ping(ctx, p.traffic, host.Endpoint, false)
	}
	return err
}

func ping(ctx context.Context, client *transport.Client, endpoint *transport.Endpoint, handshake bool) error {
	if err := client.Ping(ctx, endpoint, handshake); err != nil {
		return err
	}
	return nil
}

func (p *Probe) sendTo(ctx context.Context, endpoint *transport.Endpoint) error {
	switch p.kind {
	case Connect, TLS:
		return ping(ctx, p.client, endpoint, p.kind == TLS)
	case GRPC:
		return p.askGRPC(ctx, endpoint)
	default:
		return p.askHTTP(ctx, endpoint)
	}
}

// probeContext has what transports expect of a request from Caddy's server.
func probeContext(ctx context.Context, host *hosts.Host) context.Context {
	repl := caddy.NewReplacer()
	repl.Set("http.reverse_proxy.active.target_upstream", host.Address)
	ctx = context.WithValue(ctx, caddy.ReplacerCtxKey, repl)
	ctx = context.WithValue(ctx, caddyhttp.ServerCtxKey, probeServer)
	return context.WithValue(ctx, caddyhttp.VarsCtxKey, map[string]any{caddyhttp.ClientIPVarKey: "127.0.0.1"})
}

var probeServer = new(caddyhttp.Server)
