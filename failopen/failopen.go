// Package failopen decides when upstreams that failed their checks get traffic
// all the same, because the checks are more likely broken than all of them.
package failopen

import "fmt"

// Policy is the fail_open option. A nil *Policy never opens.
type Policy struct {
	// A backend that has some, but less than this share, of its upstreams
	// healthy spreads its traffic over all of them. From 0 to 100.
	// Default: 0, which uses failed upstreams only as the last resort.
	Percent float64 `json:"percent,omitempty"`
}

// Validate checks the percentage.
func (p *Policy) Validate() error {
	if p != nil && !(p.Percent >= 0 && p.Percent <= 100) {
		return fmt.Errorf("fail_open: expected a percentage from 0 to 100, got %v", p.Percent)
	}
	return nil
}

// LastResort reports whether failed upstreams serve when nothing else can.
func (p *Policy) LastResort() bool { return p != nil }

// Spreads reports whether a backend treats its failed upstreams as healthy.
// With none healthy it does not, so that a healthy standby comes first.
func (p *Policy) Spreads(healthy, failed int) bool {
	return p != nil && healthy > 0 && float64(healthy)*100 < p.Percent*float64(healthy+failed)
}

// DefersFailures reports whether a round's failed probes take effect together, so
// that a broken health endpoint does not funnel the load onto the last upstream probed.
func (p *Policy) DefersFailures() bool { return p != nil }

// Backend is what IsOpen needs to know of one backend.
type Backend struct {
	Serves    bool // it has an upstream to try that passes its checks, or Spreads
	Spreads   bool
	HasFailed bool // it has an upstream that only a failed check keeps from serving
}

// IsOpen reports whether new requests can reach an upstream that fails its checks.
// failover says that a request may leave a backend that is unavailable.
func (p *Policy) IsOpen(priorities [][]Backend, failover bool) bool {
	needed := false
	for _, backends := range priorities {
		var up, spreads, stranded bool
		for _, b := range backends {
			up, spreads, stranded = up || b.Serves, spreads || b.Spreads, stranded || !b.Serves && b.HasFailed
		}
		if up {
			return p != nil && (spreads || stranded && !failover)
		}
		needed = needed || stranded
	}
	return p != nil && needed
}
