package transport

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

const readerGrace = 100 * time.Millisecond

// tracedSocket lies under net/http, and makes up for three things that it does.
type tracedSocket struct {
	net.Conn
	watcher *sockets.Watcher
	// net/http reports a broken connection only once its read of the request body
	// returns, at the client's next byte. So closing the socket closes the body.
	body atomic.Pointer[io.Closer]
	// It reports a timeout or a hang-up in the middle of a line as a malformed line.
	readErr atomic.Pointer[error]
	// It reports a failed write before it has read why: a TLS alert, a GOAWAY or an early response.
	// So the write waits a moment for the reader to close the socket. Nil until net/http has the socket.
	closed chan struct{}
	once   sync.Once

	multiplexedBy atomic.Pointer[Client] // nil unless it is known to speak HTTP/2
	batch         batch
}

func (c *Client) dialTraced(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := c.dial(ctx, network, address)
	if err != nil {
		return nil, err
	}
	var e *Endpoint
	if dc, ok := ctx.Value(dialContextKey{}).(*dialContext); ok {
		e = dc.endpoint
	}
	return &tracedSocket{Conn: conn, watcher: c.newWatcher(conn, e), closed: make(chan struct{})}, nil
}

// socketUnder returns nil for a connection that did not come from dialTraced.
func socketUnder(conn net.Conn) *tracedSocket {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	socket, _ := conn.(*tracedSocket)
	return socket
}

func (s *tracedSocket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	err = s.watcher.Explain(err)
	if err != nil && !errors.Is(err, net.ErrClosed) {
		s.readErr.CompareAndSwap(nil, new(err))
	}
	return n, err
}

func (s *tracedSocket) Write(p []byte) (int, error) {
	if c := s.multiplexedBy.Load(); c != nil {
		return s.writeBatched(p, c.busy())
	}
	return s.writeNow(p)
}

func (s *tracedSocket) writeNow(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	if err != nil && s.closed != nil && !outcome.IsTimeout(err) {
		select {
		case <-s.closed:
		case <-time.After(readerGrace):
		}
	}
	return n, err
}

func (s *tracedSocket) Close() error {
	err := s.Conn.Close()
	if s.closed != nil {
		s.once.Do(func() { close(s.closed) })
	}
	if body := s.body.Load(); body != nil {
		_ = (*body).Close()
	}
	return err
}

// SyscallConn lets the inline client check an idle connection.
func (s *tracedSocket) SyscallConn() (syscall.RawConn, error) {
	if raw, ok := s.Conn.(syscall.Conn); ok {
		return raw.SyscallConn()
	}
	return nil, errors.ErrUnsupported
}

func (s *tracedSocket) CloseWrite() error { return http1.CloseWrite(s.Conn) }
