package resilientproxy

import (
	"encoding/json"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// Any block gives an error, or a handler whose JSON loads as a valid one.
func FuzzDirective(f *testing.F) {
	example, err := os.ReadFile("caddytest/testdata/every_option.Caddyfile")
	if err != nil {
		f.Fatal(err)
	}
	for paragraph := range strings.SplitSeq(string(example), "\n\n") {
		f.Add(paragraph)
	}
	f.Fuzz(func(t *testing.T, lines string) {
		text := []byte("resilient_proxy a:1 {\n" + lines + "\n}")
		tokens, err := caddyfile.Tokenize(text, "Caddyfile")
		if err != nil || strings.Contains(strings.ToLower(lines), "handle_response") { // that needs the whole adapter
			return
		}
		handler, err := parseHandler(caddyfile.NewDispenser(tokens), func(d *caddyfile.Dispenser, stock *reverseproxy.Handler) error {
			return stock.UnmarshalCaddyfile(d)
		})
		if err != nil {
			return
		}
		config, err := json.Marshal(handler)
		var loaded Handler
		if err == nil {
			err = caddy.StrictUnmarshalJSON(config, &loaded)
		}
		if err == nil {
			err = loaded.validate()
		}
		if err != nil {
			t.Errorf("%s: %v", config, err)
		}
	})
}

// The global option gives an error, or a name that is safe as one part of a storage key.
func FuzzGlobalOption(f *testing.F) {
	for _, lines := range []string{"fleet web", "FLEET eu-1.web_2", "fleet ../web", `fleet ""`, "fleet a\nfleet b", "fleet a {\n}"} {
		f.Add(lines)
	}
	f.Fuzz(func(t *testing.T, lines string) {
		tokens, err := caddyfile.Tokenize([]byte("resilient_proxy {\n"+lines+"\n}"), "Caddyfile")
		if err != nil {
			return
		}
		option, err := parseGlobalOption(caddyfile.NewDispenser(tokens), nil)
		if err != nil {
			return
		}
		var app App
		err = caddy.StrictUnmarshalJSON(option.(httpcaddyfile.App).Value, &app)
		if err != nil || !filepath.IsLocal(app.Fleet) || app.Fleet == "." || url.PathEscape(app.Fleet) != app.Fleet {
			t.Errorf("accepted %q: %v", app.Fleet, err)
		}
	})
}
