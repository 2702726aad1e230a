// Package dial has what Caddy's dialer lacks: a choice among resolved addresses, and a resolver that falls back to TCP.
package dial

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const defaultFallbackDelay = 300 * time.Millisecond // as in net.Dialer

// ParseAddress parses a Caddy network address that names one socket.
func ParseAddress(dial string) (caddy.NetworkAddress, error) {
	addr, err := caddy.ParseNetworkAddress(dial)
	if err != nil {
		return addr, fmt.Errorf("upstream %q: %w", dial, err)
	}
	if addr.PortRangeSize() != 1 {
		return addr, fmt.Errorf("upstream %q: expected one socket, not a range of ports", dial)
	}
	return addr, nil
}

// First returns the first connection to any of the addresses. It starts each dial when the one
// before has failed or has taken fallbackDelay, which has the meaning that it has in net.Dialer.
func First(ctx context.Context, infos []reverseproxy.DialInfo, fallbackDelay time.Duration,
	dial func(context.Context, reverseproxy.DialInfo) (net.Conn, error),
) (net.Conn, error) {
	if len(infos) == 1 {
		return dial(ctx, infos[0])
	}
	type result struct {
		conn net.Conn
		err  error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results, returned := make(chan result), make(chan struct{})
	defer close(returned)
	for started, failed := 0, 0; ; {
		var fallback <-chan time.Time
		if started < len(infos) {
			go func(info reverseproxy.DialInfo) {
				conn, err := dial(ctx, info)
				select {
				case results <- result{conn, err}:
				case <-returned:
					if err == nil {
						_ = conn.Close()
					}
				}
			}(infos[started])
			started++
			if fallbackDelay >= 0 {
				fallback = time.After(cmp.Or(fallbackDelay, defaultFallbackDelay))
			}
		}
		select {
		case <-fallback:
		case r := <-results:
			failed++
			if r.err == nil || failed == len(infos) {
				return r.conn, r.err
			}
		}
	}
}

// NewResolver returns a resolver that takes the configured servers in turn,
// so that a repeated query reaches another one. It is nil if config is.
func NewResolver(config *reverseproxy.UpstreamResolver, timeout, fallbackDelay caddy.Duration) (*net.Resolver, error) {
	if config == nil {
		return nil, nil
	}
	var servers []caddy.NetworkAddress
	for _, address := range config.Addresses {
		server, err := caddy.ParseNetworkAddressWithDefaults(address, "udp", 53)
		if err != nil {
			return nil, err
		}
		servers = append(servers, server)
	}
	if len(servers) == 0 {
		return nil, errors.New("resolvers: expected at least one address")
	}
	dialer := &net.Dialer{Timeout: time.Duration(timeout), FallbackDelay: time.Duration(fallbackDelay)}
	var turn atomic.Uint64
	return &net.Resolver{
		PreferGo: true,
		Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
			server := servers[turn.Add(1)%uint64(len(servers))]
			// Go asks for TCP when an answer is too large for UDP.
			if network != "tcp" || server.IsUnixNetwork() {
				network = server.Network
			}
			return dialer.DialContext(ctx, network, server.JoinHostPort(0))
		},
	}, nil
}

// ExplainNoAddress tells a lack of ports from a lack of any address to send from, as
// on a machine without IPv6. Both are EADDRNOTAVAIL, but only the second stops UDP too.
func ExplainNoAddress(err error, address string) error {
	if call, ok := errors.AsType[*os.SyscallError](err); !ok || call.Syscall != "connect" || !errors.Is(err, syscall.EADDRNOTAVAIL) {
		return err
	}
	conn, udpErr := net.Dial("udp", address) // which sends nothing
	if udpErr != nil {
		return err
	}
	_ = conn.Close()
	return outcome.ErrNoPorts
}
