package resilientproxy

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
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
