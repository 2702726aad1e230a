package simulator

import (
	"cmp"
	"container/list"
	"context"
	"crypto/tls"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/sockets"
)

const (
	dialTimeout = 3 * time.Second
	restartTime = 3 * time.Second
	maxIdle     = 32

	// What our transport takes to notice that packets vanish, and to be sure of a connection after a hang-up.
	vanishNotice = 2500 * time.Millisecond
	acceptWait   = 60 * time.Millisecond
)

// upstream is an app server with workers and a queue. The run's lock guards it.
type upstream struct {
	*run
	index     int
	idle      int // connections
	working   int
	queue     list.List // of *job
	jobs      map[*job]bool
	downUntil time.Duration
	deadIdle  int  // idle connections that it no longer has
	hungUp    bool // so our transport checks new connections
}

// job is a request at an upstream.
type job struct {
	request  *request
	effect   string
	work     time.Duration
	place    *list.Element
	timer    *time.Timer // while it is in a worker
	endsAt   time.Time
	done     chan struct{}
	lost     bool
	vanished bool
}

// effect is what the draw's fault is doing to this upstream now.
func (u *upstream) effect() string {
	now, f := time.Since(u.start), u.fault
	switch {
	case now < u.downUntil:
		return "down"
	case u.index < f.upstreams && now >= f.from && now < f.to && f.effect != "crash":
		return f.effect
	}
	return ""
}

func unreachable(effect string) bool {
	return effect == "down" || effect == "drops SYNs" || effect == "bad certificate" || effect == "down behind a forwarder"
}

func (u *upstream) beginFault() {
	switch f := u.fault; {
	case unreachable(f.effect):
		u.die()
	case f.effect == "freeze":
		for j := range u.jobs {
			if j.timer != nil {
				j.timer.Reset(time.Until(j.endsAt) + f.to - f.from)
			}
		}
	case f.effect == "packets vanish", f.effect == "idle timeout":
		u.deadIdle = u.idle
		for j := range u.jobs {
			j.vanished = f.effect == "packets vanish"
		}
	}
}

// die loses every connection.
func (u *upstream) die() {
	for j := range u.jobs {
		if j.lost = true; j.timer != nil {
			j.timer.Stop()
		}
		j.place, j.timer = nil, nil
		close(j.done)
	}
	clear(u.jobs)
	u.queue.Init()
	u.idle, u.deadIdle, u.working = 0, 0, 0
}

func (u *upstream) accept(r *request, random *rand.Rand) *job {
	j, f := &job{request: r, effect: r.effect, work: r.work, done: make(chan struct{})}, u.fault
	if effect := u.effect(); effect != "" && r.effect == "" && (f.route < 0 || f.route == r.route) && random.Float64() < f.chance {
		j.effect = effect
	}
	if j.effect == "freeze" || j.effect == "packets vanish" || j.effect == "idle timeout" { // those are not the request's
		j.effect = ""
	}
	switch {
	case j.effect == "slow":
		j.work = 10*j.work + 100*time.Millisecond
	case j.effect != "" && f.cheap, j.effect == "hang":
		j.work = min(j.work, 200*time.Microsecond)
	}
	if r.work == 0 { // a server in front of the workers answers it
		close(j.done)
		return j
	}
	u.jobs[j], j.place = true, u.queue.PushBack(j)
	u.startWork()
	return j
}

func (u *upstream) startWork() {
	workers := u.workers
	if time.Since(u.start) > u.moreWorkersAt {
		workers += u.moreWorkers
	}
	for u.queue.Len() > 0 && (workers == 0 || u.working < workers) {
		j := u.queue.Remove(u.queue.Front()).(*job)
		u.working++
		turn := min(j.work, cmp.Or(u.quantum, j.work))
		j.work, j.endsAt = j.work-turn, time.Now().Add(turn+time.Duration(j.request.id))
		if u.effect() == "freeze" {
			j.endsAt = j.endsAt.Add(u.fault.to - time.Since(u.start))
		}
		j.place, j.timer = nil, time.AfterFunc(time.Until(j.endsAt), func() {
			u.mu.Lock()
			defer u.mu.Unlock()
			switch {
			case j.effect == "crash":
				u.downUntil = time.Since(u.start) + restartTime
				u.crashes++
				u.die()
			case u.jobs[j] && j.work > 0:
				u.working--
				j.place, j.timer = u.queue.PushBack(j), nil
				u.startWork()
			case u.jobs[j]:
				u.finish(j)
			}
		})
	}
}

func (u *upstream) finish(j *job) {
	if j.place != nil {
		u.queue.Remove(j.place)
	} else {
		j.timer.Stop()
		u.working--
	}
	delete(u.jobs, j)
	close(j.done)
	u.startWork()
}

// connect reports whether it reused a connection, and how long it checked a new one.
func (u *upstream) connect(ctx context.Context, fresh bool) (reused bool, checked time.Duration, err *outcome.Error) {
	u.mu.Lock()
	effect := u.effect()
	if reused = u.idle > 0 && !fresh && !unreachable(effect); reused {
		u.idle--
	} else if unreachable(effect) {
		u.failedConnects++
	}
	checks := u.hungUp && !u.asStock && !reused
	if checks && !unreachable(effect) {
		u.hungUp, checked = false, acceptWait
	}
	u.mu.Unlock()
	switch {
	case effect == "down behind a forwarder" && checks:
		return false, 0, outcome.Dial(outcome.ErrClosedAtOnce)
	case checked > 0 && !sleep(ctx, checked):
		return false, 0, outcome.Interrupted(ctx)
	case effect == "down":
		return false, 0, outcome.Dial(syscall.ECONNREFUSED)
	case effect == "bad certificate":
		return false, 0, outcome.Handshake(new(tls.CertificateVerificationError{Err: io.EOF}))
	case effect == "drops SYNs" && sleep(ctx, dialTimeout):
		return false, 0, outcome.Dial(os.ErrDeadlineExceeded)
	case ctx.Err() != nil:
		return false, 0, outcome.Interrupted(ctx)
	}
	return reused, checked, nil
}

// sleep reports whether ctx lasted that long.
func sleep(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		timer := time.NewTimer(d)
		defer timer.Stop()
		select {
		case <-timer.C:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

// latency is the network's. Its random nanoseconds keep any two events from
// happening at one instant, when the scheduler would choose their order.
func latency(random *rand.Rand) { time.Sleep(time.Duration(50_000 + random.IntN(200_000))) }

// trip is a fake round trip.
type trip struct {
	*upstream
	client  *client
	random  *rand.Rand
	fresh   bool
	checked time.Duration
}

func (t *trip) CheckTime() time.Duration { return t.checked }

func (t *trip) Reserve() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.idle > 0 && !t.fresh && !unreachable(t.effect())
}

func (t *trip) Do(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error) {
	t.client.countTrip(1)
	defer t.client.countTrip(-1)
	res, err := t.once(ctx, gate)
	if err != nil && err.Stale && t.asStock && t.client.method == http.MethodGet { // net/http resends those, with no option set
		t.fresh = true
		return t.once(ctx, gate)
	}
	return res, err
}

func (t *trip) once(ctx context.Context, gate func() bool) (*http.Response, *outcome.Error) {
	latency(t.random)
	defer latency(t.random)
	reused, checked, err := t.connect(ctx, t.fresh)
	t.checked = checked
	if err != nil {
		return nil, err
	}
	if gate != nil && !gate() {
		return nil, outcome.Interrupted(ctx)
	}
	if err := t.meetDeadConnection(ctx, reused); err != nil {
		return nil, err
	}
	t.mu.Lock()
	t.client.deliveries++
	j := t.accept(t.client.request, t.random)
	t.mu.Unlock()
	select {
	case <-j.done:
	case <-ctx.Done():
	}
	t.mu.Lock()
	if t.jobs[j] && t.notices {
		t.finish(j)
	}
	t.client.lost = t.client.lost || j.lost || j.effect == "reset" && j.request.work > time.Second
	lost := j.lost || j.effect == "reset"
	t.hungUp = t.hungUp || j.lost
	t.mu.Unlock()
	switch {
	case j.vanished:
		return nil, t.awaitNotice(ctx, reused)
	case ctx.Err() == nil && lost:
		return nil, outcome.Response(io.EOF, false, reused)
	case j.effect == "hang":
		<-ctx.Done()
	case j.effect == "" && !t.client.streams():
		sleep(ctx, j.request.idle)
	}
	if ctx.Err() != nil {
		return nil, abandoned(ctx)
	}
	if j.effect == "cut" {
		t.client.lost = true
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody, ContentLength: 1}, nil
	}
	t.mu.Lock()
	t.idle = min(t.idle+1, maxIdle)
	t.mu.Unlock()
	status, _ := strconv.Atoi(j.effect)
	return &http.Response{StatusCode: max(status, http.StatusOK), Body: http.NoBody}, nil
}

func isCut(res *http.Response) bool { return res.ContentLength > 0 }

func abandoned(ctx context.Context) *outcome.Error {
	err := outcome.Interrupted(ctx)
	err.Sent = true
	return err
}

// meetDeadConnection loses a request that is sent where the upstream will never read it.
func (t *trip) meetDeadConnection(ctx context.Context, reused bool) *outcome.Error {
	t.mu.Lock()
	away, dead := t.effect() == "down behind a forwarder", reused && t.idle < t.deadIdle
	t.hungUp = t.hungUp || away
	if dead {
		t.deadIdle = t.idle
	}
	t.mu.Unlock()
	switch {
	case dead && t.fault.effect == "packets vanish":
		return t.awaitNotice(ctx, reused)
	case dead:
		t.dropDeadIdle()
	case !away:
		return nil
	}
	return outcome.Response(io.EOF, false, reused)
}

// awaitNotice waits on a connection whose packets vanish. Stock waits for as long as its client does.
func (t *trip) awaitNotice(ctx context.Context, reused bool) *outcome.Error {
	noticed := sleep(ctx, vanishNotice)
	if noticed && t.asStock && t.client.method == http.MethodGet && t.client.deliveries > 0 {
		t.client.again(1) // it is charged our repeat
	}
	if t.asStock || !noticed {
		<-ctx.Done()
		return abandoned(ctx)
	}
	t.dropDeadIdle()
	return outcome.Response(sockets.ErrVanished, false, reused)
}

func (u *upstream) dropDeadIdle() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if !u.asStock {
		u.idle, u.deadIdle = u.idle-u.deadIdle, 0
	}
}

// ping connects, as the pool does to find out whether an upstream is back.
// A probe and a ping may begin at one instant, so each has its own kind, and they share no randomness.
func (u *upstream) ping(ctx context.Context, kind uint64) bool {
	latency(rand.New(rand.NewPCG(u.seed<<16|uint64(u.index)<<1|kind, uint64(time.Since(u.start)))))
	_, _, err := u.connect(ctx, true)
	u.mu.Lock()
	defer u.mu.Unlock()
	return err == nil && u.effect() != "down behind a forwarder"
}
