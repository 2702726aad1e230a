package admin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/deploy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
)

// drainStatus is what an upstream or a backend is still doing in the pools that have it.
type drainStatus struct {
	Upstream string   `json:"upstream,omitempty"`
	Backend  string   `json:"backend,omitempty"`
	Pools    []string `json:"pools"`
	// Drained is true if it is drained or draining in each of them.
	Drained bool `json:"drained"`
	hosts.Work
	// Traffic says where each of them now sends its requests.
	Traffic map[string]string `json:"traffic"`
	result
}

// result is what every command answers.
type result struct {
	Fleet string `json:"fleet,omitempty"`
	// NotSaved says why a command that has taken effect here is not yet in storage.
	NotSaved string `json:"not_saved,omitempty"`
	deploy.Progress
	Error string `json:"error,omitempty"`
}

// conclude fills in the result of a command, and returns the status for err, which ended its wait.
func (r *result) conclude(ctx context.Context, c deploy.Command, err error, timedOut string) int {
	r.Fleet = c.Fleet()
	if err := c.Saved(ctx); err != nil {
		r.NotSaved = err.Error()
	}
	return r.fail(err, timedOut)
}

// conflict is an error that no more waiting would end.
type conflict struct{ error }

func (r *result) fail(err error, timedOut string) int {
	switch _, conflicts := errors.AsType[conflict](err); {
	case err == nil:
		return http.StatusOK
	case conflicts, errors.Is(err, deploy.ErrOvertaken):
		r.Error = err.Error()
		return http.StatusConflict
	}
	r.Error = timedOut + ": " + err.Error()
	return http.StatusGatewayTimeout
}

// target is an address or a backend, and the pools that a request about it means.
type target struct {
	deploy.Target
	address string // as it was given
	pools   []Pool
}

// findTarget leaves out the pools that do not have it.
func findTarget(r *http.Request) (target, error) {
	t := target{address: r.URL.Query().Get("upstream"), Backend: r.URL.Query().Get("backend")}
	if (t.address == "") == (t.Backend == "") {
		return t, apiError(http.StatusBadRequest, `expected either the parameter "upstream", with an address, or a pool's "backend"`)
	}
	if t.address != "" {
		t.Upstream = hosts.CanonicalAddress(t.address)
	}
	pools, err := poolsIn(r)
	if err == nil && r.PathValue("pool") != "" {
		t.Pool = pools[0].Key
	}
	t.pools = slices.DeleteFunc(slices.Clone(pools), func(p Pool) bool {
		has, _ := p.Has(t.Target.Target)
		work, _ := p.Work(t.Target.Target) // a reload may have removed it
		return !has && work.Idle()
	})
	return t, err
}

func (t target) unknown() error {
	if t.Backend != "" {
		return apiError(http.StatusNotFound, "unknown backend %q", t.Backend)
	}
	return apiError(http.StatusNotFound, "unknown upstream %q", t.address)
}

func durationIn(r *http.Request, name string, otherwise time.Duration) (time.Duration, error) {
	if !r.URL.Query().Has(name) {
		return otherwise, nil
	}
	d, err := caddy.ParseDuration(r.URL.Query().Get(name))
	if err != nil || d < 0 {
		return 0, apiError(http.StatusBadRequest, "parameter %q: expected a duration such as 30s", name)
	}
	return d, nil
}

// parseAction reads a drain or a resume. wait is negative if it has none. A saved drain may name a target that no pool has.
func parseAction(r *http.Request) (t target, wait time.Duration, err error) {
	wait, err = durationIn(r, "wait", -1)
	if err == nil {
		t, err = findTarget(r)
	}
	if err == nil && len(t.pools) == 0 && (deploys() == nil || !deploys().HasDrain(t.Target)) {
		err = t.unknown()
	}
	return t, wait, err
}

func (t target) status() drainStatus {
	status := drainStatus{Upstream: t.address, Backend: t.Backend, Pools: []string{}, Drained: true, Traffic: make(map[string]string)}
	for _, p := range t.pools {
		work, drained := p.Work(t.Target.Target)
		status.Pools, status.Drained, status.Traffic[p.Name] = append(status.Pools, p.Name), status.Drained && drained, p.traffic()
		status.Add(work)
	}
	return status
}

func (p Pool) traffic() string {
	switch backends := p.Destinations(); {
	case len(backends) == 1:
		return "traffic goes to backend " + backends[0]
	case len(backends) > 1:
		return "traffic goes to backends " + strings.Join(backends, ", ")
	case p.Hold > 0:
		return fmt.Sprintf("traffic has nowhere to go, and requests wait for a resume within %v", p.Hold)
	}
	return "traffic has nowhere to go, and requests fail after any lb_try_duration"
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
	command := deploys().Drain(t.Target)
	var progress deploy.Progress
	if wait >= 0 {
		ctx, cancel := context.WithTimeout(r.Context(), wait)
		defer cancel()
		progress, err = command.Await(ctx, func() (string, error) {
			if now, _ := findTarget(r); !now.status().Drained {
				return "", conflict{errors.New("resumed while draining")}
			}
			// The pools found at first go on counting their work, whatever a reload does meanwhile.
			return waitingFor(t.status().Work), nil
		})
	}
	status := t.status()
	status.Progress = progress
	code := status.conclude(r.Context(), command, err, fmt.Sprintf("still draining after %v", wait))
	return respond(w, code, status)
}

func waitingFor(work hosts.Work) string {
	if work.Idle() {
		return ""
	}
	return work.Describe()
}

// resume, with a wait, leaves the target drained until checks begun from now on have passed in each pool, on each instance.
func resume(w http.ResponseWriter, r *http.Request) error {
	t, wait, err := parseAction(r)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(r.Context(), wait)
	defer cancel()
	var check *deploy.Command
	if wait >= 0 {
		check = new(deploys().Check(t.Target, "", wait))
		if progress, err := check.Await(ctx, check.Passed); err != nil {
			check.Abandon()
			if errors.Is(err, deploy.ErrOvertaken) {
				err = conflict{errors.New("drained again, or removed, while it was being checked")}
			}
			status := t.status()
			status.Progress = progress
			code := status.fail(err, fmt.Sprintf("not resumed after %v", wait))
			return respond(w, code, status)
		}
	}
	command := deploys().Resume(t.Target, check)
	t, _ = findTarget(r) // a reload may have changed the pools
	var progress deploy.Progress
	if check != nil {
		progress, err = command.Await(ctx, func() (string, error) { return "", nil })
	} else {
		for _, p := range t.pools {
			p.Forgive(t.Target.Target, false)
		}
	}
	status := t.status()
	if status.Progress = progress; status.Drained && len(t.pools) > 0 {
		err = conflict{errors.New("it is still drained, with its backend or by a later command")}
	}
	code := status.conclude(r.Context(), command, err, fmt.Sprintf("resumed here, but not everywhere after %v", wait))
	return respond(w, code, status)
}
