//go:build unix

package sockets

import (
	"errors"
	"syscall"
)

// CanPeek is true where a connection can be checked without waiting for it.
const CanPeek = true

// peek reports whether the peer has written, or else closed. Go's sockets are non-blocking, so it returns at once.
func peek(fd uintptr) (written, closed bool) {
	var one [1]byte
	n, _, err := syscall.Recvfrom(int(fd), one[:], syscall.MSG_PEEK)
	return err == nil && n > 0, err == nil && n == 0 || err != nil && !errors.Is(err, syscall.EAGAIN)
}

// isQuiet is cheaper than peek, and takes the byte that it finds.
func isQuiet(fd uintptr) bool {
	var one [1]byte
	_, err := syscall.Read(int(fd), one[:])
	return errors.Is(err, syscall.EAGAIN)
}
