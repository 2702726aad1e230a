// Package mock has the loopback peers and faults that the tests and the benchmark share.
package mock

import (
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
)

var portsTaken atomic.Int32

// FreeAddress returns a loopback address that nothing listens on. It is below the
// ephemeral ports and is not given out twice, so a server can stop and come back on it.
func FreeAddress() string {
	for {
		address := fmt.Sprint("127.0.0.1:", 12000+(os.Getpid()*1009+int(portsTaken.Add(1)))%20000)
		// Listening to find out would not do: a child process forked meanwhile would hold the port.
		conn, err := net.DialTimeout("tcp", address, time.Second)
		if err != nil {
			return address
		}
		_ = conn.Close()
	}
}

// Zeros is an endless body.
type Zeros struct{}

func (Zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// Reset ends an HTTP/1 request's connection, or an HTTP/2 request's stream, with a reset.
func Reset(w http.ResponseWriter) {
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

// CutWriter breaks its response after so many bytes of the body, once Proceed lets it.
type CutWriter struct {
	http.ResponseWriter
	Left    int
	Proceed <-chan struct{} // nil for at once
}

func (w *CutWriter) Write(p []byte) (int, error) {
	if len(p) <= w.Left {
		w.Left -= len(p)
		return w.ResponseWriter.Write(p)
	}
	_, _ = w.ResponseWriter.Write(p[:w.Left])
	_ = http.NewResponseController(w.ResponseWriter).Flush()
	if w.Proceed != nil {
		<-w.Proceed
	}
	panic(http.ErrAbortHandler)
}

// EchoWebSocket returns each message to its sender.
func EchoWebSocket(w http.ResponseWriter, r *http.Request) {
	conn, err := websocket.Accept(w, r, &websocket.AcceptOptions{InsecureSkipVerify: true})
	if err != nil {
		return
	}
	defer func() { _ = conn.CloseNow() }()
	conn.SetReadLimit(-1)
	for {
		kind, message, err := conn.Read(r.Context())
		if err != nil || conn.Write(r.Context(), kind, message) != nil {
			return
		}
	}
}
