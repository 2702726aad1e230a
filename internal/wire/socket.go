package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const readerGrace = 100 * time.Millisecond

// watchedSocket lies under net/http, and makes up for three things that it does.
type watchedSocket struct {
	net.Conn
	// net/http reports a broken connection only once its read of the request body
	// returns, at the client's next byte. So closing the socket closes the body.
	body atomic.Pointer[io.Closer]
	// It reports a timeout or a hang-up in the middle of a line as a malformed line.
	readErr atomic.Pointer[error]
	// It reports a failed write before it has read why: a TLS alert, a GOAWAY or an early response.
	// So the write waits a moment for the reader to close the socket. Nil until net/http has the socket.
	closed chan struct{}
	once   sync.Once
}

func dialWatched(dial dialFunc) dialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &watchedSocket{Conn: conn, closed: make(chan struct{})}, nil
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
	if err != nil && !errors.Is(err, net.ErrClosed) {
		s.readErr.CompareAndSwap(nil, new(err))
	}
	return n, err
}

func (s *watchedSocket) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	if err != nil && s.closed != nil && !outcome.IsTimeout(err) {
		select {
		case <-s.closed:
		case <-time.After(readerGrace):
		}
	}
	return n, err
}

func (s *watchedSocket) Close() error {
	err := s.Conn.Close()
	if s.closed != nil {
		s.once.Do(func() { close(s.closed) })
	}
	if body := s.body.Load(); body != nil {
		_ = (*body).Close()
	}
	return err
}

func (s *watchedSocket) CloseWrite() error { return CloseWrite(s.Conn) }
