//go:build !unix

package http1

// Supported is false: with no way to check an idle connection, every request uses Caddy's transport.
const Supported = false

func socketIsQuiet(uintptr) bool { return false }
