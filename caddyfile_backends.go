package resilientproxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

// backendBlock is a backend, with the lines that decide its transport.
type backendBlock struct {
	*Backend
	sources   []line // "to" and "dynamic"
	transport []line
}

// lines has them as they were written, since the parser ends a line only where the next has a higher number.
func (b backendBlock) lines() []line {
	at := slices.IndexFunc(b.sources, func(l line) bool { return len(b.transport) > 0 && l[0].Line > b.transport[0][0].Line })
	if at < 0 {
		at = len(b.sources)
	}
	return slices.Concat(b.sources[:at], b.transport, b.sources[at:])
}

func (p *parser) parseBackend(l line) error {
	head, body := splitBlock(caddyfile.NewDispenser(l))
	if len(head) < 2 {
		return l.wrap(errors.New("backend: expected backend <name> [<upstreams...>]"))
	}
	b := backendBlock{Backend: &Backend{Name: head[1].Text}}
	if strings.ContainsAny(b.Name, ":/") {
		return l.wrap(fmt.Errorf("backend: expected a name before the upstreams, got the address %q", b.Name))
	}
	if len(head) > 2 {
		b.sources = append(b.sources, slices.Concat(head[:1], head[2:]).renamed("to"))
	}
	own, seen := newParser(head[:1]), make(map[string]bool)
	for _, l := range body {
		var err error
		l = l.normalized()
		name, repeats := l.name(), false
		switch {
		case name == "to", name == "dynamic":
			b.sources, repeats = append(b.sources, l), true
		case name == "weight":
			*made(&b.Weight), err = l.integer(upstreams.MaxWeight)
		case name == "priority":
			b.Priority, err = l.integer(upstreams.MaxPriority)
		case name == "max_requests":
			b.MaxRequests, err = l.integer(maxCount)
		case name == "transport":
			b.transport = append(b.transport, l)
		case name == "header_up", strings.HasPrefix(name, "health_"), strings.HasPrefix(name, "ready_"):
			err, repeats = own.parse(l), true
		default:
			err = l.wrap(fmt.Errorf("backend: expected to, dynamic, weight, priority, max_requests, transport, header_up, or a health_* or ready_* option, got %q", name))
		}
		if err == nil && seen[name] && !repeats {
			err = l.wrap(fmt.Errorf("%s is repeated: expected it once", name))
		}
		seen[name] = true
		if err != nil {
			return err
		}
	}
	if err := own.parseRest(func(d *caddyfile.Dispenser, stock *reverseproxy.Handler) error { return stock.UnmarshalCaddyfile(d) }); err != nil {
		return err
	}
	b.HealthChecks = own.HealthChecks
	if own.Headers != nil {
		b.RequestHeaders = own.Headers.Request
	}
	return p.addBackend(b, l)
}

func (p *parser) parseBackup(l line) error {
	if _, err := l.args(1, maxCount, "<upstreams...>"); err != nil {
		return err
	}
	if p.backup == nil {
		p.backup = &Backend{Name: "backup", Priority: 1}
	}
	return p.addBackend(backendBlock{Backend: p.backup, sources: []line{l.renamed("to")}}, l)
}

func (p *parser) addBackend(b backendBlock, at line) error {
	if err := checkAddresses(named("to", b.sources), true); err != nil {
		return err
	}
	switch twin := slices.IndexFunc(p.blocks, func(other backendBlock) bool { return other.Name == b.Name }); {
	case twin < 0:
		p.Backends, p.blocks = append(p.Backends, b.Backend), append(p.blocks, b)
	case p.blocks[twin].Backend == b.Backend:
		p.blocks[twin].sources = append(p.blocks[twin].sources, b.sources...)
	default:
		return at.wrap(upstreams.ValidateBackends(groups([]*Backend{b.Backend, b.Backend})))
	}
	return nil
}

// stockOf has stock's parser read some lines by themselves.
func (p *parser) stockOf(lines []line) (stock reverseproxy.Handler, err error) {
	err = stock.UnmarshalCaddyfile(joinBlock(p.head[:1], lines))
	return stock, err
}

// finishBackends gives each backend its upstreams, and its transport if that differs from the pool's.
func (p *parser) finishBackends() error {
	pool := decodeTransport(p.TransportRaw)
	inherited := pool
	if pool.isHTTP() { // without what the top level's scheme has added
		stock, err := p.stockOf(named("transport", p.forStock))
		if err != nil {
			return err
		}
		inherited = decodeTransport(stock.TransportRaw)
	}
	for _, b := range p.blocks {
		if b.transport == nil && !pool.isHTTP() { // only its own module knows what a scheme means to it
			b.transport = named("transport", p.forStock)
		}
		stock, err := p.stockOf(b.lines())
		if err != nil {
			return err
		}
		b.Upstreams, b.DynamicUpstreamsRaw = stock.Upstreams, stock.DynamicUpstreamsRaw
		scheme, _ := schemeAmong(b.sources)
		if len(b.transport) == 0 && (scheme == "" || scheme == "http" && !pool.isHTTP()) {
			continue
		}
		own := decodeTransport(stock.TransportRaw)
		if bytes.Equal(own["protocol"], inherited["protocol"]) {
			own = inherited.with(own)
		}
		if scheme == "http" {
			delete(own, "tls")
		}
		if encoded := own.encode(); !bytes.Equal(encoded, pool.encode()) {
			b.TransportRaw = encoded
		}
	}
	return nil
}

// object is a JSON object.
type object map[string]json.RawMessage

const httpProtocol = `"http"`

func decodeTransport(raw json.RawMessage) object {
	transport := object{"protocol": json.RawMessage(httpProtocol)}
	_ = json.Unmarshal(raw, &transport) // stock's parser made it, unless it is empty
	return transport
}

func (o object) isHTTP() bool { return string(o["protocol"]) == httpProtocol }

func (o object) encode() json.RawMessage {
	encoded, _ := json.Marshal(o) // its values were decoded from JSON
	return encoded
}

// with returns o with other's fields in their place, and likewise inside tls and keep_alive, each of which gathers several options.
func (o object) with(other object) object {
	merged := maps.Clone(o)
	for name, value := range other {
		var inner, otherInner object
		if (name == "tls" || name == "keep_alive") && json.Unmarshal(o[name], &inner) == nil && json.Unmarshal(value, &otherInner) == nil {
			value = inner.with(otherInner).encode()
		}
		merged[name] = value
	}
	return merged
}
