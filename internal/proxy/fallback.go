package proxy

import (
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// MaxRouteDepth bounds a walk of the routes, since named ones can invoke each other in a circle.
const MaxRouteDepth = 32

// InnerRoutes returns those that a subroute or an invoke leads to.
func InnerRoutes(handler caddyhttp.MiddlewareHandler, server *caddyhttp.Server) caddyhttp.RouteList {
	switch h := handler.(type) {
	case *caddyhttp.Subroute:
		return h.Routes
	case *caddyhttp.Invoke:
		if named := server.NamedRoutes[h.Name]; named != nil {
			return caddyhttp.RouteList{*named}
		}
	}
	return nil
}

// HasFallback implements retries.Sender.
func (x *exchange) HasFallback() bool { return x.errorRoutesHave("reverse_proxy", "resilient_proxy") }

// errorRoutesHave reports whether handle_errors could pass this request to one of the named handlers.
// Of the routes' matchers it tries only the hosts, since the others may depend on an error that is yet to come.
func (x *exchange) errorRoutesHave(handlers ...string) bool {
	server, _ := x.in.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	if server == nil || server.Errors == nil {
		return false
	}
	var search func(routes caddyhttp.RouteList, depth int) bool
	search = func(routes caddyhttp.RouteList, depth int) bool {
		return depth < MaxRouteDepth && slices.ContainsFunc(routes, func(route caddyhttp.Route) bool {
			return allowsHost(route.MatcherSets, x.in) && slices.ContainsFunc(route.Handlers, func(handler caddyhttp.MiddlewareHandler) bool {
				return search(InnerRoutes(handler, server), depth+1) || slices.Contains(handlers, caddy.GetModuleName(handler))
			})
		})
	}
	return search(server.Errors.Routes, 0)
}

func allowsHost(sets caddyhttp.MatcherSets, r *http.Request) bool {
	return len(sets) == 0 || slices.ContainsFunc(sets, func(set caddyhttp.MatcherSet) bool {
		for _, matcher := range set {
			if hosts, ok := matcher.(*caddyhttp.MatchHost); ok && !hosts.Match(r) {
				return false
			}
		}
		return true
	})
}
