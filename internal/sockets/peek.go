package sockets

import (
	"net"
	"time"
)

// Quiet returns a check that the peer has neither written nor closed. A connection that fails it is of no more use.
func Quiet(conn net.Conn) func() bool {
	raw, quiet := rawConn(conn), false
	check := func(fd uintptr) { quiet = isQuiet(fd) }
	return func() bool { return raw != nil && raw.Control(check) == nil && quiet }
}

// closesWithin reports whether the peer closes the connection in that time, without writing first.
func closesWithin(conn net.Conn, wait time.Duration) (closed bool) {
	raw := rawConn(conn)
	if raw == nil || conn.SetReadDeadline(time.Now().Add(wait)) != nil {
		return false
	}
	_ = raw.Read(func(fd uintptr) (done bool) { // its error is the deadline
		done, closed = peek(fd)
		return done || closed
	})
	_ = conn.SetReadDeadline(time.Time{})
	return closed
}
