package transport

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// With TLS 1.3, a server refuses a client's certificate only after the client has finished its
// handshake. A check waits for that: twice as long as connecting took, and at least this.
const minRefusalWait = 50 * time.Millisecond

var errClosedAfterHandshake = errors.New("the upstream closed the connection after the handshake, as when it refuses our client certificate")

// Ping opens a connection to e and closes it. With handshake, it completes TLS first.
func (c *Client) Ping(ctx context.Context, e *Endpoint, handshake bool) *outcome.Error {
	c = cmp.Or(c.pinger, c)
	err := c.ping(ctx, e, handshake)
	if err != nil && err.Class == outcome.Local {
		closeAllIdle()
		err = c.ping(ctx, e, handshake)
	}
	return err
}

func (c *Client) ping(ctx context.Context, e *Endpoint, handshake bool) *outcome.Error {
	if c.speaks("3") {
		return c.pingQUIC(ctx, e)
	}
	if !handshake && !c.UsesProxy(e) {
		conn, err := c.connect(ctx, e)
		if err == nil {
			_ = conn.Close()
		}
		return err
	}
	target := &url.URL{Scheme: "http", Host: e.hostPort()}
	if c.UsesTLS(e) {
		target.Scheme = "https"
	}
	dc, start := newDialContext(ctx, e), time.Now()
	conn, err := c.http.Transport.NewClientConn(dc.traced(), target.Scheme, target.Host)
	if err != nil {
		return dc.connectError(err, c)
	}
	defer conn.Close()
	if handshake {
		return awaitRefusal(ctx, conn, max(2*time.Since(start), minRefusalWait))
	}
	// net/http tunnels through an HTTP proxy only for TLS, so it has not reached a plain upstream yet.
	if proxy, _ := c.proxyFor((&http.Request{URL: target}).WithContext(dc)); target.Scheme == "http" && proxy != nil && proxy.Scheme != "socks5" && proxy.Scheme != "socks5h" {
		return c.pingThroughProxy(ctx, e)
	}
	return nil
}

func awaitRefusal(ctx context.Context, conn *http.ClientConn, wait time.Duration) *outcome.Error {
	if deadline, ok := ctx.Deadline(); ok {
		wait = min(wait, time.Until(deadline)/2)
	}
	closed := make(chan struct{})
	noteClosed := sync.OnceFunc(func() { close(closed) })
	conn.SetStateHook(func(conn *http.ClientConn) {
		if conn.Err() != nil {
			noteClosed()
		}
	})
	select {
	case <-closed:
	case <-time.After(wait):
	}
	if conn.Err() != nil {
		return outcome.Handshake(errClosedAfterHandshake)
	}
	return nil
}

// pingThroughProxy asks a forward proxy to connect. Many allow CONNECT to
// port 443 only, and those are asked to forward an OPTIONS request instead.
func (c *Client) pingThroughProxy(ctx context.Context, e *Endpoint) *outcome.Error {
	for _, req := range []*http.Request{
		{Method: http.MethodConnect, URL: &url.URL{Opaque: e.hostPort()}},
		{Method: http.MethodOptions, URL: &url.URL{Path: "/"}},
	} {
		req.URL.Scheme, req.URL.Host, req.Header, req.Close = "http", e.hostPort(), http.Header{}, true
		res, err := c.http.Transport.RoundTrip(req.WithContext(newDialContext(ctx, e)))
		if err != nil {
			return outcome.Dial(err)
		}
		_ = res.Body.Close()
		switch status := res.StatusCode; {
		case status >= 502 && status <= 504, status == http.StatusProxyAuthRequired, status == 500 && req.Method == http.MethodConnect:
			return outcome.Dial(fmt.Errorf("the forward proxy answered %d", status))
		case status < 300:
			return nil
		}
	}
	return nil
}

func (c *Client) pingQUIC(ctx context.Context, e *Endpoint) *outcome.Error {
	config := new(tls.Config)
	if base := c.http.Transport.TLSClientConfig; base != nil {
		config = base.Clone()
	}
	config.NextProtos = []string{http3.NextProtoH3}
	config.ServerName = newDialContext(ctx, e).replacer().ReplaceAll(config.ServerName, "")
	conn, err := quic.DialAddr(ctx, e.Address, config, nil)
	if err != nil {
		return quicError(err)
	}
	_ = conn.CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeNoError), "")
	return nil
}

// quicError classifies a failure to connect over QUIC, where that is the TLS handshake.
func quicError(err error) *outcome.Error {
	if _, isDNS := errors.AsType[*net.DNSError](err); outcome.IsTimeout(err) && !isDNS {
		return outcome.Handshake(err)
	}
	return outcome.Dial(err)
}
