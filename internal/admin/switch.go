package admin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/deploy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
)

const defaultSwitchWait = 30 * time.Second

// switchResult is how a switch, or its reset, has left a pool.
type switchResult struct {
	Pool    string               `json:"pool"`
	Switch  *deploy.SwitchStatus `json:"switch"`
	Traffic string               `json:"traffic"`
	result
}

// switchRequest is a request to switch a pool, which a reload may replace meanwhile.
type switchRequest struct {
	switchResult
	pool       Pool
	wait, over time.Duration
}

func (s *switchRequest) current() Pool {
	pools := allPools()
	if at := slices.IndexFunc(pools, func(p Pool) bool { return p.Hosts == s.pool.Hosts }); at >= 0 {
		return pools[at]
	}
	return s.pool
}

func switchPool(w http.ResponseWriter, r *http.Request) error {
	pools, err := poolsIn(r)
	if err != nil {
		return err
	}
	s, query := switchRequest{pool: pools[0]}, r.URL.Query()
	if s.wait, err = durationIn(r, "wait", defaultSwitchWait); err != nil {
		return err
	}
	if s.over, err = durationIn(r, "over", 0); err != nil {
		return err
	}
	var code int
	switch backend := query.Get("backend"); {
	case query.Get("reset") == "true" && backend == "" && !query.Has("over"):
		code = s.reset(r.Context())
	case backend == "" || query.Has("reset"):
		return apiError(http.StatusBadRequest, `expected either the parameter "backend", or "reset=true" without "over"`)
	default:
		t := target{Pool: s.pool.Key, Backend: backend}
		if err := s.accept(t); err != nil {
			return err
		}
		code = s.run(r.Context(), t.Target)
	}
	p := s.current()
	s.Pool, s.Switch, s.Traffic = p.Name, deploys().SwitchOf(p.Pool), p.traffic()
	return respond(w, code, s.switchResult)
}

func (s *switchRequest) accept(t target) error {
	if has, _ := s.pool.Has(t.Target.Target); !has {
		return t.unknown()
	}
	_, drained := s.pool.Work(t.Target.Target)
	switch peers := s.pool.Peers(t.Backend); {
	case drained:
		return apiError(http.StatusConflict, "backend %q is drained: expected a resume first", t.Backend)
	case peers == nil:
		return apiError(http.StatusConflict, "backend %q is at a priority that has no weight, and so no traffic to move", t.Backend)
	case slices.Equal(peers, []string{t.Backend}): // there is nothing to compare it with
		s.over = 0
	}
	return nil
}

func (s *switchRequest) reset(ctx context.Context) int {
	command := deploys().Reset(s.pool.Key)
	waiting, cancel := context.WithTimeout(ctx, s.wait)
	defer cancel()
	var err error
	s.Progress, err = command.Await(waiting, func() (string, error) { return "", nil })
	return s.conclude(ctx, command, err, fmt.Sprintf("reset here, but not everywhere after %v", s.wait))
}

func (s *switchRequest) run(ctx context.Context, t deploy.Target) int {
	layout := s.pool.Layout()
	checking, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.wait) // a switch outlives its command
	defer cancel()
	check := deploys().Check(t, layout, s.wait)
	var err error
	if s.Progress, err = check.Await(checking, check.Passed); err != nil {
		check.Abandon()
		return s.fail(err, fmt.Sprintf("not switched, since backend %s has not passed its checks after %v", t.Backend, s.wait))
	}
	command := deploys().Switch(t, layout, s.over, check)
	if _, err = command.Finished(ctx); err == nil {
		finishing, cancel := context.WithTimeout(ctx, s.wait)
		defer cancel()
		s.Progress, err = command.Await(finishing, func() (string, error) {
			e, err := command.Finished(finishing) // another instance's rollback may come late
			if e.State == hosts.RolledBack {
				err = conflict{errors.New("rolled back: " + e.Reason)}
			}
			return waitingFor(s.current().RetiredWork()), err
		})
	}
	return s.conclude(ctx, command, err, fmt.Sprintf("switched, but the old backend has not finished after %v", s.wait))
}
