// Package directive registers a Caddyfile directive as the replacement for one
// of Caddy's own, so that renaming a line leaves its routes where they were.
//
// Caddy sorts routes by directive name, and by path only within one name. It
// shows a directive's parser neither the other lines of its block nor the
// default order, so this package reads three of httpcaddyfile's private names.
package directive

import (
	"errors"
	"slices"
	_ "unsafe" // for go:linkname

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
)

//go:linkname parsers github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile.registeredDirectives
var parsers map[string]httpcaddyfile.UnmarshalFunc

//go:linkname defaultOrder github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile.directiveOrder
var defaultOrder []string

var errUnknownCaddy = errors.New("this version of Caddy orders directives in a way that resilient_proxy does not know")

// Replacement is one of our directives, and the stock directive that it stands for.
type Replacement struct {
	Name, Stock string
	// Parse reads one line of the directive. It is also given the stock directive's parser.
	Parse func(h httpcaddyfile.Helper, stock httpcaddyfile.UnmarshalFunc) ([]httpcaddyfile.ConfigValue, error)

	parseStock httpcaddyfile.UnmarshalFunc
}

var replacements = make(map[string]*Replacement)

// Register adds the directive. Call it from init.
func Register(r *Replacement) {
	replacements[r.Name] = r
	httpcaddyfile.RegisterDirective(r.Name, r.parse)
	httpcaddyfile.RegisterDirectiveOrder(r.Name, httpcaddyfile.Before, r.Stock)
	httpcaddyfile.RegisterDirectiveOrder(r.marker(), httpcaddyfile.Before, r.Stock)
	r.parseStock = parsers[r.Stock]
	if r.parseStock != nil {
		parsers[r.Stock] = r.parseStockLine
	}
}

// marker has a place in the order, between our directive and stock's, that no
// Caddyfile can name. It shows which of the two an "order" option was about.
func (r *Replacement) marker() string { return r.Name + " marker" }

func (r *Replacement) parse(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	b, err := blockOf(h)
	if err != nil || r.parseStock == nil {
		return nil, errUnknownCaddy
	}
	if b == nil {
		return r.Parse(h, r.parseStock)
	}
	misplaced, together := r.compareOrder(h, b)
	switch {
	case misplaced != "":
		h.Next()
		return nil, h.Errf("%s would run on the other side of %s than it does of %s: expected \"order %[2]s before %[3]s\" as the last order line in the global options",
			misplaced, r.Name, r.Stock)
	case together:
		return nil, nil // parseStockLine has it
	}
	return r.Parse(h, r.parseStock)
}

// parseStockLine stands in for stock's parser. In a block that has both directives, stock's
// first line returns the routes of them all, so that Caddy sorts them under one name.
func (r *Replacement) parseStockLine(h httpcaddyfile.Helper) ([]httpcaddyfile.ConfigValue, error) {
	b, _ := blockOf(h) // our own lines report the error
	if b == nil {
		return r.parseStock(h)
	}
	if _, together := r.compareOrder(h, b); !together {
		return r.parseStock(h)
	}
	first := slices.IndexFunc(b.lines, func(l caddyfile.Segment) bool { return l.Directive() == r.Stock })
	if keyOf(b.lines[first][0]) != keyOf(firstToken(h)) {
		return nil, nil
	}
	var all []httpcaddyfile.ConfigValue
	for _, l := range b.lines {
		var values []httpcaddyfile.ConfigValue
		var err error
		switch h := h.WithDispenser(caddyfile.NewDispenser(slices.Clone(l))); l.Directive() {
		case r.Name:
			values, err = r.Parse(h, r.parseStock)
		case r.Stock:
			values, err = r.parseStock(h)
		}
		if err != nil {
			return nil, err
		}
		all = append(all, values...)
	}
	return all, nil
}

// compareOrder finds a directive of the block that the rename would move to the
// other side of ours, though no "order" option about ours asks for that. together
// is true if the block has both directives, and nothing that comes between them.
func (r *Replacement) compareOrder(h httpcaddyfile.Helper, b *block) (misplaced string, together bool) {
	order, ok := h.Option("order").([]string)
	if !ok {
		order = defaultOrder
	}
	precedes := func(x, y string) bool { return slices.Index(order, x) < slices.Index(order, y) }
	together = slices.Contains(b.names, r.Name) && slices.Contains(b.names, r.Stock)
	for _, name := range b.names {
		if name == r.Name || name == r.Stock || !slices.Contains(order, name) { // the last is no handler, such as tls
			continue
		}
		marker, stock := name, name
		if other := replacements[name]; other != nil {
			marker, stock = other.marker(), other.Stock
		}
		if now := precedes(name, r.Name); now != precedes(stock, r.Stock) {
			if now == precedes(marker, r.marker()) {
				return name, false
			}
			together = false
		}
	}
	return "", together
}
