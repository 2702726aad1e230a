package proxy

import (
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// Named routes can invoke each other in a circle.
const maxRouteDepth = 32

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
		return depth < maxRouteDepth && slices.ContainsFunc(routes, func(route caddyhttp.Route) bool {
			return allowsHost(route.MatcherSets, x.in) && slices.ContainsFunc(route.Handlers, func(handler caddyhttp.MiddlewareHandler) bool {
				switch h := handler.(type) {
				case *caddyhttp.Subroute:
					return search(h.Routes, depth+1)
				case *caddyhttp.Invoke:
					named := server.NamedRoutes[h.Name]
					return named != nil && search(caddyhttp.RouteList{*named}, depth+1)
				}
				return slices.Contains(handlers, caddy.GetModuleName(handler))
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
