package deploy

import (
	"context"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

const (
	checkInterval  = 100 * time.Millisecond
	parallelChecks = 32
)

// check runs a target's checks on this instance until they pass. The manager's lock guards its report.
type check struct {
	report
	cancel context.CancelFunc
}

func (m *Manager) beginCheck(e Entry) {
	if m.checks[e.ID] != nil {
		return
	}
	ctx, cancel := context.WithDeadline(context.Background(), e.Until.Add(clockSkew))
	c := &check{report{Failure: "its checks have not finished"}, cancel}
	m.checks[e.ID] = c
	wake.Up(m.wake)
	go func() {
		for ctx.Err() == nil && !m.runCheck(ctx, e, c) {
			wake.After(ctx, checkInterval)
		}
	}()
}

func (m *Manager) verifications(e Entry) (needed []upstreams.Verification, pools []Pool) {
	pools, _ = m.poolsOf(e)
	for _, p := range pools {
		needed = append(needed, p.Verifications(e.Target.Target)...)
	}
	return needed, pools
}

func (m *Manager) runCheck(ctx context.Context, e Entry, c *check) (passed bool) {
	m.mu.Lock()
	checked, _ := m.verifications(e)
	m.mu.Unlock()
	var checks errgroup.Group
	checks.SetLimit(parallelChecks)
	for _, v := range checked {
		checks.Go(func() error {
			err := v.Verify(ctx, v.Host)
			if err != nil && e.Backend != "" {
				err = fmt.Errorf("%s: %w", v.Host.Address, err)
			}
			return err
		})
	}
	err := checks.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	needed, pools := m.verifications(e)
	isNew := func(v upstreams.Verification) bool {
		return !slices.ContainsFunc(checked, func(c upstreams.Verification) bool { return c.Host == v.Host && c.Checks == v.Checks })
	}
	switch {
	case ctx.Err() != nil:
	case err != nil:
		c.Failure = err.Error()
	case needed == nil:
		c.Failure = "it has no upstream to check"
	case slices.ContainsFunc(needed, isNew):
		c.Failure = "its upstreams or their checks changed meanwhile"
	default:
		c.report = report{Passed: true}
		for _, p := range pools { // what an earlier build did would keep traffic from this one
			p.Forgive(e.Target.Target, true)
		}
		m.apply()
	}
	return c.Passed
}
