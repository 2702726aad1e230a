package admission

import (
	"container/heap"
	"container/list"
)

// Client is whom a request counts for. A client's critical requests count apart from its others.
type Client struct {
	Key      uint64
	Critical bool
}

// Lane orders the requests that wait for the same full upstreams. The zero value is ready, and it must not be copied.
type Lane struct {
	shares   map[Client]*Share
	next     shareHeap // to be served
	heaviest shareHeap // to be refused
}

// Share is one client's requests in a lane. It lasts only while it has any.
type Share struct {
	Client
	lane     *Lane
	inFlight int
	waiters  list.List // oldest first
	index    [2]int    // in each heap
}

func (l *Lane) shareOf(client Client) *Share {
	if l.shares == nil {
		l.shares, l.heaviest.slot = make(map[Client]*Share), 1
	}
	s := l.shares[client]
	if s == nil {
		s = &Share{Client: client, lane: l}
		l.shares[client] = s
	}
	return s
}

// Begin counts a request that the client has in flight, until End.
func (l *Lane) Begin(client Client) *Share {
	s := l.shareOf(client)
	s.inFlight++
	s.changed()
	return s
}

// End undoes Begin.
func (s *Share) End() {
	s.inFlight--
	s.changed()
}

func (s *Share) changed() {
	switch l := s.lane; {
	case s.waiters.Len() > 0:
		heap.Fix(&l.next, s.index[0])
		heap.Fix(&l.heaviest, s.index[1])
	case s.inFlight == 0:
		delete(l.shares, s.Client)
	}
}

func (l *Lane) add(w *waiter, client Client, atFront bool) {
	s := l.shareOf(client)
	w.share, w.inShare = s, s.waiters.PushBack(w)
	if atFront {
		s.waiters.MoveToFront(w.inShare)
	}
	if s.waiters.Len() == 1 {
		heap.Push(&l.next, s)
		heap.Push(&l.heaviest, s)
	}
	s.changed()
}

func (w *waiter) leaveLane() {
	s := w.share
	if s == nil {
		return
	}
	if s.waiters.Len() == 1 {
		heap.Remove(&s.lane.next, s.index[0])
		heap.Remove(&s.lane.heaviest, s.index[1])
	}
	s.waiters.Remove(w.inShare)
	w.share = nil
	s.changed()
}

// end is the share's newest waiter, or else its oldest.
func (s *Share) end(newest bool) *waiter {
	if newest {
		return s.waiters.Back().Value.(*waiter)
	}
	return s.waiters.Front().Value.(*waiter)
}

// servedBefore is the order of service.
func (q *Queue) servedBefore(a, b *Share) bool {
	switch {
	case a.Critical != b.Critical:
		return a.Critical
	case a.inFlight != b.inFlight:
		return a.inFlight < b.inFlight
	}
	return a.end(q.standing).number < b.end(q.standing).number != q.standing
}

// refusedBefore is the order of refusal.
func refusedBefore(a, b *Share) bool {
	if a.Critical != b.Critical {
		return b.Critical
	}
	return a.inFlight+a.waiters.Len() > b.inFlight+b.waiters.Len()
}

// shareHeap implements heap.Interface.
type shareHeap struct {
	shares []*Share
	before func(a, b *Share) bool
	slot   int // of Share.index
}

func (h *shareHeap) Len() int           { return len(h.shares) }
func (h *shareHeap) Less(i, j int) bool { return h.before(h.shares[i], h.shares[j]) }

func (h *shareHeap) Swap(i, j int) {
	h.shares[i], h.shares[j] = h.shares[j], h.shares[i]
	h.shares[i].index[h.slot], h.shares[j].index[h.slot] = i, j
}

func (h *shareHeap) Push(share any) {
	s := share.(*Share)
	s.index[h.slot], h.shares = len(h.shares), append(h.shares, s)
}

func (h *shareHeap) Pop() any {
	last := len(h.shares) - 1
	h.shares[last], h.shares = nil, h.shares[:last]
	return nil
}
