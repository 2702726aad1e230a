package transport

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// inlinesTLS reports whether the inline client honours the transport's TLS settings, if it has any.
func inlinesTLS(t *reverseproxy.HTTPTransport) bool {
	// read_timeout sets deadlines of its own, which would undo those with which it checks an idle connection.
	return t.TLS == nil || !strings.Contains(t.TLS.ServerName, "{") && cmp.Or(t.TLS.Renegotiation, "never") == "never" && t.ReadTimeout == 0
}

// handshake secures a new connection to host, or closes it.
func (c *Client) handshake(ctx context.Context, socket net.Conn, host string, http1Only bool) (*tls.Conn, error) {
	transport := c.http.Transport
	config := cmp.Or(transport.TLSClientConfig, new(tls.Config)).Clone()
	config.ServerName = cmp.Or(config.ServerName, host)
	if http1Only {
		config.NextProtos = nil
	}
	if timeout := transport.TLSHandshakeTimeout; timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	secure := tls.Client(socket, config)
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = socket.Close()
		return nil, err
	}
	return secure, nil
}

func choseHTTP2(conn net.Conn) bool {
	secure, ok := conn.(*tls.Conn)
	return ok && secure.ConnectionState().NegotiatedProtocol == "h2"
}

// dialTLS is the transport's TLS dialer. It is the only way to give net/http a
// connection on which the inline client found that the upstream chooses HTTP/2.
func (c *Client) dialTLS(ctx context.Context, network, address string) (net.Conn, error) {
	if dc, ok := ctx.Value(dialContextKey{}).(*dialContext); ok && dc.roundTrip != nil {
		if secure := dc.roundTrip.trip.handover.Swap(nil); secure != nil {
			dc.dials.Add(1)
			return secure, nil
		}
	}
	socket, err := c.http.Transport.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	host, _, _ := net.SplitHostPort(address)
	secure, err := c.handshake(ctx, socket, host, caddyhttp.GetVar(ctx, http1OnlyVar) == true)
	if err != nil {
		return nil, err
	}
	return secure, nil
}
