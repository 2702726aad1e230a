// Package wake tells a goroutine to look again.
package wake

// Up never blocks. The channel has room for one, so wake-ups that come before the last is taken are one.
func Up(sleeper chan<- struct{}) {
	select {
	case sleeper <- struct{}{}:
	default:
	}
}
