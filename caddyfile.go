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

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/directive"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

func init() {
	directive.Register(&directive.Replacement{Name: "resilient_proxy", Stock: "reverse_proxy", Parse: parseCaddyfile})
}

// parser takes our subdirectives out of the block, and gives the rest to stock's parser.
type parser struct {
	*Handler
	head     line
	forStock []line
	sources  [][]line // the "to" and "dynamic" lines of each named backend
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
	p := parser{Handler: new(Handler), head: head.withoutCommas(), matchers: make(map[string]caddyhttp.ResponseMatcher), seen: make(map[string]line)}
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
	own := append([]line{p.head}, named("to", p.forStock)...)
	if err := checkAddresses(own, false); err != nil {
		return err
	}
	head, body := p.head, p.forStock
	if len(p.sources) > 0 {
		// Stock infers the transport from the addresses, so it gets those of every backend that have a scheme.
		schemed, err := p.checkSchemes(own)
		if err != nil {
			return err
		}
		head, body = head[:1], slices.Concat(schemed, slices.DeleteFunc(slices.Clone(body), func(l line) bool { return l.name() == "to" }))
	}
	if err := parseStock(joinBlock(head, body), &stock); err != nil {
		if strings.HasPrefix(err.Error(), "unrecognized subdirective") {
			ours := strings.Join(slices.Sorted(maps.Keys(options)), ", ")
			return fmt.Errorf("%w: expected a subdirective of reverse_proxy, or adaptive_limit, backend, backup, %s", err, ours)
		}
		return err
	}
	if len(p.sources) > 0 {
		var topLevel reverseproxy.Handler
		if err := topLevel.UnmarshalCaddyfile(joinBlock(p.head, own[1:])); err != nil {
			return err
		}
		stock.Upstreams = topLevel.Upstreams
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
		l = l.normalized()
		switch l.name() {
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
		seen[l.name()] = true
		if err != nil {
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
	if err := checkAddresses(named("to", sources), true); err != nil {
		return err
	}
	var stock reverseproxy.Handler
	if err := stock.UnmarshalCaddyfile(joinBlock(at[:1], sources)); err != nil {
		return err
	}
	b.Upstreams, b.DynamicUpstreamsRaw = append(b.Upstreams, stock.Upstreams...), stock.DynamicUpstreamsRaw
	p.sources = append(p.sources, sources)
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
