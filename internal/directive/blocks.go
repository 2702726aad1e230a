package directive

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
)

// block is lines whose routes Caddy sorts together, one of our directives among them.
type block struct {
	lines []caddyfile.Segment
	names []string // of their directives, as the order has them
}

// blockIndex finds a site's blocks by the first token of any of their lines.
type blockIndex map[string]*block

// keyOf includes the token's private chain of imports, since a site can import one snippet twice.
func keyOf(token caddyfile.Token) string { return fmt.Sprint(token) }

func firstToken(h httpcaddyfile.Helper) caddyfile.Token {
	defer h.Reset()
	h.Next()
	return h.Token()
}

// blockOf returns the block of the line that h is about to parse.
// It is nil if Caddy does not sort that block, or it has none of our directives.
func blockOf(h httpcaddyfile.Helper) (*block, error) {
	field := reflect.ValueOf(&h).Elem().FieldByName("parentBlock")
	if !field.IsValid() || field.Type() != reflect.TypeFor[caddyfile.ServerBlock]() {
		return nil, errUnknownCaddy
	}
	site := (*caddyfile.ServerBlock)(field.Addr().UnsafePointer())
	if len(site.Segments) == 0 {
		return nil, nil
	}
	// The index is made once, and before any proxy's parser has deleted the matcher from its line.
	key := fmt.Sprintf("resilient_proxy blocks %p", site.Segments)
	index, ok := h.State[key].(blockIndex)
	if !ok {
		index = make(blockIndex)
		if site.IsNamedRoute { // its one segment is its name and its block
			index.add(linesIn(site.Segments[0]), true)
		} else {
			index.add(site.Segments, true)
		}
		h.State[key] = index
	}
	return index[keyOf(firstToken(h))], nil
}

func (index blockIndex) add(lines []caddyfile.Segment, sorted bool) {
	b := &block{lines: lines}
	for _, l := range lines {
		name := l.Directive()
		if slices.ContainsFunc(l[1:], func(t caddyfile.Token) bool { return replacements[t.Text] != nil }) {
			index.add(linesIn(l), name != "route")
		}
		if name == "handle_path" {
			name = "handle"
		}
		if parsers[name] != nil && !slices.Contains(b.names, name) {
			b.names = append(b.names, name)
		}
	}
	if sorted && slices.ContainsFunc(b.names, func(name string) bool { return replacements[name] != nil }) {
		for _, l := range lines {
			index[keyOf(l[0])] = b
		}
	}
}

func linesIn(parent caddyfile.Segment) (lines []caddyfile.Segment) {
	d := caddyfile.NewDispenser(parent)
	d.Next()
	d.RemainingArgs()
	for d.NextBlock(0) {
		lines = append(lines, d.NextSegment())
	}
	return lines
}
