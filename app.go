package resilientproxy

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyevents"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admin"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/deploy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
)

const appName = "resilient_proxy"

func init() {
	caddy.RegisterModule(new(App))
}

// running lists the configs that have started and not been cleaned up, the one in
// charge last. There are two only for a moment during a reload. The lock covers each App too.
var running struct {
	sync.Mutex
	apps []*App
}

// App gathers one config's resilient_proxy handlers, and passes their state from
// one config to the next. The first handler loads it.
//
// A config goes through four steps, and can be rejected after any:
//
//	Provision   modules are loaded; running state is not touched
//	bind        pools are made, sharing their predecessors' state; requests can be served
//	Handle      the "started" event: probes begin, and the admin API shows these pools
//	Cleanup     what no later config has kept is let go
type App struct {
	// Share drains and switches with the instances that have this name and the same storage. Default: keep them to this instance
	Fleet string `json:"fleet,omitempty"`

	ctx      caddy.Context
	deploys  *deploy.Config
	events   *caddyevents.App
	handlers []*handlerState
	byConfig map[string]*handlerState
	names    map[string]bool

	bind          func()
	bound, closed bool
}

// CaddyModule returns the Caddy module information.
func (*App) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: appName, New: func() caddy.Module { return new(App) }}
}

// Provision implements caddy.Provisioner.
func (a *App) Provision(ctx caddy.Context) error {
	a.byConfig, a.names, a.bind = make(map[string]*handlerState), make(map[string]bool), sync.OnceFunc(a.bindHandlers)
	if err := checkFleet(a.Fleet); err != nil {
		return err
	}
	a.ctx = ctx
	var previous *deploy.Config
	running.Lock()
	if len(running.apps) > 0 {
		previous = running.apps[len(running.apps)-1].deploys
	}
	running.Unlock()
	a.deploys = deploy.Open(previous, ctx.Storage(), strings.ToLower(a.Fleet))
	events, err := ctx.App("events")
	if err != nil {
		return err
	}
	a.events = events.(*caddyevents.App)
	if err := ctx.GetMetricsRegistry().Register(admin.Metrics{}); err != nil {
		return err
	}
	return a.events.On("started", a)
}

// stateFor returns the state for a handler's config. The Caddyfile
// adapter copies a site for each listener, and the copies share one.
func (a *App) stateFor(config, name string) (s *handlerState, isNew bool, err error) {
	running.Lock()
	defer running.Unlock()
	if s := a.byConfig[config]; s != nil {
		return s, false, nil
	}
	if a.bound {
		return nil, false, errors.New("a handler cannot be added to a config that has started")
	}
	if name != "" && a.names[name] {
		return nil, false, fmt.Errorf("name %q is used by two handlers that differ: expected each pool to have its own", name)
	}
	s = &handlerState{config: config, events: a.events}
	a.handlers, a.byConfig[config], a.names[name] = append(a.handlers, s), s, true
	return s, true, nil
}

// bindHandlers waits until every handler is known, since they compete for predecessors and names.
func (a *App) bindHandlers() {
	running.Lock()
	defer running.Unlock()
	a.bound = true
	var old []*handlerState
	if len(running.apps) > 0 && !a.closed {
		old = running.apps[len(running.apps)-1].handlers
	}
	snapshot := make(hosts.Snapshot)
	for _, s := range old {
		snapshot.Add(s.proxy.Pool.Hosts)
	}
	predecessors := matchPredecessors(a.handlers, old)
	keyPools(a.handlers, predecessors, a.names)
	namePools(a.handlers, predecessors, a.names)
	for _, s := range a.handlers {
		s.bind(predecessors[s], snapshot)
		if a.closed { // a request that a rejected config had accepted
			s.closePool(new(sync.WaitGroup))
		}
	}
	a.deploys.Prepare(a.pools())
}

func (a *App) pools() []deploy.Pool {
	pools := make([]deploy.Pool, len(a.handlers))
	for i, s := range a.handlers {
		pools[i] = deploy.Pool{Pool: s.proxy.Pool, Key: s.key, FormerKey: s.formerKey}
	}
	return pools
}

// Handle takes the "started" event, the first sign that a config has been accepted.
func (a *App) Handle(context.Context, caddy.Event) error {
	a.bind()
	running.Lock()
	defer running.Unlock()
	if slices.Contains(running.apps, a) {
		return nil // another module's event of the same name
	}
	for _, old := range running.apps {
		for _, s := range old.handlers {
			s.deactivate()
		}
	}
	running.apps = append(running.apps, a)
	a.activate()
	return nil
}

func (a *App) activate() {
	pools, shown := a.pools(), make([]admin.Pool, len(a.handlers))
	sites := findSites(a.ctx)
	for i, s := range a.handlers {
		s.activate()
		shown[i] = admin.Pool{Pool: pools[i], History: s.proxy.History, Sites: sites[s]}
	}
	a.deploys.Activate(pools)
	admin.Publish(shown, a.deploys.Manager)
}

// Start implements caddy.App. It does not mean that the config was accepted.
func (*App) Start() error { return nil }

// Stop implements caddy.App.
func (*App) Stop() error { return nil }

// Cleanup implements caddy.CleanerUpper.
func (a *App) Cleanup() error {
	var closing sync.WaitGroup
	defer closing.Wait() // so that WebSockets get their close frames before the process exits
	running.Lock()
	defer running.Unlock()
	if a.closed {
		return nil
	}
	a.closed = true
	at := slices.Index(running.apps, a)
	if at >= 0 {
		running.apps = slices.Delete(running.apps, at, at+1)
	}
	switch {
	case at == 0 && len(running.apps) == 0:
		admin.Publish(nil, a.deploys.Manager)
		a.deploys.Close(caddy.Exiting())
	case at == len(running.apps): // it was rejected after it had started
		previous := running.apps[at-1]
		for s, from := range matchPredecessors(previous.handlers, a.handlers) {
			s.formerKey = from.key
		}
		previous.activate()
	}
	for _, s := range a.handlers {
		s.close(&closing)
	}
	return nil
}

var (
	_ caddy.App           = (*App)(nil)
	_ caddy.Provisioner   = (*App)(nil)
	_ caddy.CleanerUpper  = (*App)(nil)
	_ caddyevents.Handler = (*App)(nil)
)
