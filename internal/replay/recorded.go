package replay

import "sync/atomic"

// MaxRecorded bounds the memory of all recorded bodies in the process.
const MaxRecorded = 256 << 20

var recorded atomic.Int64

// Recorded is the number of bytes that count against MaxRecorded.
func Recorded() int64 { return recorded.Load() }

// Reserve counts n more bytes, if they fit.
func Reserve(n int64) bool {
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

// Unreserve undoes Reserve.
func Unreserve(n int64) { recorded.Add(-n) }
