package admin

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/replay"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/stats"
)

var descriptions []*prometheus.Desc

func describe(name, help string, labels ...string) *prometheus.Desc {
	desc := prometheus.NewDesc("caddy_resilient_proxy_"+name, help, labels, nil)
	descriptions = append(descriptions, desc)
	return desc
}

var (
	attemptsDesc    = describe("attempts_total", "Attempts, by class of status or of error.", "pool", "upstream", "outcome")
	latencyDesc     = describe("latency_seconds", "Time from the end of a request to its response header.", "pool", "upstream")
	inFlightDesc    = describe("in_flight", "Requests that an upstream has now.", "pool", "upstream")
	streamsDesc     = describe("streams", "Upgraded connections that an upstream has now.", "pool", "upstream")
	limitDesc       = describe("limit", "The requests that an upstream has been learned to work on at once, or 0 for no limit.", "pool", "upstream")
	stateDesc       = describe("upstream_state", "1 for the state that an upstream is in, 0 for the others.", "pool", "upstream", "state")
	requestsDesc    = describe("requests_total", "Requests from clients.", "pool")
	resultsDesc     = describe("results_total", "Requests that have ended, by what the client got.", "pool", "result")
	rescuedDesc     = describe("rescued_total", "Requests that would have failed, by what saved them.", "pool", "means")
	waitDesc        = describe("client_wait_seconds", "Time from a request's arrival to the start of its response, or to its end if it got none.", "pool")
	retriesDesc     = describe("retries_total", "Attempts after a request's first, by what called for them.", "pool", "cause")
	deniedDesc      = describe("retries_denied_total", "Retries that were called for and not made.", "pool", "reason")
	hedgesDesc      = describe("hedges_total", "Hedges sent.", "pool")
	hedgesWonDesc   = describe("hedges_won_total", "Hedges whose response was the one used.", "pool")
	heldDesc        = describe("held_requests", "Requests that are waiting for an upstream.", "pool")
	queueDesc       = describe("queue_length", "Held requests that are waiting for a place on a full upstream.", "pool")
	queueWaitDesc   = describe("queue_wait_seconds", "How long the oldest of those has waited.", "pool")
	refusedDesc     = describe("refused_total", "Requests that were refused with connection_limit_reached.", "pool")
	overloadedDesc  = describe("overloaded", "1 from the start of an overload to its end.", "pool")
	failingOpenDesc = describe("failing_open", "1 while upstreams that fail their checks get traffic.", "pool")
	readyDesc       = describe("ready", "1 while the pool has an upstream for a new request.", "pool")
	recordedDesc    = describe("recorded_bytes", "Memory that bodies take for replays, in all pools.")
)

// Metrics reads the running pools when it is scraped. So it costs a request
// nothing, survives reloads, and has no series for an upstream that has gone.
type Metrics struct{}

// Describe implements prometheus.Collector.
func (Metrics) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range descriptions {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (Metrics) Collect(ch chan<- prometheus.Metric) {
	out := samples(ch)
	out.gauge(recordedDesc, int(replay.Recorded()))
	for _, p := range allPools() {
		s := p.status()
		out.counter(requestsDesc, s.Requests, s.Name)
		r := s.Results
		out.counters(resultsDesc, map[string]uint64{"served": r.Served, "rescued": r.Rescued, "failed": r.Failed, "left": r.Left}, s.Name)
		out.counters(rescuedDesc, r.RescuedBy, s.Name)
		out.histogram(waitDesc, r.Wait, s.Name)
		out.counters(retriesDesc, s.Retries, s.Name)
		out.counters(deniedDesc, s.Denied, s.Name)
		out.counter(hedgesDesc, s.Hedges, s.Name)
		out.counter(hedgesWonDesc, s.HedgesWon, s.Name)
		out.gauge(heldDesc, s.Held, s.Name)
		out.gauge(queueDesc, s.Queue.Length, s.Name)
		out.send(prometheus.NewConstMetric(queueWaitDesc, prometheus.GaugeValue, float64(s.Queue.WaitMillis)/1e3, s.Name))
		out.counter(refusedDesc, s.Refused, s.Name)
		out.flag(overloadedDesc, s.Overloaded, s.Name)
		out.flag(failingOpenDesc, s.FailingOpen, s.Name)
		out.flag(readyDesc, s.Ready, s.Name)
		for u := range s.Upstreams {
			out.upstream(s.Name, u)
		}
	}
}

// Upstreams yields each of the pool's upstreams once, though several backends may list it.
// An address that a later backend has its own settings for comes again, with that backend's name.
func (s Status) Upstreams(yield func(hosts.Status) bool) {
	seen, addresses := make(map[hosts.Key]bool), make(map[string]bool)
	for _, b := range s.Backends {
		for _, u := range b.Upstreams {
			key := hosts.Key{Address: u.Address, Backend: u.Backend}
			if addresses[u.Address] {
				u.Address += " (" + b.Name + ")"
			}
			if !seen[key] && !yield(u) {
				return
			}
			seen[key], addresses[key.Address] = true, true
		}
	}
}

type samples chan<- prometheus.Metric

func (out samples) upstream(pool string, u hosts.Status) {
	out.counters(attemptsDesc, u.Outcomes, pool, u.Address)
	out.gauge(inFlightDesc, u.InFlight, pool, u.Address)
	out.gauge(streamsDesc, u.Streams, pool, u.Address)
	out.gauge(limitDesc, u.Limit, pool, u.Address)
	for _, state := range hosts.States {
		out.flag(stateDesc, state == u.State, pool, u.Address, string(state))
	}
	out.histogram(latencyDesc, u.Latency, pool, u.Address)
}

func (out samples) histogram(desc *prometheus.Desc, h stats.Histogram, labels ...string) {
	var total uint64
	buckets := make(map[float64]uint64)
	for i, count := range h.Counts {
		total += count
		if i < len(stats.Bounds) {
			buckets[stats.Bounds[i]] = total
		}
	}
	out.send(prometheus.NewConstHistogram(desc, total, h.Sum.Seconds(), buckets, labels...))
}

// send drops a sample whose label is not UTF-8, as a discovered address may not be.
func (out samples) send(metric prometheus.Metric, err error) {
	if err == nil {
		out <- metric
	}
}

func (out samples) counter(desc *prometheus.Desc, n uint64, labels ...string) {
	out.send(prometheus.NewConstMetric(desc, prometheus.CounterValue, float64(n), labels...))
}

func (out samples) counters(desc *prometheus.Desc, byLastLabel map[string]uint64, labels ...string) {
	for last, n := range byLastLabel {
		out.counter(desc, n, append(labels, last)...)
	}
}

func (out samples) gauge(desc *prometheus.Desc, n int, labels ...string) {
	out.send(prometheus.NewConstMetric(desc, prometheus.GaugeValue, float64(n), labels...))
}

func (out samples) flag(desc *prometheus.Desc, on bool, labels ...string) {
	n := 0
	if on {
		n = 1
	}
	out.gauge(desc, n, labels...)
}
