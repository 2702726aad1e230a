package proxy

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
)

// How long a close frame may take, before the connection is closed without one.
const goAwayTimeout = time.Second

// tunnel relays an upgraded connection until either side, a drain, a reload or stream_timeout ends it.
func (x *exchange) tunnel(w http.ResponseWriter) error {
	res := x.final.Response
	upstream := res.Body.(io.ReadWriteCloser) // the transport has checked
	client, early, err := x.acceptUpgrade(w)
	if err != nil {
		return caddyhttp.Error(http.StatusInternalServerError, fmt.Errorf("switching protocols: %w", err))
	}
	isWebSocket := http1.UpgradeType(res.Header) == "websocket"
	toClient := &relay{dst: client, src: upstream, tracksFrames: isWebSocket}
	toUpstream := &relay{dst: upstream, src: io.MultiReader(bytes.NewReader(early), client), tracksFrames: isWebSocket, masks: true}
	closeBoth := sync.OnceFunc(func() {
		_ = upstream.Close()
		_ = client.Close()
	})
	defer closeBoth()
	goAway := func() {
		defer time.AfterFunc(goAwayTimeout, closeBoth).Stop()
		toClient.goAway()
		toUpstream.goAway()
		closeBoth()
	}
	defer x.final.Lease.Upgrade(goAway).Release()
	if timeout := time.Duration(x.Stock.StreamTimeout); timeout > 0 {
		defer time.AfterFunc(timeout, closeBoth).Stop()
	}

	// The end of one direction is passed on, and the other goes on. Anything else ends both.
	pump := func(r *relay) {
		if err := r.run(x.Stock.StreamBufferSize); err != nil {
			closeBoth()
		}
	}
	var other sync.WaitGroup
	other.Go(func() { pump(toUpstream) })
	pump(toClient)
	other.Wait()
	toClient.stop()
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
	early, _ = buffers.Peek(buffers.Reader.Buffered())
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
