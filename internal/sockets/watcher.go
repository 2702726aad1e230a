// Package sockets asks the kernel what has become of a connection.
package sockets

import (
	"cmp"
	"errors"
	"net"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	pollInterval = 250 * time.Millisecond
	// While a request waits, a silent connection gets a TCP keepalive this often. Only the peer's kernel sees those.
	keepAlivePeriod = time.Second
	// A link that merely loses packets recovers within this.
	minStall = time.Second
)

// ErrVanished is the error of a connection that a Watcher has closed.
var ErrVanished = errors.New("the connection's packets are being lost, though new connections work")

// Peer is the upstream of a watched connection.
type Peer interface {
	// Connects reports whether a new connection works.
	Connects() bool
	// Vanished is called just before the connection is closed.
	Vanished()
}

// Watcher closes a connection whose packets vanish. Where the platform cannot tell, it does nothing.
type Watcher struct {
	conn    net.Conn
	peer    Peer
	users   atomic.Int32
	polling atomic.Bool
	closed  atomic.Bool

	// Only poll uses these.
	restore func() // the keepalive settings, or nil if they are unchanged
	stall   stall
}

// state is what the kernel says of a connection.
type state struct {
	unanswered int           // packets sent again, or keepalives, since the last acknowledgement
	silence    time.Duration // since any packet came
	acked      uint64        // bytes
	overdue    bool          // one of them should have been acknowledged by now
}

// stall is the evidence against a connection. If the whole network is out, TCP will deliver when it returns.
// So a packet must be lost after a new connection has worked.
type stall struct {
	since      time.Time
	acked      uint64
	unanswered int  // when a new connection worked, or 0
	sentAgain  bool // since then, at least one poll ago
}

// NewWatcher returns a Watcher with no users.
func NewWatcher(conn net.Conn, peer Peer) *Watcher { return &Watcher{conn: conn, peer: peer} }

// Begin says that a request awaits the upstream. End must follow.
func (w *Watcher) Begin() {
	w.users.Add(1)
	w.start()
}

// End undoes Begin.
func (w *Watcher) End() { w.users.Add(-1) }

// Explain returns ErrVanished in err's place, if the Watcher has closed the connection.
func (w *Watcher) Explain(err error) error {
	if err != nil && w.closed.Load() {
		return ErrVanished
	}
	return err
}

func (w *Watcher) start() {
	if w.users.Load() > 0 && !w.polling.Swap(true) {
		time.AfterFunc(pollInterval, w.poll)
	}
}

func (w *Watcher) poll() {
	now, ok := readState(w.conn)
	if !ok {
		return
	}
	if !now.overdue || now.acked != w.stall.acked { // packets may be lost in one direction only
		w.stall = stall{acked: now.acked}
	}
	next := pollInterval
	switch {
	case now.overdue && w.hasVanished(now):
		w.closed.Store(true)
		w.peer.Vanished()
		reset(w.conn)
		return
	case now.overdue:
	case w.users.Load() == 0:
		if w.restore != nil {
			w.restore()
			w.restore = nil
		}
		w.polling.Store(false)
		w.start()
		return
	case w.restore != nil:
		next = max(next, keepAlivePeriod+pollInterval-now.silence)
	case now.silence >= pollInterval:
		w.restore = hurryKeepAlives(w.conn)
	}
	time.AfterFunc(next, w.poll)
}

func (w *Watcher) hasVanished(now state) bool {
	s := &w.stall
	s.since = cmp.Or(s.since, time.Now())
	if s.unanswered == 0 && w.peer.Connects() {
		now, _ = readState(w.conn)
		s.unanswered = now.unanswered
	}
	vanished := s.sentAgain && time.Since(s.since) >= minStall
	s.sentAgain = s.unanswered > 0 && now.unanswered > s.unanswered
	return vanished
}

// control calls do with the connection's descriptor, if it has one and is open.
func control(conn net.Conn, do func(fd uintptr)) {
	if raw := rawConn(conn); raw != nil {
		_ = raw.Control(do)
	}
}

func rawConn(conn net.Conn) syscall.RawConn {
	if s, ok := conn.(syscall.Conn); ok {
		if raw, err := s.SyscallConn(); err == nil {
			return raw
		}
	}
	return nil
}

// reset closes the connection, so that what it has yet to deliver never will be.
func reset(conn net.Conn) {
	if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}
