package mock

import (
	"cmp"
	"syscall"

	"golang.org/x/sys/unix"
)

// DropPackets makes a socket, or a listener, lose all that is sent to it, or stop doing so.
func DropPackets(socket syscall.Conn, drop bool) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	filter := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: 1<<32 - 1} // K is how many bytes of each packet to keep
	if drop {
		filter.K = 0
	}
	closed := raw.Control(func(fd uintptr) {
		err = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &filter})
	})
	return cmp.Or(closed, err)
}
