package proxy

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/tunnel"
)

// upgrade relays an upgraded connection until either side, a drain, a reload or stream_timeout ends it.
func (x *exchange) upgrade(w http.ResponseWriter) error {
	res := x.final.Response
	upstream := res.Body.(io.ReadWriteCloser) // the transport has checked
	client, early, err := x.acceptUpgrade(w)
	if err != nil {
		x.answer(http.StatusInternalServerError)
		return caddyhttp.Error(http.StatusInternalServerError, fmt.Errorf("switching protocols: %w", err))
	}
	x.answer(http.StatusSwitchingProtocols)
	x.count()
	x.endSpans(x.final)
	t := tunnel.New(client, upstream, early, http1.UpgradeType(res.Header) == "websocket")
	defer t.Close()
	defer x.final.Lease.Upgrade(t.GoAway).Release()
	if timeout := time.Duration(x.Stock.StreamTimeout); timeout > 0 {
		defer time.AfterFunc(timeout, t.Close).Stop()
	}
	t.Run(x.Stock.StreamBufferSize)
	return nil
}

// acceptUpgrade answers the client, and returns its connection and what it has already sent on it.
func (x *exchange) acceptUpgrade(w http.ResponseWriter) (client io.ReadWriteCloser, early []byte, err error) {
	res, header, control := x.final.Response, w.Header(), http.NewResponseController(w)
	copyEndToEnd(header, res.Header)
	if x.connected {
		delete(header, "Sec-Websocket-Accept")
		spellWebSocketHeaders(header)
		w.WriteHeader(http.StatusOK)
		return connectStream{x.in.Body, w}, nil, control.Flush()
	}
	header["Connection"], header["Upgrade"] = []string{"Upgrade"}, res.Header["Upgrade"][:1]
	spellWebSocketHeaders(header)
	w.WriteHeader(http.StatusSwitchingProtocols)
	conn, buffers, err := control.Hijack()
	if err != nil {
		return nil, nil, err
	}
	_ = buffers.Flush() // the relay meets any error again
	early = http1.Buffered(buffers.Reader)
	if x.body == nil { // nothing uses the buffers again, but the server would keep them
		*buffers.Reader, *buffers.Writer = bufio.Reader{}, bufio.Writer{}
	}
	return conn, early, nil
}

// connectStream is the client's side of an HTTP/2 or HTTP/3 extended CONNECT.
type connectStream struct {
	io.ReadCloser
	w http.ResponseWriter
}

func (s connectStream) Write(p []byte) (int, error) {
	n, err := s.w.Write(p)
	if err == nil {
		err = http.NewResponseController(s.w).Flush()
	}
	return n, err
}
