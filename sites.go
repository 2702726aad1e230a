package resilientproxy

import (
	"maps"
	"net"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/admin"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/proxy"
)

const maxSites = 20 // that a pool shows

// siteFinder walks the routes, to say where each pool is used.
type siteFinder struct {
	server *caddyhttp.Server
	sites  map[*handlerState][]admin.Site
}

// place is the host names and the path that lead to a route.
type place struct {
	hosts []string
	path  string
	depth int
}

func findSites(ctx caddy.Context) map[*handlerState][]admin.Site {
	f := siteFinder{sites: make(map[*handlerState][]admin.Site)}
	app, _ := ctx.AppIfConfigured("http") // with none, there are no sites
	if app, ok := app.(*caddyhttp.App); ok {
		for _, name := range slices.Sorted(maps.Keys(app.Servers)) {
			f.server = app.Servers[name]
			f.walk(f.server.Routes, place{})
			if f.server.Errors != nil {
				f.walk(f.server.Errors.Routes, place{path: "errors"})
			}
		}
	}
	return f.sites
}

func (f *siteFinder) walk(routes caddyhttp.RouteList, outer place) {
	for _, route := range routes {
		at := outer.within(route)
		for _, handler := range route.Handlers {
			var responses []caddyhttp.ResponseHandler
			switch h := handler.(type) {
			case *Handler:
				f.add(h.state, at)
				responses = h.HandleResponse
			case *reverseproxy.Handler:
				responses = h.HandleResponse
			}
			if at.depth < proxy.MaxRouteDepth {
				f.walk(proxy.InnerRoutes(handler, f.server), at)
			}
			for _, response := range responses {
				f.walk(response.Routes, at)
			}
		}
	}
}

func (p place) within(route caddyhttp.Route) place {
	var hosts, paths []string
	for _, matcher := range slices.Concat(route.MatcherSets...) {
		switch m := matcher.(type) {
		case *caddyhttp.MatchHost:
			hosts = append(hosts, *m...)
		case *caddyhttp.MatchPath:
			paths = append(paths, *m...)
		case *caddyhttp.MatchPathRE:
			paths = append(paths, m.Pattern)
		}
	}
	if hosts != nil {
		p.hosts = hosts
	}
	if paths != nil {
		p.path = strings.TrimPrefix(p.path+" > "+strings.Join(paths, " "), " > ")
	}
	p.depth++
	return p
}

func (f *siteFinder) add(s *handlerState, at place) {
	for _, listen := range f.server.Listen {
		addresses := []string{listen}
		if _, port, err := net.SplitHostPort(listen); err == nil && at.hosts != nil {
			addresses = nil
			for _, host := range at.hosts[:min(len(at.hosts), maxSites)] {
				addresses = append(addresses, net.JoinHostPort(host, port))
			}
		}
		for _, address := range addresses {
			if site := (admin.Site{Address: address, Path: at.path}); len(f.sites[s]) < maxSites && !slices.Contains(f.sites[s], site) {
				f.sites[s] = append(f.sites[s], site)
			}
		}
	}
}
