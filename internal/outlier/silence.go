package outlier

import "time"

const (
	// MinPatience is the least that a request must have waited to be overdue.
	MinPatience = time.Second
	// HarmlessTrialWait is how long a silent upstream waits for a trial that could be rescued, before any will do.
	HarmlessTrialWait = 30 * time.Second
	// OverdueRequests is how many it takes, with no answer meanwhile, to show that an upstream is not answering.
	OverdueRequests = 3

	// A route is quick once it has had so many answers, if no more than this share of about so many took MinPatience.
	minQuickAnswers = 3
	maxSlowShare    = 0.01
	slowMemory      = 256
)

// quickness tells a route that is usually quick from a report or a long poll.
type quickness struct {
	waits     int
	slowShare float64
}

// NoteWait takes how long a request waited for its upstream.
func (q *quickness) NoteWait(took time.Duration) {
	q.waits = min(q.waits+1, slowMemory)
	q.slowShare -= q.slowShare / float64(q.waits)
	if took >= MinPatience {
		q.slowShare += 1 / float64(q.waits)
	}
}

// Quick reports whether the route is known to be answered promptly.
func (r *Route) Quick() bool {
	return r.key != 0 && r.waits >= minQuickAnswers && r.slowShare <= maxSlowShare
}

// Overdue reports whether the route is quick, and that is far longer than it takes, and no less than least.
func (r *Route) Overdue(waited, least time.Duration) bool {
	return r.Quick() && r.outlastedBy(waited, least)
}

func (r *Route) outlastedBy(waited, least time.Duration) bool {
	return waited >= least && waited >= 10*r.Median()
}

// Outwaited reports whether a request that has waited so long shows its route to be slow: the upstream was answering others meanwhile.
func (r *Record) Outwaited(waited time.Duration, now time.Time) bool {
	return waited >= MinPatience && now.Sub(r.AnsweredAt) < waited-MinPatience/2
}

// Suspect reports whether it may have stopped answering, and has too few requests to show that.
func (r *Record) Suspect(now time.Time) bool {
	return r.unanswered < OverdueRequests && r.silent(now) && r.silence.Route.Quick() &&
		now.Sub(r.silence.since) > max(MinPatience/10, 3*r.silence.Route.longest)
}

// AwaitsHarmlessTrial reports whether it is Suspect, and a request that could not be rescued should not yet be the one to find out.
func (r *Record) AwaitsHarmlessTrial(now time.Time) bool {
	return r.Suspect(now) && now.Sub(r.silence.since) < HarmlessTrialWait
}

// NoteAnswer takes a response of any status.
func (r *Record) NoteAnswer(now time.Time) { r.AnsweredAt, r.unanswered = now, 0 }

// Unanswered reports whether a client that left after waiting so long had waited far longer than the route takes. It is asked
// for less if the upstream answered nothing meanwhile. A route with no success is taken to be quick, unless it has shown otherwise.
func (r *Record) Unanswered(route *Route, waited time.Duration, now time.Time) bool {
	silent, longest := now.Sub(r.AnsweredAt) >= waited/2, route.quantile(0.99, nil, 1)
	switch {
	case longest == 0 || route.key == 0:
		return silent && waited >= MinPatience && route.slowShare == 0
	case silent:
		return waited >= max(MinPatience/4, 2*longest)
	}
	return waited >= max(MinPatience, 10*longest) && route.slowShare < 0.5
}
