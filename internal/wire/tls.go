package wire

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"os"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// inlinesTLS reports whether the inline client honours the transport's TLS settings, if it has any.
func inlinesTLS(t *reverseproxy.HTTPTransport) bool {
	// read_timeout sets deadlines of its own, which would undo holdsNothing's.
	return t.TLS == nil || !strings.Contains(t.TLS.ServerName, "{") && cmp.Or(t.TLS.Renegotiation, "never") == "never" && t.ReadTimeout == 0
}

// handshake secures a new connection. If the upstream chooses HTTP/2, the connection
// goes to Caddy's transport, as does each later trip there, and the result is nil.
func (c *Client) handshake(ctx context.Context, socket net.Conn, e *Endpoint) (*tls.Conn, *outcome.Error) {
	transport := c.http.Transport
	config := cmp.Or(transport.TLSClientConfig, new(tls.Config)).Clone()
	config.ServerName = cmp.Or(config.ServerName, e.Host)
	if timeout := transport.TLSHandshakeTimeout; timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	secure := tls.Client(socket, config)
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = socket.Close()
		return nil, outcome.Handshake(err)
	}
	if secure.ConnectionState().NegotiatedProtocol != "h2" {
		return secure, nil
	}
	e.http2With.Store(c.id)
	if adopt := transport.TLSNextProto["h2"]; adopt != nil {
		adopt(e.Address, secure)
	} else {
		_ = secure.Close()
	}
	return nil, nil
}

// holdsNothing reports whether a TLS connection has no bytes that it took from the socket and has not given us.
func holdsNothing(secure *tls.Conn) bool {
	_ = secure.SetReadDeadline(time.Unix(1, 0)) // if this fails, the connection is closed
	var one [1]byte
	_, err := secure.Read(one[:])
	return errors.Is(err, os.ErrDeadlineExceeded) && secure.SetReadDeadline(time.Time{}) == nil
}
