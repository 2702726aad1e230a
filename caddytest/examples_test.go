package caddytest

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func TestExamples(t *testing.T) {
	t.Parallel()
	want := map[string]string{
		"demo": "^hello from", "canary": "^(stable|canary)$", "standby": "^503$", "discovery": "^static fallback$", "readiness": "^ready$",
	}
	for _, file := range must(filepath.Glob("../examples/*.Caddyfile")) {
		name := strings.TrimSuffix(filepath.Base(file), ".Caddyfile")
		t.Run(name, func(t *testing.T) {
			text, c := string(must(os.ReadFile(file))), newCaddy(t)
			equal(t, "formatted", string(caddyfile.Format([]byte(text))), text)
			moved := map[string]string{":8080": c.address, ":2019": c.admin}
			c.run(regexp.MustCompile(`:\d{4}\b`).ReplaceAllStringFunc(text, func(port string) string {
				if moved[port] == "" {
					moved[port] = mock.FreeAddress()
				}
				return ":" + portOf(moved[port])
			}))
			for answer := range c.tally(30) {
				if want[name] == "" || !regexp.MustCompile(want[name]).MatchString(answer) {
					t.Errorf("got %q, want %q", answer, want[name])
				}
			}
		})
	}
}

func TestCaddyfilesInTheDocsAdapt(t *testing.T) {
	t.Parallel()
	found := 0
	for _, file := range append(must(filepath.Glob("../docs/*.md")), "../README.md") {
		for _, block := range regexp.MustCompile("(?s)```caddyfile\n(.*?)```").FindAllStringSubmatch(string(must(os.ReadFile(file))), -1) {
			found++
			if _, err := adapt(":80 {\n" + block[1] + "}"); err != nil {
				t.Errorf("%s: %v\n%s", file, err, block[1])
			}
		}
	}
	between(t, "Caddyfiles in the docs", found, 5, 100)
}
