package discovery

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const nameTimeout = 3 * time.Second

// NameStatus is what DNS has said about a host's name. Each value overrides those before it.
type NameStatus uint8

// A name that has existed can never make a backend invalid.
const (
	NameUnasked NameStatus = iota
	NameUnknown            // DNS did not answer
	NameMissing
	NameExisted
)

// LookUpNames asks about each name at once, through the system's resolver if resolver is nil.
func LookUpNames(ctx context.Context, resolver *net.Resolver, names []string) []NameStatus {
	ctx, cancel := context.WithTimeout(ctx, nameTimeout)
	defer cancel()
	statuses := make([]NameStatus, len(names))
	var lookups sync.WaitGroup
	for i, name := range names {
		lookups.Go(func() {
			switch _, err := lookUpIPs(ctx, resolver, "ip", name); {
			case err == nil:
				statuses[i] = NameExisted
			case outcome.IsNoSuchName(err):
				statuses[i] = NameMissing
			default:
				statuses[i] = NameUnknown
			}
		})
	}
	lookups.Wait()
	return statuses
}
