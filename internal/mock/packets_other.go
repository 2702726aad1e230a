//go:build !linux

package mock

import (
	"errors"
	"syscall"
)

// DropPackets needs Linux.
func DropPackets(syscall.Conn, bool) error { return errors.ErrUnsupported }
