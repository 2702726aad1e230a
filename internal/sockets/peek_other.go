//go:build !unix

package sockets

// CanPeek is false: with no way to check an idle connection, every request uses Caddy's transport.
const CanPeek = false

func peek(uintptr) (written, closed bool) { return true, false }

func isQuiet(uintptr) bool { return false }
