package mock

import (
	"io"
	"net"
)

// Forwarder listens as a container's published port does: it accepts, and then closes if nothing is at target.
func Forwarder(address, target string) (io.Closer, error) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	go func() {
		for {
			front, err := listener.Accept()
			if err != nil {
				return
			}
			go forward(front, target)
		}
	}()
	return listener, nil
}

func forward(front net.Conn, target string) {
	defer front.Close()
	back, err := net.Dial("tcp", target)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(back, front)
		_ = back.Close()
	}()
	_, _ = io.Copy(front, back)
}
