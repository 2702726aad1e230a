package resilientproxy

import (
	"encoding/json"
	"errors"
	"slices"

	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	_ "github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy/fastcgi" // registers php_fastcgi

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/directive"
)

func init() {
	directive.Register(&directive.Replacement{Name: "resilient_php_fastcgi", Stock: "php_fastcgi", Parse: parsePHP})
}

// parsePHP has php_fastcgi expand the line, and puts our handler in place of its
// reverse_proxy. It takes the subdirectives of both php_fastcgi and resilient_proxy.
func parsePHP(helper httpcaddyfile.Helper, expand httpcaddyfile.UnmarshalFunc) ([]httpcaddyfile.ConfigValue, error) {
	helper.Next()
	matcher, err := helper.ExtractMatcherSet()
	if err != nil {
		return nil, err
	}
	var routes caddyhttp.Subroute
	var proxy *json.RawMessage
	handler, err := parseHandler(helper.Dispenser, func(d *caddyfile.Dispenser, stock *reverseproxy.Handler) error {
		// The matcher is gone, and an address that looks like one must not be taken for it.
		head, body := splitBlock(d)
		everything := head[0]
		everything.Text = "*"
		values, err := expand(helper.WithDispenser(joinBlock(slices.Insert(head, 1, everything), body)))
		if err != nil {
			return err
		}
		routes, _ = values[0].Value.(caddyhttp.Subroute)
		if len(routes.Routes) == 0 {
			return errors.New("this version of Caddy expands php_fastcgi in a way that resilient_php_fastcgi does not know")
		}
		proxy = &routes.Routes[len(routes.Routes)-1].HandlersRaw[0]
		return json.Unmarshal(*proxy, stock)
	})
	if err != nil {
		return nil, err
	}
	*proxy = caddyconfig.JSONModuleObject(handler, "handler", handler.CaddyModule().ID.Name(), nil)
	if matcher != nil {
		return helper.NewRoute(matcher, &routes), nil
	}
	return []httpcaddyfile.ConfigValue{{Class: "route", Value: routes}}, nil
}
