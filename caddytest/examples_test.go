package caddytest

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// movePorts replaces each port with that of its address in moved, or of a free one.
func movePorts(text string, moved map[string]string) string {
	return regexp.MustCompile(`:\d{4}\b`).ReplaceAllStringFunc(text, func(port string) string {
		if moved[port] == "" {
			moved[port] = mock.FreeAddress()
		}
		return ":" + portOf(moved[port])
	})
}

func TestDemoFailsNoRequest(t *testing.T) {
	t.Parallel()
	needs(t, "curl")
	dir, moved := t.TempDir(), make(map[string]string)
	for _, name := range []string{"demo.sh", "demo.Caddyfile"} {
		check(os.WriteFile(filepath.Join(dir, name), []byte(movePorts(string(must(os.ReadFile("../examples/"+name))), moved)), 0o600))
	}
	demo := exec.CommandContext(t.Context(), "bash", filepath.Join(dir, "demo.sh"))
	demo.Env = slices.Concat(command(t, "caddy").Env, []string{"CADDY=" + must(os.Executable())})
	output, err := demo.CombinedOutput()
	equal(t, "error", err, nil)
	contains(t, string(output), "got 502", "resilient_proxy: 100 got 200\n")
}

func TestExamples(t *testing.T) {
	t.Parallel()
	want := map[string]string{
		"blue-green": "^blue$", "canary": "^(stable|canary)$", "standby": "^503$", "discovery": "^static fallback$", "readiness": "^ready$",
	}
	for _, file := range must(filepath.Glob("../examples/*.Caddyfile")) {
		name := strings.TrimSuffix(filepath.Base(file), ".Caddyfile")
		if name == "demo" { // it has a test of its own
			continue
		}
		t.Run(name, func(t *testing.T) {
			text, c := string(must(os.ReadFile(file))), newCaddy(t)
			equal(t, "formatted", string(caddyfile.Format([]byte(text))), text)
			c.run(movePorts(text, map[string]string{":8080": c.address, ":2019": c.admin}))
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
			text := block[1]
			if !strings.HasPrefix(text, "{") && !strings.HasPrefix(text, "example.com") { // it is a site's lines
				text = ":80 {\n" + text + "}"
			}
			if _, err := adapt(text); err != nil {
				t.Errorf("%s: %v\n%s", file, err, block[1])
			}
		}
	}
	between(t, "Caddyfiles in the docs", found, 5, 100)
}
