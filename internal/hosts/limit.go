package hosts

import (
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outlier"
)

// noteLimit tells the learned limit how the attempt ended. took is negative if the time was the client's.
func (a *Attempt) noteLimit(result outlier.Result, took time.Duration, now time.Time) {
	limit := &a.Host.Limit
	a.freePlace()
	switch {
	case !a.Host.registry.rules.LearnsLimit:
	case result == outlier.Success && took >= 0:
		a.judged.Route.NoteTook(took, now)
		if !a.judged.Route.Bypasses() {
			limit.NoteAnswer(a.place, took, now)
		}
	case result == outlier.Abandoned || result == outlier.GivenUp:
		if _, late := a.judged.Route.Timing(took); late && took >= outlier.MinPatience {
			a.judged.Route.NoteTook(took, now)
			limit.NoteGivenUp(now)
		}
	}
}

// AtLimit reports whether the learned limit has no place for a request to the route with that key.
func (h *Host) AtLimit(route uint64) bool {
	return h.Limit.Full() && !h.registry.routes.Peek(route).Bypasses()
}

func (a *Attempt) freePlace() {
	a.Host.Limit.Free(&a.place)
	if a.Share != nil {
		a.Share.End()
		a.Share = nil
	}
}

// expirePlaces frees those of long polls, and of requests whose clients are slow to upload.
func (h *Host) expirePlaces(now time.Time) {
	lasts := h.Limit.PlaceLasts()
	for a := h.awaited.oldest; a != nil && now.Sub(a.begun) >= watchInterval; a = a.newer {
		if !a.place.Taken() {
			continue
		}
		if _, uploaded := a.request.UploadedAt(); !uploaded || now.Sub(a.begun) > lasts || h.Limit.Proven() && a.judged.Route.Median() > lasts {
			h.Limit.Free(&a.place)
		}
	}
	h.Limit.Expire(now)
}

// reviewLimit acts on any change to the learned limit, or to the places under it.
func (h *Host) reviewLimit(now time.Time) {
	r := h.registry
	if limited := h.Limit.Size() > 0; limited != h.limited {
		h.limited = limited
		if limited {
			r.Limited.Add(1)
		} else if r.Limited.Add(-1) == 0 && r.Overloaded {
			r.Overloaded = false
			r.Announce(Change{At: now, State: OverloadEnded, Reason: "no upstream needs a limit"})
		}
	}
	if h.Limit.Proven() && !r.Overloaded {
		r.Overloaded = true
		r.Announce(Change{At: now, State: Overloaded, Reason: "an upstream has more requests than it can work on"})
	}
	if h.Wanted && !h.Limit.Full() {
		h.Wanted = false
		r.observer.HostFreed(h)
	}
}
