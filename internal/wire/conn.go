package wire

import (
	"bufio"
	"cmp"
	"crypto/tls"
	"errors"
	"io"
	"math"
	"net"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	defaultBufferSize     = 4 << 10
	defaultMaxHeaderBytes = 10 << 20
	unlimited             = math.MaxInt64
)

var errHeaderTooLarge = errors.New("response header is larger than max_response_header")

// conn is an HTTP/1.1 connection. It has one owner at a time: a trip, or
// its endpoint's idle list. Only abort may be called by anyone else.
type conn struct {
	socket net.Conn
	in     *bufio.Reader
	out    *bufio.Writer

	key         string // the connKey of the client that dialed it
	idleTimeout time.Duration
	idleSince   time.Duration // from epoch
	// How many idle connections its endpoint may keep: for long, and beyond that for a moment.
	keptIdle, surplusIdle int
	reused                bool

	readLimit int64 // bytes that may still be read
	readErr   error // sticky, since bufio drops an error that follows part of a line
	wrote     bool  // any byte of this request has left
	cause     atomic.Pointer[error]

	hook  hook
	quiet func() bool // reports whether the upstream has neither written nor closed
}

func (c *Client) newConn(socket net.Conn) *conn {
	cn := &conn{socket: socket, key: c.connKey, idleTimeout: c.http.Transport.IdleConnTimeout}
	if !c.http.Transport.DisableKeepAlives {
		cn.keptIdle, cn.surplusIdle = c.http.Transport.MaxIdleConnsPerHost, c.surplus
	}
	cn.in = bufio.NewReaderSize(cn, cmp.Or(c.http.ReadBufferSize, defaultBufferSize))
	cn.out = bufio.NewWriterSize(cn, cmp.Or(c.http.WriteBufferSize, defaultBufferSize))
	cn.hook.close = cn.close
	cn.quiet = func() bool { return false }
	secure, isTLS := socket.(*tls.Conn)
	if isTLS {
		socket = socketUnder(secure).Conn
	}
	if s, ok := socket.(syscall.Conn); ok {
		if raw, err := s.SyscallConn(); err == nil {
			var quiet bool
			peek := func(fd uintptr) { quiet = socketIsQuiet(fd) }
			cn.quiet = func() bool { return raw.Control(peek) == nil && quiet && (!isTLS || holdsNothing(secure)) }
		}
	}
	return cn
}

func (c *conn) Read(p []byte) (int, error) {
	if c.readErr == nil && c.readLimit <= 0 {
		c.readErr = errHeaderTooLarge
	}
	if c.readErr != nil {
		return 0, c.readErr
	}
	n, err := c.socket.Read(p[:min(int64(len(p)), c.readLimit)])
	c.readLimit -= int64(n)
	if cause := c.cause.Load(); cause != nil {
		n, err = 0, *cause // what came since may be an answer to the abort itself
	}
	c.readErr = err
	return n, err
}

func (c *conn) Write(p []byte) (int, error) {
	n, err := c.socket.Write(p)
	if n > 0 && !c.wrote {
		c.wrote = true
	}
	return n, err
}

func (c *conn) close() { _ = c.socket.Close() }

// abort closes the connection, and makes its reader report cause.
func (c *conn) abort(cause error) {
	c.cause.CompareAndSwap(nil, &cause)
	c.close()
}

// upgraded is a connection after a 101 response.
type upgraded struct{ *conn }

func (u upgraded) Read(p []byte) (int, error) { return u.in.Read(p) }

func (u upgraded) Close() error { return u.socket.Close() }

func (u upgraded) CloseWrite() error { return CloseWrite(u.socket) }

// CloseWrite ends the sending half of a connection that has halves.
func CloseWrite(conn io.Writer) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return errors.ErrUnsupported
}
