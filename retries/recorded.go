package retries

import "sync/atomic"

// MaxRecorded bounds the memory of all recorded bodies in the process.
const MaxRecorded = 256 << 20

var recorded atomic.Int64

// Recorded is the number of bytes that count against MaxRecorded.
func Recorded() int64 { return recorded.Load() }

func reserve(n int64) bool {
	for {
		now := recorded.Load()
		if now+n > MaxRecorded {
			return false
		}
		if recorded.CompareAndSwap(now, now+n) {
			return true
		}
	}
}
