package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/caddyserver/caddy/v2"
	"golang.org/x/sync/errgroup"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
)

const (
	drainPollInterval = 20 * time.Millisecond
	verifyInterval    = 100 * time.Millisecond
	parallelChecks    = 32
)

// drainStatus is what an upstream is still doing in the pools that have it.
type drainStatus struct {
	Upstream string   `json:"upstream"`
	Pools    []string `json:"pools"`
	// Drained is true if it is drained or draining in each of them.
	Drained bool `json:"drained"`
	hosts.Work
	Error string `json:"error,omitempty"`
}

// target is an address, and the pools that a request about it means.
type target struct {
	address string
	pools   []Pool
}

// findTarget leaves out the pools that do not have the upstream.
func findTarget(r *http.Request) (target, error) {
	t := target{address: r.URL.Query().Get("upstream")}
	if t.address == "" {
		return t, apiError(http.StatusBadRequest, `parameter "upstream" is missing: expected an address`)
	}
	pools, err := poolsIn(r)
	t.pools = slices.DeleteFunc(slices.Clone(pools), func(p Pool) bool { return p.Hosts.At(t.address) == nil })
	return t, err
}

// parseAction reads a drain or a resume. wait is negative if it has none.
func parseAction(r *http.Request) (t target, wait time.Duration, err error) {
	wait = -1
	if r.URL.Query().Has("wait") {
		wait, err = caddy.ParseDuration(r.URL.Query().Get("wait"))
		if err != nil || wait < 0 {
			return t, 0, apiError(http.StatusBadRequest, `parameter "wait": expected a duration such as 30s`)
		}
	}
	t, err = findTarget(r)
	if err == nil && len(t.pools) == 0 {
		err = apiError(http.StatusNotFound, "unknown upstream %q", t.address)
	}
	return t, wait, err
}

func (t target) status() drainStatus {
	status := drainStatus{Upstream: t.address, Pools: []string{}, Drained: true}
	for _, p := range t.pools {
		work, drained := p.Hosts.Work(t.address)
		status.Pools, status.Drained = append(status.Pools, p.Name), status.Drained && drained
		status.Add(work)
	}
	return status
}

func (t target) fail(w http.ResponseWriter, code int, format string, args ...any) error {
	status := t.status()
	status.Error = fmt.Sprintf(format, args...)
	return respond(w, code, status)
}

func showWork(w http.ResponseWriter, r *http.Request) error {
	t, err := findTarget(r)
	if err != nil {
		return err
	}
	return respond(w, http.StatusOK, t.status())
}

func drain(w http.ResponseWriter, r *http.Request) error {
	t, wait, err := parseAction(r)
	if err != nil {
		return err
	}
	for _, p := range t.pools {
		p.Hosts.Drain(t.address, r.PathValue("pool") == "")
	}
	// The pools found now go on counting their work, whatever a reload does meanwhile.
	ctx, cancel := context.WithTimeout(r.Context(), wait)
	defer cancel()
	for {
		switch status := t.status(); {
		case wait < 0, status.Drained && status.Idle():
			return respond(w, http.StatusOK, status)
		case !status.Drained:
			return t.fail(w, http.StatusConflict, "resumed while draining")
		case !sleep(ctx, drainPollInterval):
			return t.fail(w, http.StatusGatewayTimeout, "still draining after %v", wait)
		}
	}
}

// resume, with a wait, leaves the upstream drained until checks begun from now on have passed in each pool.
func resume(w http.ResponseWriter, r *http.Request) error {
	begun := time.Now()
	t, wait, err := parseAction(r)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(r.Context(), wait)
	defer cancel()
	var reason error
	for wait >= 0 {
		checked, failure := t.pools, t.verify(ctx)
		t, _, err = parseAction(r)
		if err != nil { // a reload may have changed the pools and their checks
			return err
		}
		if slices.ContainsFunc(t.pools, func(p Pool) bool { return p.Hosts.DrainedSince(t.address, begun) }) {
			return t.fail(w, http.StatusConflict, "drained again while it was being checked")
		}
		if failure == nil && slices.EqualFunc(checked, t.pools, func(a, b Pool) bool { return a.Checks == b.Checks }) {
			break
		}
		if ctx.Err() == nil || reason == nil { // a check that the deadline cut short says less than the one before
			reason = cmp.Or(failure, errors.New("a reload changed its checks"))
		}
		if !sleep(ctx, verifyInterval) {
			return t.fail(w, http.StatusGatewayTimeout, "not resumed after %v: %v", wait, reason)
		}
	}
	for _, p := range t.pools {
		p.Hosts.Resume(t.address, wait >= 0)
	}
	return respond(w, http.StatusOK, t.status())
}

// verify runs the checks of each pool on the upstream.
func (t target) verify(ctx context.Context) error {
	var checks errgroup.Group
	checks.SetLimit(parallelChecks)
	for _, p := range t.pools {
		for _, host := range p.Hosts.At(t.address) {
			checks.Go(func() error { return p.Probes.Verify(ctx, p.Client, host) })
		}
	}
	return checks.Wait()
}

// sleep reports whether ctx lasted that long.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
