package sockets

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// readState fails for a connection that is closed, or is not TCP.
func readState(conn net.Conn) (s state, ok bool) {
	control(conn, func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil {
			return
		}
		s.unanswered, s.acked = int(info.Retransmits)+int(info.Probes), info.Bytes_acked
		s.silence, ok = time.Duration(info.Last_ack_recv)*time.Millisecond, true
		// If only the SYN was ever acknowledged, the upstream's backlog may be full, and it will take the request later.
		s.overdue = info.Bytes_acked > 1 && (info.Retransmits > 0 || info.Probes > 0 && s.silence >= keepAlivePeriod+pollInterval*4/5)
	})
	return s, ok
}

// hurryKeepAlives returns the way to undo it.
func hurryKeepAlives(conn net.Conn) (restore func()) {
	const most = 127 // so that the kernel outlasts a fault of the whole network, as it does by default
	period := int(keepAlivePeriod.Seconds())
	options := [...]struct{ level, name, value int }{
		{unix.IPPROTO_TCP, unix.TCP_KEEPCNT, most}, {unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, period},
		{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1}, {unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, period},
	}
	swap := func() {
		control(conn, func(fd uintptr) {
			for i, o := range options {
				options[i].value, _ = unix.GetsockoptInt(int(fd), o.level, o.name)
				_ = unix.SetsockoptInt(int(fd), o.level, o.name, o.value)
			}
		})
	}
	swap()
	return swap
}
