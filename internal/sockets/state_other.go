//go:build !linux

package sockets

import "net"

func readState(net.Conn) (state, bool) { return state{}, false }

func hurryKeepAlives(net.Conn) (restore func()) { return nil }
