// Package wake tells a goroutine to look again.
package wake

import (
	"context"
	"time"
)

// Up never blocks. The channel has room for one, so wake-ups that come before the last is taken are one.
func Up(sleeper chan<- struct{}) {
	select {
	case sleeper <- struct{}{}:
	default:
	}
}

// After sleeps for d, and reports whether ctx lasted that long.
func After(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
