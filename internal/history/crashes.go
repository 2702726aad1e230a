package history

import (
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"
)

const (
	// A request that has been at this many crashes, with no success since, is probably their cause.
	maxCrashes  = 2
	crashMemory = time.Minute
	crashLength = time.Second

	maxSuspects = 1024
)

// Crashes remembers the requests that were at an upstream when it hung up.
type Crashes struct {
	mu       sync.Mutex
	suspects map[uint64]suspect
	until    atomic.Int64 // when the last will have been forgotten, in Unix seconds
}

type suspect struct {
	crashes  int
	upstream string // of the last
	at       time.Time
	spread   bool // they were at different upstreams
}

func crashKey(r *http.Request) uint64 {
	return xxhash.Sum64String(r.Method + " " + r.Host + r.URL.RequestURI())
}

// Add notes a crash, and reports whether the request has been at too many, and whether at other upstreams too.
func (c *Crashes) Add(r *http.Request, upstream string, sent, now time.Time) (tooMany, spread bool) {
	key := crashKey(r)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.suspects == nil || len(c.suspects) >= maxSuspects {
		c.suspects = make(map[uint64]suspect) // one that is forgotten costs one more repeat
	}
	s := c.suspects[key]
	if now.Sub(s.at) > crashMemory {
		s = suspect{}
	}
	// Requests that were under way together, or that one upstream lost in quick succession, were at one crash.
	if !sent.Before(s.at) && (upstream != s.upstream || now.Sub(s.at) > crashLength) {
		s = suspect{s.crashes + 1, upstream, now, s.spread || s.crashes > 0 && upstream != s.upstream}
	}
	c.suspects[key] = s
	c.until.Store(now.Add(crashMemory).Unix())
	return s.crashes >= maxCrashes, s.spread
}

// Clear takes a request that has been served.
func (c *Crashes) Clear(r *http.Request, now time.Time) {
	if now.Unix() > c.until.Load() {
		return
	}
	key := crashKey(r)
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.suspects, key)
}
