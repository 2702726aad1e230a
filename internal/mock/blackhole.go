//go:build unix

package mock

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"time"
)

type blackHole struct {
	fd      int
	fillers []net.Conn
}

// BlackHole makes a loopback address that never answers a connect:
// a listener whose backlog is full, and which never accepts.
func BlackHole(address string) (io.Closer, error) {
	addr := netip.MustParseAddrPort(address)
	syscall.ForkLock.RLock()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	syscall.CloseOnExec(fd)
	syscall.ForkLock.RUnlock()
	if err != nil {
		return nil, err
	}
	hole := &blackHole{fd: fd}
	if err := errors.Join(
		syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1),
		syscall.Bind(fd, &syscall.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}),
		syscall.Listen(fd, 0),
	); err != nil {
		return nil, errors.Join(err, hole.Close())
	}
	var filled bool
	if hole.fillers, filled = FillBacklog(address); !filled {
		return nil, errors.Join(errors.New("the backlog never filled"), hole.Close())
	}
	return hole, nil
}

// FillBacklog connects to a listener that is not accepting, until a connect gets no answer.
func FillBacklog(address string) (fillers []net.Conn, filled bool) {
	for range 256 {
		conn, err := net.DialTimeout("tcp", address, 100*time.Millisecond)
		if err != nil {
			return fillers, true
		}
		fillers = append(fillers, conn)
	}
	return fillers, false
}

func (h *blackHole) Close() error {
	for _, conn := range h.fillers {
		_ = conn.Close()
	}
	return syscall.Close(h.fd)
}
