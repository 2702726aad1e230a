//go:build !unix

package wire

// With no way to check an idle connection, every request uses Caddy's transport.
const canPeek = false

func socketIsQuiet(uintptr) bool { return false }
