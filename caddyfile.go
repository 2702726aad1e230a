package resilientproxy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/directive"
)

func init() {
	directive.Register(&directive.Replacement{Name: "resilient_proxy", Stock: "reverse_proxy", Parse: parseCaddyfile})
}

// parser takes our subdirectives out of the block, and gives the rest to stock's parser.
type parser struct {
	*Handler
	head     line
	forStock []line
	blocks   []backendBlock
	matchers map[string]caddyhttp.ResponseMatcher
	seen     map[string]line
	backup   *Backend
}

func newParser(head line) *parser {
	return &parser{Handler: new(Handler), head: head.withoutCommas(), matchers: make(map[string]caddyhttp.ResponseMatcher), seen: make(map[string]line)}
}

// parseCaddyfile parses the directive. Beside every subdirective of reverse_proxy, it takes:
//
//	resilient_proxy [<matcher>] [<upstreams...>] {
//	    name <pool>
//
//	    backend <name> [<upstreams...>] {
//	        to           <upstreams...>
//	        dynamic      <source> ...
//	        weight       <n>
//	        priority     <n>
//	        max_requests <n>
//	        transport    ...
//	        header_up    ...
//	        health_*, ready_*
//	    }
//	    backup   <upstreams...>
//	    failover [unavailable] [invalid]
//
//	    retry_on      <conditions...>
//	    retry_backoff <base> [<max>]
//	    retry_budget  <percent> [<per second>] | off
//	    retry_buffer  <size>
//	    retry_timeout <duration>
//	    hedge         [<delay>]
//	    hold          <duration> | off
//
//	    adaptive_limit [<max wait>] {
//	        fair_by  <placeholder>
//	        critical <matcher>
//	    }
//	    max_requests <n>
//
//	    health_check     connect | tls | http | grpc [<service>]
//	    health_scheme    http | https
//	    ready_uri        <uri>
//	    ready_interval   <duration>
//	    ready_header
//	    fail_open        [<percent>]
//	    outlier_ejection off
//	    slow_start       <duration>
//
//	    error_status <error type> <status>
//	}
func parseCaddyfile(helper httpcaddyfile.Helper, _ httpcaddyfile.UnmarshalFunc) ([]httpcaddyfile.ConfigValue, error) {
	helper.Next()
	matcher, err := helper.ExtractMatcherSet()
	if err != nil {
		return nil, err
	}
	handler, err := parseHandler(helper.Dispenser, func(d *caddyfile.Dispenser, stock *reverseproxy.Handler) error {
		if err := stock.UnmarshalCaddyfile(d); err != nil {
			return err
		}
		return stock.FinalizeUnmarshalCaddyfile(helper)
	})
	if err != nil {
		return nil, err
	}
	return helper.NewRoute(matcher, handler), nil
}

// stockParser reads a line, with no matcher and none of our subdirectives, into stock's handler.
type stockParser func(*caddyfile.Dispenser, *reverseproxy.Handler) error

func parseHandler(d *caddyfile.Dispenser, parseStock stockParser) (*Handler, error) {
	head, body := splitBlock(d)
	p := newParser(head)
	// Matchers first, since retry_on may stand above the one that it names.
	for i, l := range body {
		body[i] = l.normalized()
		if strings.HasPrefix(l.name(), "@") {
			if err := caddyhttp.ParseNamedResponseMatcher(caddyfile.NewDispenser(body[i]), p.matchers); err != nil {
				return nil, err
			}
		}
	}
	for _, l := range body {
		if err := p.parse(l); err != nil {
			return nil, err
		}
	}
	if err := p.parseRest(parseStock); err != nil {
		return nil, err
	}
	if err := cmp.Or(p.checkSchemes(), p.finishBackends()); err != nil {
		return nil, err
	}
	if err := p.validate(); err != nil {
		option := strings.TrimRight(strings.Fields(err.Error())[0], ":,")
		if l, ok := p.seen[option]; ok {
			return nil, l.wrap(err)
		}
		return nil, p.head.wrap(err)
	}
	return p.Handler, nil
}

func (p *parser) parse(l line) error {
	name := l.name()
	_, repeated := p.seen[name]
	p.seen[name] = l
	o, isOurs := options[name]
	switch {
	case name == "backend":
		return p.parseBackend(l)
	case name == "backup":
		return p.parseBackup(l)
	case name == "adaptive_limit" && !repeated:
		return p.parseAdaptiveLimit(l)
	case name == "fair_by", name == "critical":
		return l.wrap(fmt.Errorf("%s: expected it inside the block of adaptive_limit", name))
	case !isOurs && name != "adaptive_limit":
		p.forStock = append(p.forStock, l)
		return nil
	case repeated && !o.repeats:
		return l.wrap(fmt.Errorf("%s is repeated: expected it once", name))
	}
	args, err := l.args(o.least, o.most, o.usage)
	if err != nil {
		return err
	}
	return l.wrap(o.parse(p, args))
}

func (p *parser) parseRest(parseStock stockParser) error {
	var stock reverseproxy.Handler
	if err := checkAddresses(append([]line{p.head}, named("to", p.forStock)...), false); err != nil {
		return err
	}
	if err := parseStock(joinBlock(p.head, p.forStock), &stock); err != nil {
		if strings.HasPrefix(err.Error(), "unrecognized subdirective") {
			ours := strings.Join(slices.Sorted(maps.Keys(options)), ", ")
			return fmt.Errorf("%w: expected a subdirective of reverse_proxy, or adaptive_limit, backend, backup, %s", err, ours)
		}
		return err
	}
	if stock.LoadBalancing != nil {
		made(&p.LoadBalancing).LoadBalancing = *stock.LoadBalancing
	}
	if checks := stock.HealthChecks; checks != nil {
		made(&p.HealthChecks).Passive = checks.Passive
		if checks.Active != nil {
			made(&p.HealthChecks.Active).ActiveHealthChecks = *checks.Active
		}
	}
	stock.LoadBalancing, stock.HealthChecks = nil, nil
	p.Stock = Stock(stock)
	return nil
}

// made returns *field, which it first makes if it is nil.
func made[T any](field **T) *T {
	*field = cmp.Or(*field, new(T))
	return *field
}
