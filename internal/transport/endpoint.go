package transport

import (
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/dial"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

const (
	firstRaceDelay = 250 * time.Millisecond
	minRaceDelay   = 50 * time.Millisecond
	slowFactor     = 5
)

// Endpoint is an upstream's socket address, its idle connections, and what
// they have taught us. It outlives the clients that use it.
type Endpoint struct {
	reverseproxy.DialInfo
	Pool http1.Pool

	envProxiesHTTP, envProxiesHTTPS bool

	accepts     *sockets.AcceptCheck // shared with its probes' endpoints
	lastConnect struct {             // made to compare with a connection that has stalled
		sync.Mutex
		at     time.Time
		worked bool
	}

	pinned       atomic.Pointer[[]string]
	connectTime  usualTime
	secureTime   usualTime   // of a connect and its TLS handshake
	secureInTime atomic.Bool // one of them has not been overdue
	spares       spares
	handshakes   cancels       // that trips are waiting for
	http2With    atomic.Uint64 // the id of the last client that it chose HTTP/2 with
	warmUntil    atomic.Int64  // for Caddy's transport, in nanoseconds from epoch
	streams      streams
}

// NewEndpoint takes what dial.ParseAddress does.
func NewEndpoint(address string) (*Endpoint, error) {
	addr, err := dial.ParseAddress(address)
	if err != nil {
		return nil, err
	}
	e := &Endpoint{
		Upstream: &reverseproxy.Upstream{Dial: address, Host: new(reverseproxy.Host)},
		Network:  addr.Network,
		Address:  addr.JoinHostPort(0),
		Host:     addr.Host,
		Port:     strconv.Itoa(int(addr.StartPort)),
	}
	e.Pool.Address, e.accepts = e.Address, new(sockets.AcceptCheck)
	if !addr.IsUnixNetwork() {
		e.envProxiesHTTP, e.envProxiesHTTPS = envProxies("http", e.Address), envProxies("https", e.Address)
	}
	return e, nil
}

// WithPort returns an unpooled endpoint for the same host: on the same socket
// if port is 0, else on that TCP port (of this machine, for a unix socket).
func (e *Endpoint) WithPort(port int) (*Endpoint, error) {
	dial := e.Upstream.Dial
	if port != 0 {
		host, _, _ := net.SplitHostPort(e.hostPort())
		dial = net.JoinHostPort(host, strconv.Itoa(port))
	}
	other, err := NewEndpoint(dial)
	if err != nil {
		return nil, err
	}
	if port == 0 {
		other.accepts = e.accepts
	}
	other.pinned.Store(e.pinned.Load())
	other.Pool.SetEnabled(false)
	return other, nil
}

// Placeholder returns the value of one of the {http.reverse_proxy.upstream.*}
// placeholders that describe the address.
func (e *Endpoint) Placeholder(key string) (string, bool) {
	switch key {
	case "http.reverse_proxy.upstream.address":
		return e.String(), true
	case "http.reverse_proxy.upstream.hostport":
		return e.Address, true
	case "http.reverse_proxy.upstream.host":
		return e.Host, true
	case "http.reverse_proxy.upstream.port":
		return e.Port, true
	}
	return "", false
}

// URLHost is the host to put in a URL for this endpoint.
func (e *Endpoint) URLHost() string {
	if caddy.IsUnixNetwork(e.Network) {
		return "localhost"
	}
	return e.Address
}

func (e *Endpoint) hostPort() string {
	if caddy.IsUnixNetwork(e.Network) {
		return "localhost:80"
	}
	return e.Address
}

// Pin makes connections go to these IP addresses, without a DNS lookup.
func (e *Endpoint) Pin(ips []string) { e.pinned.Store(&ips) }

func (e *Endpoint) dialInfos() []reverseproxy.DialInfo {
	ips := e.pinned.Load()
	if ips == nil || len(*ips) == 0 {
		return []reverseproxy.DialInfo{e.DialInfo}
	}
	infos := make([]reverseproxy.DialInfo, len(*ips))
	for i, ip := range *ips {
		infos[i] = e.DialInfo
		infos[i].Address = net.JoinHostPort(ip, e.Port)
	}
	return infos
}

// RaceDelay is how long a connect, with any handshake, must take to be much slower than usual.
func (e *Endpoint) RaceDelay() time.Duration {
	if e.connectTime.get() == 0 {
		return firstRaceDelay
	}
	return max(e.overdueAfter(), slowFactor*e.secureTime.get())
}

// overdueAfter is how long a new connection may take before its trip would rather have another.
// A handshake's usual time is left out, since it includes any waits for a slot.
func (e *Endpoint) overdueAfter() time.Duration {
	return max(minRaceDelay, slowFactor*e.connectTime.get())
}

// acceptOverdueAfter is how long a busy upstream may take to say anything on a new connection.
func (e *Endpoint) acceptOverdueAfter() time.Duration { return max(firstRaceDelay, e.overdueAfter()) }

// usualTime is a moving average, or 0 before its first time.
type usualTime struct{ nanoseconds atomic.Int64 }

func (u *usualTime) get() time.Duration { return time.Duration(u.nanoseconds.Load()) }

func (u *usualTime) note(took time.Duration) {
	if usual := u.get(); usual != 0 {
		took = (3*usual + min(took, firstRaceDelay+usual)) / 4 // one lost SYN is not the new normal
	}
	u.nanoseconds.Store(int64(max(took, 1)))
}
