package resilientproxy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

func init() {
	httpcaddyfile.RegisterHandlerDirective("resilient_proxy", parseCaddyfile)
	httpcaddyfile.RegisterDirectiveOrder("resilient_proxy", httpcaddyfile.Before, "reverse_proxy")
}

// parser takes our subdirectives out of the block, and gives the rest to stock's parser.
type parser struct {
	*Handler
	head     line
	forStock []line // with each backend's addresses as a "to", so that stock can infer the scheme
	topLevel []line // the "to" lines that are not a backend's
	matchers map[string]caddyhttp.ResponseMatcher
	seen     map[string]line
	backup   *upstreams.Backend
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
func parseCaddyfile(helper httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
	head, body := splitBlock(helper.Dispenser)
	p := parser{Handler: new(Handler), head: head.withoutCommas(), matchers: make(map[string]caddyhttp.ResponseMatcher), seen: make(map[string]line)}
	// Matchers first, since retry_on may stand above the one that it names.
	for i, l := range body {
		if body[i] = l.normalized(); strings.HasPrefix(l.name(), "@") {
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
	if err := p.parseStock(helper); err != nil {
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
	case !isOurs:
		if name == "to" {
			p.topLevel = append(p.topLevel, l)
		}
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

func (p *parser) parseStock(helper httpcaddyfile.Helper) error {
	var stock reverseproxy.Handler
	if err := stock.UnmarshalCaddyfile(joinBlock(p.head, p.forStock)); err != nil {
		if strings.HasPrefix(err.Error(), "unrecognized subdirective") {
			ours := strings.Join(slices.Sorted(maps.Keys(options)), ", ")
			return fmt.Errorf("%w: expected a subdirective of reverse_proxy, or backend, backup, %s", err, ours)
		}
		return err
	}
	if err := stock.FinalizeUnmarshalCaddyfile(helper); err != nil {
		return err
	}
	if len(p.Backends) > 0 {
		var own reverseproxy.Handler
		if err := own.UnmarshalCaddyfile(joinBlock(p.head, p.topLevel)); err != nil {
			return err
		}
		stock.Upstreams = own.Upstreams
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

func (p *parser) parseBackend(l line) error {
	head, body := splitBlock(caddyfile.NewDispenser(l))
	if len(head) < 2 {
		return l.wrap(errors.New("backend: expected backend <name> [<upstreams...>]"))
	}
	b := &upstreams.Backend{Name: head[1].Text}
	if strings.ContainsAny(b.Name, ":/") {
		return l.wrap(fmt.Errorf("backend: expected a name before the upstreams, got the address %q", b.Name))
	}
	var sources []line
	if len(head) > 2 {
		sources = append(sources, slices.Concat(head[:1], head[2:]).renamed("to"))
	}
	seen := make(map[string]bool)
	for _, l := range body {
		var err error
		switch l = l.normalized(); l.name() {
		case "to", "dynamic":
			sources = append(sources, l)
			continue
		case "weight":
			b.Weight = new(int)
			*b.Weight, err = l.integer(upstreams.MaxWeight)
		case "priority":
			b.Priority, err = l.integer(upstreams.MaxPriority)
		case "max_requests":
			b.MaxRequests, err = l.integer(maxCount)
		default:
			err = l.wrap(fmt.Errorf("backend: expected to, dynamic, weight, priority or max_requests, got %q", l.name()))
		}
		if err == nil && seen[l.name()] {
			err = l.wrap(fmt.Errorf("%s is repeated: expected it once", l.name()))
		}
		if seen[l.name()] = true; err != nil {
			return err
		}
	}
	return p.addBackend(b, l, sources)
}

func (p *parser) parseBackup(l line) error {
	if _, err := l.args(1, maxCount, "<upstreams...>"); err != nil {
		return err
	}
	if p.backup == nil {
		p.backup = &upstreams.Backend{Name: "backup", Priority: 1}
	}
	return p.addBackend(p.backup, l, []line{l.renamed("to")})
}

// addBackend has stock's parser read a backend's "to" and "dynamic" lines.
func (p *parser) addBackend(b *upstreams.Backend, at line, sources []line) error {
	var stock reverseproxy.Handler
	if err := stock.UnmarshalCaddyfile(joinBlock(at[:1], sources)); err != nil {
		return err
	}
	b.Upstreams, b.DynamicUpstreamsRaw = append(b.Upstreams, stock.Upstreams...), stock.DynamicUpstreamsRaw
	p.forStock = append(p.forStock, slices.DeleteFunc(sources, func(l line) bool { return l.name() != "to" })...)
	switch twin := slices.IndexFunc(p.Backends, func(other *upstreams.Backend) bool { return other.Name == b.Name }); {
	case twin < 0:
		p.Backends = append(p.Backends, b)
	case p.Backends[twin] != b:
		return at.wrap(upstreams.ValidateBackends([]*upstreams.Backend{b, b}))
	}
	return nil
}

// made returns *field, which it first makes if it is nil.
func made[T any](field **T) *T {
	*field = cmp.Or(*field, new(T))
	return *field
}
