package resilientproxy

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// checkAddresses refuses an option typed among the addresses, which stock's parser would take for a host.
func checkAddresses(lists []line, inBackend bool) error {
	for _, l := range lists {
		for i, token := range l[1:] {
			word := strings.ToLower(token.Text)
			_, isKeyword := options[word]
			isKeyword = isKeyword || slices.Contains([]string{"backend", "backup", "to", "dynamic", "weight", "priority", "max_requests"}, word)
			// A host may be called "backup". It may also end one of stock's own lists, which take no flags.
			mayBeHost := i == 0 || !inBackend && i == len(l)-2
			_, err := strconv.ParseFloat(strings.TrimSuffix(word, "%"), 32)
			isNumber := err == nil && word[0] <= '9'
			if isKeyword && !mayBeHost || isNumber || strings.Contains(word, "=") && !strings.ContainsAny(word, "/{") {
				return l.wrap(fmt.Errorf("%q: expected an address such as app:8080 or :8080; an option goes on a line of its own, inside { }", token.Text))
			}
		}
	}
	return nil
}

func schemeOf(address string) string {
	if strings.HasPrefix(address, "unix+h2c/") {
		return "h2c"
	}
	if scheme, _, ok := strings.Cut(address, "://"); ok {
		return strings.ToLower(scheme)
	}
	return ""
}

// schemeAmong returns the scheme that the sources have, and the first that has none.
func schemeAmong(sources []line) (scheme string, bare line) {
	for _, l := range sources {
		addresses := l[1:]
		if l.name() == "dynamic" {
			addresses = l[:1]
		}
		for _, token := range addresses {
			if found := schemeOf(token.Text); found != "" {
				scheme = found
			} else if bare == nil {
				bare = line{token}
			}
		}
	}
	return scheme, bare
}

// checkSchemes refuses an address with no scheme beside one with https:// or h2c://, unless its transport says what it speaks.
// Its author may have meant it to share that scheme, and would otherwise lose TLS without a word.
func (p *parser) checkSchemes() error {
	topLevel := backendBlock{sources: slices.Concat([]line{p.head}, named("to", p.forStock), named("dynamic", p.forStock))}
	blocks := append([]backendBlock{topLevel}, p.blocks...)
	schemes := make(map[string]bool)
	for _, b := range blocks {
		scheme, _ := schemeAmong(b.sources)
		schemes[scheme] = true
	}
	for i, b := range blocks {
		// Stock lets one address give the scheme to the others of the top level, and to a dynamic source.
		own, bare := schemeAmong(b.sources)
		isDynamic := len(named("dynamic", b.sources)) > 0
		if bare == nil || own != "" && (i == 0 || isDynamic) || isDynamic && b.transport != nil {
			continue
		}
		for _, s := range [...]struct{ scheme, option string }{{"https", "tls"}, {"h2c", "versions h2c"}} {
			if schemes[s.scheme] && !p.transportSpeaks(b.transport, s.scheme) && !p.transportSpeaks(named("transport", p.forStock), s.scheme) {
				return bare.wrap(fmt.Errorf("%q has no scheme, and another upstream has %s://: "+
					"expected http:// or %[2]s:// on every address, or \"transport http\" with %q", bare.name(), s.scheme, s.option))
			}
		}
	}
	return nil
}

// transportSpeaks reports whether a transport's own options ask for https or h2c, or it has no use for a scheme.
func (p *parser) transportSpeaks(lines []line, scheme string) bool {
	stock, err := p.stockOf(lines)
	if err != nil || !decodeTransport(stock.TransportRaw).isHTTP() {
		return true // a mistake is reported with the rest of its block
	}
	var transport reverseproxy.HTTPTransport
	_ = json.Unmarshal(stock.TransportRaw, &transport) // with none, it speaks neither
	return scheme == "https" && transport.TLS != nil || slices.Contains(transport.Versions, scheme)
}
