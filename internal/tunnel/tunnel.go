// Package tunnel relays an upgraded connection, and can end a WebSocket politely.
package tunnel

import (
	"bytes"
	"io"
	"sync"
	"time"
)

// How long a close frame may take, before the connection is closed without one.
const goAwayTimeout = time.Second

// Tunnel joins a client's connection to an upstream's.
type Tunnel struct {
	toClient, toUpstream relay
	// Close closes both connections. It can be called again.
	Close func()
}

// New takes over both connections. early is what the client has already sent.
func New(client, upstream io.ReadWriteCloser, early []byte, isWebSocket bool) *Tunnel {
	return &Tunnel{
		toClient:   relay{dst: client, src: upstream, tracksFrames: isWebSocket},
		toUpstream: relay{dst: upstream, src: io.MultiReader(bytes.NewReader(early), client), tracksFrames: isWebSocket, masks: true},
		Close: sync.OnceFunc(func() {
			_ = upstream.Close()
			_ = client.Close()
		}),
	}
}

// GoAway is Close, after a close frame to each side of a WebSocket.
func (t *Tunnel) GoAway() {
	defer time.AfterFunc(goAwayTimeout, t.Close).Stop()
	t.toClient.goAway()
	t.toUpstream.goAway()
	t.Close()
}

// Run relays until both directions have ended. The end of one is passed on, and the other goes on. Anything else ends both.
func (t *Tunnel) Run(bufferSize int) {
	pump := func(r *relay) {
		if err := r.run(bufferSize); err != nil {
			t.Close()
		}
	}
	var other sync.WaitGroup
	other.Go(func() { pump(&t.toUpstream) })
	pump(&t.toClient)
	other.Wait()
	t.toClient.stop()
}
