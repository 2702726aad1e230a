package wire

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"sync/atomic"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// watchedSocket lies under net/http, and makes up for two things that it does with HTTP/1.
type watchedSocket struct {
	net.Conn
	// net/http reports a broken connection only once its read of the request body
	// returns, at the client's next byte. So closing the socket closes the body.
	body atomic.Pointer[io.Closer]
	// It reports a timeout in the middle of a line as a malformed line.
	timedOut atomic.Bool
}

func dialWatched(dial dialFunc) dialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &watchedSocket{Conn: conn}, nil
	}
}

// socketUnder returns nil for a connection that did not come from dialWatched.
func socketUnder(conn net.Conn) *watchedSocket {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	socket, _ := conn.(*watchedSocket)
	return socket
}

func (s *watchedSocket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if err != nil && outcome.IsTimeout(err) {
		s.timedOut.Store(true)
	}
	return n, err
}

func (s *watchedSocket) Close() error {
	err := s.Conn.Close()
	if body := s.body.Load(); body != nil {
		_ = (*body).Close()
	}
	return err
}

func (s *watchedSocket) CloseWrite() error { return CloseWrite(s.Conn) }
