package resilientproxy

import (
	"cmp"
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

// checkSchemes refuses a backend that would get its scheme from another's address, since
// a pool has one transport. It returns the addresses that have a scheme, each as a "to" line.
func (p *parser) checkSchemes(topLevel []line) (schemed []line, err error) {
	var bare line // the first source of a backend with no scheme
	var scheme string
	for i, sources := range append([][]line{slices.Concat(topLevel, named("dynamic", p.forStock))}, p.sources...) {
		var first line
		before := len(schemed)
		for _, l := range sources {
			addresses := l[1:]
			if l.name() == "dynamic" {
				addresses = l[:1]
			}
			for _, token := range addresses {
				if found := schemeOf(token.Text); found != "" {
					scheme, schemed = found, append(schemed, line{token, token}.renamed("to"))
				} else if first == nil {
					first = line{token}
				}
			}
		}
		// Stock lets one address give the scheme to the others of the top level, and to a dynamic source.
		if hasScheme := len(schemed) > before; bare == nil && (!hasScheme || i > 0 && len(named("dynamic", sources)) == 0) {
			bare = first
		}
	}
	if bare == nil || cmp.Or(scheme, "http") == "http" || p.transportSpeaks(scheme) {
		return schemed, nil
	}
	option := "tls"
	if scheme == "h2c" {
		option = "versions h2c"
	}
	return nil, bare.wrap(fmt.Errorf("%q has no scheme, and another upstream has %s://, which the whole pool would speak: "+
		"expected %[2]s:// on every address, or \"transport http\" with %q", bare.name(), scheme, option))
}

// transportSpeaks reports whether the transport's own options ask for https or h2c.
func (p *parser) transportSpeaks(scheme string) bool {
	var stock reverseproxy.Handler
	var transport reverseproxy.HTTPTransport
	if stock.UnmarshalCaddyfile(joinBlock(p.head[:1], named("transport", p.forStock))) != nil {
		return true // the mistake is reported with the rest of the block
	}
	_ = json.Unmarshal(stock.TransportRaw, &transport) // with none, it speaks neither
	return scheme == "https" && transport.TLS != nil || slices.Contains(transport.Versions, scheme)
}
