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

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wire"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

var errNotReady = errors.New("not ready")

// Probe asks one upstream one question.
type Probe struct {
	check    upstreams.Check
	kind     string
	question string

	interval, timeout time.Duration
	fails, passes     int

	client *wire.Client
	scheme string
	target *wire.Endpoint // instead of the upstream
	port   int

	uri             *url.URL
	method, body    string
	headers         http.Header
	status          int
	pattern         *regexp.Regexp
	maxBody         int64
	followRedirects bool
	service         string
}

func (p *Probe) ask(ctx context.Context, host *upstreams.Host) upstreams.Result {
	result := upstreams.Result{Host: host, Started: time.Now()}
	ctx, cancel := context.WithTimeout(probeContext(ctx, host), p.timeout)
	defer cancel()
	switch err := p.send(ctx, host); {
	case err == nil:
	case errors.Is(err, errNotReady):
		result.NotReady = true
	case ctx.Err() != nil || time.Since(result.Started) >= p.timeout:
		result.Failure = fmt.Sprintf("%s: no answer in %v", p.kind, p.timeout)
	default:
		if failure, ok := errors.AsType[*outcome.Error](err); ok {
			err = failure
			if string(failure.Class) == p.kind {
				err = failure.Err
			}
		}
		result.Failure = fmt.Sprintf("%s: %s", p.kind, outcome.Brief(err))
	}
	return result
}

func (p *Probe) send(ctx context.Context, host *upstreams.Host) (err error) {
	defer func() {
		if p := recover(); p != nil { // no server is above this goroutine to catch it
			err = fmt.Errorf("the transport panicked: %v", p)
		}
	}()
	endpoint, err := cmp.Or(p.target, host.Endpoint).WithPort(p.port)
	if err != nil {
		return err
	}
	switch p.kind {
	case Connect, TLS:
		if err := p.client.Ping(ctx, endpoint, p.kind == TLS); err != nil {
			return err
		}
		return nil
	case GRPC:
		return p.askGRPC(ctx, endpoint)
	default:
		return p.askHTTP(ctx, endpoint)
	}
}

// probeContext has what transports expect of a request from Caddy's server.
func probeContext(ctx context.Context, host *upstreams.Host) context.Context {
	repl := caddy.NewReplacer()
	repl.Set("http.reverse_proxy.active.target_upstream", host.Address)
	ctx = context.WithValue(ctx, caddy.ReplacerCtxKey, repl)
	ctx = context.WithValue(ctx, caddyhttp.ServerCtxKey, probeServer)
	return context.WithValue(ctx, caddyhttp.VarsCtxKey, map[string]any{caddyhttp.ClientIPVarKey: "127.0.0.1"})
}

var probeServer = new(caddyhttp.Server)
