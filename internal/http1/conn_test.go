package http1

import (
	"crypto/tls"
	"net"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

func TestSessionTicketsAreNotData(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	for _, greeting := range []string{"", "HTTP/1.1 408"} {
		written := make(chan struct{})
		go func() {
			defer close(written)
			if socket, err := listener.Accept(); err == nil {
				t.Cleanup(func() { _ = socket.Close() })
				// A server that asks for a certificate sends its tickets only after the client has finished.
				_, _ = tls.Server(socket, &tls.Config{Certificates: []tls.Certificate{mock.Certificate()}, ClientAuth: tls.RequestClientCert}).Write([]byte(greeting))
			}
		}()
		secure, err := tls.Dial("tcp", listener.Addr().String(), &tls.Config{RootCAs: mock.CertificatePool(), ClientSessionCache: tls.NewLRUClientSessionCache(1)})
		if err != nil {
			t.Fatal(err)
		}
		<-written
		if usable := NoDataWithin(secure, 200*time.Millisecond) && sockets.Quiet(secure.NetConn())(); usable != (greeting == "") {
			t.Errorf("usable after %q: %v", greeting, usable)
		}
		_ = secure.Close()
	}
}
