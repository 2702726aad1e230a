package http1

import (
	"bufio"
	"bytes"
	"cmp"
	"container/list"
	"crypto/tls"
	"errors"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

const (
	defaultBufferSize     = 4 << 10
	defaultMaxHeaderBytes = 10 << 20
	unlimited             = math.MaxInt64
)

var errHeaderTooLarge = errors.New("response header is larger than max_response_header")

// Options are how a client uses its connections.
type Options struct {
	// Transport gives the settings that mean the same here as in net/http.
	*http.Transport
	// Key is equal for clients that can share idle connections.
	Key string
	// KeepSurplus keeps more idle connections than MaxIdleConnsPerHost, for a moment.
	KeepSurplus bool
	// IdleLimit may be nil.
	IdleLimit *IdleLimit
	// Yield is called between sending a request and reading its response.
	Yield func()
}

// Conn is an HTTP/1.1 connection. It has one owner at a time: an exchange,
// or its pool. Only abort may be called by anyone else.
type Conn struct {
	socket  net.Conn
	in      *bufio.Reader
	out     *bufio.Writer
	pool    *Pool
	options *Options

	idleSince time.Duration // from epoch
	idleFor   time.Duration // before this request
	counted   *list.Element // in its IdleLimit
	secure    bool
	reused    bool

	readLimit int64 // bytes that may still be read
	readErr   error // sticky, since bufio drops an error that follows part of a line
	wrote     bool  // any byte of its latest request has left, so an idle one has been used
	cause     atomic.Pointer[error]

	canceler canceler
	quiet    func() bool // reports whether the upstream has neither written nor closed
}

// retired has connections that were closed while idle, for their buffers: the next burst needs as many.
var retired sync.Pool

// NewConn takes over a socket to the pool's upstream.
func (p *Pool) NewConn(socket net.Conn, watcher *sockets.Watcher, options *Options) *Conn {
	c := &Conn{socket: socket, pool: p, options: options}
	inSize, outSize := cmp.Or(options.ReadBufferSize, defaultBufferSize), cmp.Or(options.WriteBufferSize, defaultBufferSize)
	if old, ok := retired.Get().(*Conn); ok && old.in.Size() == inSize && old.out.Size() == outSize {
		c.in, c.out = old.in, old.out
		c.in.Reset(c)
		c.out.Reset(c)
	} else {
		c.in, c.out = bufio.NewReaderSize(c, inSize), bufio.NewWriterSize(c, outSize)
	}
	c.canceler.close, c.canceler.watcher = func() { c.abort(net.ErrClosed) }, watcher
	if secure, ok := socket.(*tls.Conn); ok {
		quiet := sockets.Quiet(secure.NetConn())
		c.secure, c.quiet = true, func() bool { return quiet() && NoDataWithin(secure, 0) }
	} else {
		c.quiet = sockets.Quiet(socket)
	}
	return c
}

// NoDataWithin reports whether a TLS connection stays open for so long with nothing to read.
// With no wait, it looks only at bytes that it has taken from the socket already.
func NoDataWithin(secure *tls.Conn, wait time.Duration) bool {
	_ = secure.SetReadDeadline(time.Now().Add(wait)) // if this fails, the connection is closed
	var one [1]byte
	_, err := secure.Read(one[:])
	return errors.Is(err, os.ErrDeadlineExceeded) && secure.SetReadDeadline(time.Time{}) == nil
}

func (c *Conn) Read(p []byte) (int, error) {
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
	c.readErr = c.canceler.watcher.Explain(err)
	return n, c.readErr
}

func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.socket.Write(p)
	if n > 0 && !c.wrote {
		c.wrote = true
	}
	return n, err
}

func (c *Conn) close() { _ = c.socket.Close() }

// abort closes the connection, and makes its reader report cause.
func (c *Conn) abort(cause error) {
	c.cause.CompareAndSwap(nil, &cause)
	c.close()
}

// upgraded is a connection after a 101 response.
type upgraded struct {
	*Conn
	in io.Reader
}

// upgrade gives up the connection's buffers, which a tunnel would keep for as long as it is open.
func (c *Conn) upgrade() upgraded {
	early := Buffered(c.in)
	c.in, c.out = nil, nil
	return upgraded{c, io.MultiReader(bytes.NewReader(early), c)}
}

// Buffered returns a copy of what in has read ahead, which does not keep its buffer alive.
func Buffered(in *bufio.Reader) []byte {
	early, _ := in.Peek(in.Buffered())
	return append([]byte(nil), early...)
}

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
