package upstreams

import (
	"container/list"
	"sync"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wire"
)

// ledger is the state that outlives a config: successive pools share one.
type ledger struct {
	mu      sync.Mutex
	current *Pool
	pools   int // that are not closed
	hosts   map[string]*Host
	version uint64 // rises with each change that selection must see
	settled bool   // the first round of readiness probes is over

	waiters     list.List
	dispatching bool

	picks    uint64
	typical  time.Duration // the latency of recent good responses
	lastSafe time.Time     // when a request last came that could be retried

	perRequestStats *Stats // shared by the hosts that requests name, to bound metric labels

	news        []Change
	announcing  bool
	failingOpen bool // as last announced
}

// list returns the host at an address, and counts one more listing of it.
// An unlisted host (for a closed pool or a dropped view) is not counted.
func (p *Pool) list(address string, v *view, memory Memory) (*Host, error) {
	h := p.hosts[address]
	if h == nil {
		endpoint, err := wire.NewEndpoint(address)
		if err != nil {
			return nil, err
		}
		h = p.newHost(address, endpoint, v.backend.templated && !v.names(address), memory)
		h.removed = p.closed
		endpoint.SetPooling(false)
	}
	if v.dropped {
		return h, nil
	}
	if h.listings++; h.listings == 1 {
		if p.hosts[address] == h { // it had left, and its drain went with it
			h.drained, h.drainedEverywhere = false, false
			p.restate(h, time.Now())
		}
		p.hosts[address] = h
		h.removed = false
		h.Endpoint.SetPooling(!h.drained)
	}
	return h, nil
}

func (p *Pool) newHost(address string, endpoint *wire.Endpoint, perRequest bool, memory Memory) *Host {
	now := time.Now()
	h := &Host{Address: address, Endpoint: endpoint, canonical: CanonicalAddress(address), perRequest: perRequest, stats: new(Stats), since: now}
	if perRequest {
		if p.perRequestStats == nil {
			p.perRequestStats = new(Stats)
		}
		h.stats = p.perRequestStats
	} else {
		h.verdicts[Readiness].awaited = p.Checks[Readiness].Question != ""
	}
	if p.picks > 0 {
		h.warmingSince = now
	}
	memory.teach(h, p)
	h.state, h.reason = h.standing(p)
	return h
}

// unlist undoes list. A host that is still at work stays, so that its limits hold.
func (l *ledger) unlist(h *Host) {
	if h.listings--; h.listings > 0 {
		return
	}
	h.Endpoint.SetPooling(false)
	if h.timer != nil {
		h.timer.Stop()
	}
	l.forgetIfIdle(h)
}

func (l *ledger) forgetIfIdle(h *Host) {
	if h.listings == 0 && h.load() == 0 && l.hosts[h.Address] == h {
		delete(l.hosts, h.Address)
	}
}

// changed makes selection look again, and gives waiting requests their turn.
func (l *ledger) changed() {
	l.version++
	l.dispatch(nil)
	if !l.announcing && l.pools > 0 && (len(l.news) > 0 || l.current.FailOpen != nil || l.failingOpen) {
		l.announcing = true
		go l.announce()
	}
}

// announce passes on the news with no lock held, since event handlers may block.
func (l *ledger) announce() {
	for {
		l.mu.Lock()
		p := l.current
		if open := p.isFailingOpen(); open != l.failingOpen && !p.closed {
			l.failingOpen = open
			l.news = append(l.news, failOpenChange(open))
		}
		news := l.news
		l.news, l.announcing = nil, len(news) > 0
		l.mu.Unlock()
		if len(news) == 0 {
			return
		}
		for _, change := range news {
			p.Notify(change)
		}
	}
}

func failOpenChange(open bool) Change {
	if open {
		return Change{At: time.Now(), State: FailingOpen, Reason: "upstreams that failed their checks get traffic"}
	}
	return Change{At: time.Now(), State: FailOpenEnded, Reason: "checks decide again"}
}
