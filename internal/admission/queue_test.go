package admission

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// upstream has places, and a queue for them.
type upstream struct {
	sync.Mutex
	queue Queue
	lane  Lane
	free  int
	tries int
}

type caller struct {
	*upstream
	client  Client
	share   *Share
	refused bool
	leave   context.CancelFunc
}

func (c *caller) Try(time.Time) Reason {
	c.tries++
	if c.free == 0 {
		return Full
	}
	c.free--
	c.share = c.lane.Begin(c.client)
	return Admitted
}

func (c *caller) Poll() (Reason, time.Duration) { return c.Try(time.Now()), 0 }
func (c *caller) Lane() (*Lane, Client)         { return &c.lane, c.client }

func (u *upstream) join(t *testing.T, client Client) *caller {
	u.queue.Lock = u
	ctx, cancel := context.WithCancel(t.Context())
	c := &caller{upstream: u, client: client, leave: cancel}
	go func() {
		u.Lock()
		defer u.Unlock()
		c.refused = !u.queue.Wait(ctx, c, Patience{UntilIfFull: time.Now().Add(time.Hour)}, Full, 0, nil)
	}()
	synctest.Wait()
	return c
}

func (u *upstream) freeOne() {
	u.Lock()
	u.free++
	u.queue.Fill()
	u.Unlock()
	synctest.Wait()
}

func TestQueueFollowsTheModel(t *testing.T) {
	for seed := range uint64(50) {
		synctest.Test(t, func(t *testing.T) {
			random, u := rand.New(rand.NewPCG(seed, 0)), new(upstream)
			var waiting, served []*caller
			inFlight := make(map[Client]int)
			rank := func(c *caller) int {
				if c.client.Critical {
					return inFlight[c.client] - 1000
				}
				return inFlight[c.client]
			}
			for range 300 {
				time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
				switch step := random.IntN(10); {
				case step < 5 || len(waiting) == 0:
					waiting = append(waiting, u.join(t, Client{random.Uint64N(6), random.IntN(8) == 0}))
				case step < 8:
					order := slices.Clone(waiting)
					if u.queue.standing {
						slices.Reverse(order)
					}
					want := slices.MinFunc(order, func(a, b *caller) int { return rank(a) - rank(b) })
					if u.freeOne(); want.share == nil {
						t.Fatalf("seed %d: %+v was not served next", seed, want.client)
					}
					inFlight[want.client]++
					waiting, served = slices.DeleteFunc(waiting, func(c *caller) bool { return c == want }), append(served, want)
				case step == 8 && len(served) > 0:
					served[0].share.End()
					inFlight[served[0].client]--
					served = served[1:]
				default:
					at := random.IntN(len(waiting))
					waiting[at].leave()
					synctest.Wait()
					waiting = slices.Delete(waiting, at, at+1)
				}
			}
			for _, c := range waiting {
				c.leave()
			}
			synctest.Wait()
			for _, c := range served {
				c.share.End()
			}
			if u.queue.Len() > 0 || len(u.lane.shares) > 0 {
				t.Errorf("seed %d: %d waiters and %d clients are left", seed, u.queue.Len(), len(u.lane.shares))
			}
		})
	}
}

func TestQueueIsStandingOnlyIfItDoesNotShrink(t *testing.T) {
	for served, standing := range map[int]bool{1: true, 2: false} {
		synctest.Test(t, func(t *testing.T) {
			u := new(upstream)
			for range 100 {
				u.join(t, Client{})
			}
			for range 30 {
				time.Sleep(100 * time.Millisecond)
				u.join(t, Client{})
				for range served {
					u.freeOne()
				}
			}
			if u.queue.standing != standing {
				t.Errorf("with %d served for each newcomer: standing is %v", served, u.queue.standing)
			}
		})
	}
}

func TestFullQueueRefusesTheHeaviestClientAndServesInFewSteps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := new(upstream)
		var last *caller
		for n := range MaxWaiters {
			last = u.join(t, Client{Key: 1, Critical: n < MaxWaiters-100})
		}
		light := u.join(t, Client{Key: 2})
		if !last.refused || light.refused || u.queue.Len() != MaxWaiters {
			t.Errorf("refused the heavy client %v and the light one %v, leaving %d", last.refused, light.refused, u.queue.Len())
		}
		if u.freeOne(); u.tries > 2 {
			t.Errorf("one place took %d tries", u.tries)
		}
	})
}
