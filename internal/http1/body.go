package http1

import (
	"compress/gzip"
	"io"
	"net/http"
	"sync/atomic"
	"time"
)

// An upload that has just written its last byte needs a moment to say so.
const uploadGrace = 2 * time.Millisecond

// body owns a connection from the request's first byte to the response's last.
type body struct {
	exchange    *Exchange
	conn        *Conn
	headerTimer *headerTimer
	upload      *upload // nil unless the request body is streamed
	writeFailed bool
	permits     Permits

	source    io.Reader
	keepAlive bool
	received  atomic.Bool // the whole response, which the upload may outlast
	finished  atomic.Bool
	end       error
}

func (b *body) Read(p []byte) (int, error) {
	if b.end != nil { // the connection may be someone else's by now
		return 0, b.end
	}
	n, err := b.source.Read(p)
	if err != nil {
		b.end = err
		b.received.Store(err == io.EOF)
		if err != io.EOF || b.upload == nil {
			b.finish(err == io.EOF)
		}
	}
	return n, err
}

// Close never drains: a body that was not read to its end costs the connection.
func (b *body) Close() error {
	b.finish(b.received.Load() || b.source == http.NoBody)
	return nil
}

// Uploaded returns a channel that is closed once the request's body has all been written, or cannot be.
// It is nil unless the upload can outlast the response, which it does until the response's body is closed.
func Uploaded(res *http.Response) <-chan struct{} {
	b, _ := res.Body.(*body)
	if gunzip, ok := res.Body.(*gunzipBody); ok {
		b = gunzip.body
	}
	if b == nil || b.upload == nil {
		return nil
	}
	return b.upload.done
}

func (b *body) finish(complete bool) {
	if b.finished.Swap(true) {
		return
	}
	defer b.permits.Free()
	if b.conn.canceler.detach() && complete && b.keepAlive && b.conn.in.Buffered() == 0 && b.uploaded() {
		b.conn.Release()
		return
	}
	b.conn.discard()
	if b.upload != nil {
		_ = b.upload.source.Close()
	}
}

// uploaded reports whether the whole request has been written.
func (b *body) uploaded() bool {
	if b.upload == nil {
		return !b.writeFailed
	}
	select {
	case <-b.upload.done:
		return b.upload.err == nil
	case <-time.After(uploadGrace):
		return false
	}
}

type gunzipBody struct {
	*body
	plain *gzip.Reader
}

func (g *gunzipBody) Read(p []byte) (n int, err error) {
	if g.plain == nil {
		g.plain, err = gzip.NewReader(g.body)
		if err != nil {
			return 0, err
		}
	}
	return g.plain.Read(p)
}
