package healthcheck

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
)

const (
	defaultMaxBody = 16 << 20
	maxDrained     = 64 << 10

	// Stock's probes have this, and upstreams' log filters may rely on it.
	userAgent = "Go-http-client/1.1"
)

func (p *Probe) askHTTP(ctx context.Context, endpoint *transport.Endpoint) error {
	repl := ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	req, err := p.newRequest(ctx, endpoint, p.method, p.uri, []byte(repl.ReplaceKnown(p.body, "")))
	if err != nil {
		return err
	}
	client := http.Client{Transport: sender{p.client, endpoint}}
	if !p.followRedirects {
		client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	}
	res, err := client.Do(req)
	if err != nil {
		return err
	}
	defer func() {
		if res.ContentLength > 0 && res.ContentLength <= maxDrained {
			_, _ = io.Copy(io.Discard, res.Body) // only so that the connection can be used again
		}
		_ = res.Body.Close()
	}()
	switch {
	case p.check == hosts.Readiness && res.StatusCode == http.StatusServiceUnavailable:
		return errNotReady
	case !caddyhttp.StatusCodeMatches(res.StatusCode, cmp.Or(p.status, 2)):
		return fmt.Errorf("status %d", res.StatusCode)
	case p.pattern == nil:
		return nil
	}
	body, err := readBody(res, cmp.Or(max(p.maxBody, 0), defaultMaxBody))
	if err == nil && !p.pattern.Match(body) {
		return errors.New("the body does not match health_body")
	}
	return err
}

func readBody(res *http.Response, limit int64) ([]byte, error) {
	body, err := io.ReadAll(io.LimitReader(res.Body, limit))
	if err != nil {
		return nil, outcome.Cut(err)
	}
	return body, nil
}

func (p *Probe) newRequest(ctx context.Context, endpoint *transport.Endpoint, method string, uri *url.URL, body []byte) (*http.Request, error) {
	target := url.URL{Scheme: "http", Host: endpoint.URLHost(), Path: uri.Path, RawQuery: uri.RawQuery}
	req, err := http.NewRequestWithContext(ctx, method, target.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	repl := ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
	for name, values := range p.headers {
		for _, value := range values {
			req.Header.Add(repl.ReplaceAll(name, ""), repl.ReplaceKnown(value, ""))
		}
	}
	req.Host = cmp.Or(req.Header.Get("Host"), req.Host)
	req.Header.Del("Host")
	if _, ok := req.Header["User-Agent"]; !ok {
		req.Header.Set("User-Agent", userAgent)
	}
	return req, nil
}

// sender sends every request, redirected ones too, to one endpoint.
type sender struct {
	client   *transport.Client
	endpoint *transport.Endpoint
}

func (s sender) RoundTrip(req *http.Request) (*http.Response, error) {
	out := req.Clone(req.Context())
	out.Host, out.Proto, out.RequestURI = cmp.Or(req.Host, req.URL.Host), "HTTP/1.1", req.URL.RequestURI()
	out.URL.Scheme, out.URL.Host = "", ""
	if err := http1.Validate(out); err != nil {
		return nil, err
	}
	var body http1.Body
	if req.ContentLength > 0 {
		content, err := io.ReadAll(req.Body)
		if err != nil {
			return nil, err
		}
		body = fixedBody(content)
	}
	ctx := context.WithValue(req.Context(), caddyhttp.OriginalRequestCtxKey, *out)
	for fresh := false; ; fresh = true {
		trip := transport.Trip{Client: s.client, Endpoint: s.endpoint, Request: out, Body: body, Fresh: fresh}
		res, err := trip.Do(ctx, nil)
		if err == nil {
			return res, nil
		}
		if !err.Stale || fresh {
			return nil, err
		}
	}
}

type fixedBody []byte

func (b fixedBody) Small() ([]byte, bool) { return b, true }
func (fixedBody) Intact() bool            { return true }
func (fixedBody) Broken() bool            { return false }

func (b fixedBody) Open(http.Header) (io.ReadCloser, error) {
	return io.NopCloser(bytes.NewReader(b)), nil
}
