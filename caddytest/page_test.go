package caddytest

import (
	"bufio"
	"context"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// render returns the page's document once its script has run.
func render(t *testing.T, browser, url string) string {
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	defer cancel()
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update",
		"--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--user-data-dir=" + t.TempDir(), "--virtual-time-budget=1000", "--dump-dom",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // it will not start as root otherwise
	}
	document := string(must(exec.CommandContext(ctx, browser, append(args, url)...).Output()))
	return regexp.MustCompile(`(?s)<script>.*</script>`).ReplaceAllString(document, "")
}

func TestStatusPage(t *testing.T) {
	browser := needs(t, "chromium", "chromium-browser", "google-chrome")
	// A forward proxy's refusal is among the few errors that repeat a peer's own words.
	hostile, proxy := inline.dead(t, "A"), rawUpstream(t, func(conn net.Conn, in *bufio.Reader) {
		_, _ = http.ReadRequest(in)
		says("HTTP/1.1 502 <img/src=x/onerror=document.title='run'><b>bold</b>\r\n\r\n")(conn)
	})
	c := startCaddy(t, "resilient_proxy https://%s {\nname <i>api\n%s\n}\nresilient_proxy /many 127.0.0.1:1-1000", hostile, inline.with("network_proxy url http://"+proxy.address))
	c.get("/bad").expect(t, 502)
	contains(t, c.api("GET", "/").expect(t, 200).header.Get("Content-Security-Policy"), "default-src 'none'")

	var output lockedBuffer
	relay := command(t, "caddy", "resilient-proxy", "page", "--address", c.admin)
	relay.Stdout = &output
	check(relay.Start())
	defer func() {
		check(relay.Process.Kill())
		_ = relay.Wait()
	}()
	var url string
	eventually(t, "the page is served", func() bool {
		url = regexp.MustCompile(`http://\S+/`).FindString(output.String())
		return url != ""
	})
	c.fetch("GET", url+"pools", "", "Host: elsewhere.test").expect(t, 404)
	c.fetch("POST", url+"drain?upstream="+hostile.address, "").expect(t, 404)

	document := render(t, browser, url)
	contains(t, document, "resilient_proxy</title>", hostile.address, "&lt;i&gt;api", "&lt;b&gt;bold&lt;/b&gt;", "1,000 healthy", "Show 985 more upstreams", "<polyline")
	equal(t, "markup from the upstream", strings.Contains(document, "<img"), false)
}
