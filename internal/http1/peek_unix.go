//go:build unix

package http1

import (
	"errors"
	"syscall"
)

// Supported is true where an idle connection can be checked before use.
const Supported = true

// socketIsQuiet reports whether the peer has neither written nor closed.
// Go's sockets are non-blocking, so this returns at once.
func socketIsQuiet(fd uintptr) bool {
	var one [1]byte
	_, err := syscall.Read(int(fd), one[:]) // a byte that it takes condemns the connection anyway
	return errors.Is(err, syscall.EAGAIN)
}
