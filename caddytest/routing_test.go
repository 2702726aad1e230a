package caddytest

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// Another author's guard, which registers its place after we have.
func init() {
	httpcaddyfile.RegisterHandlerDirective("test_guard", func(httpcaddyfile.Helper) (caddyhttp.MiddlewareHandler, error) {
		return &caddyhttp.StaticResponse{StatusCode: "401"}, nil
	})
	httpcaddyfile.RegisterDirectiveOrder("test_guard", httpcaddyfile.Before, "reverse_proxy")
}

var toStock = strings.NewReplacer("resilient_proxy", "reverse_proxy", "resilient_php_fastcgi", "php_fastcgi")

func TestOrderThatARenameWouldChangeIsRefused(t *testing.T) {
	t.Parallel()
	const guard = "respond /private 401\n"
	for _, test := range []struct{ order, site, misplaced, ours string }{
		{"order basic_auth before reverse_proxy", "basic_auth {\na b\n}\nresilient_proxy a:1", "basic_auth", "resilient_proxy"},
		{"order respond before reverse_proxy", "handle /a {\n" + guard + "resilient_proxy a:1\n}", "respond", "resilient_proxy"},
		{"order reverse_proxy first", guard + "resilient_proxy a:1", "respond", "resilient_proxy"},
		{"order handle before reverse_proxy", "handle_path /a {\n" + guard + "}\nresilient_proxy a:1", "handle", "resilient_proxy"},
		{"", "test_guard\nresilient_proxy a:1", "test_guard", "resilient_proxy"},
		{"order respond before php_fastcgi", guard + "resilient_php_fastcgi a:1", "respond", "resilient_php_fastcgi"},
		{"order php_fastcgi before reverse_proxy", "resilient_php_fastcgi a:1\nreverse_proxy /a b:1", "reverse_proxy", "resilient_php_fastcgi"},
	} {
		config := func(more string) string { return "{\n" + test.order + "\n" + more + "\n}\n:80 {\n" + test.site + "\n}" }
		fix := "order " + test.ours + " before " + toStock.Replace(test.ours)
		_, err := adapt(config(""))
		contains(t, fmt.Sprint(err), test.misplaced+" would run", fix, "Caddyfile:")
		equal(t, test.site, toStock.Replace(must(adapt(config(fix)))), must(adapt(toStock.Replace(config("")))))
	}
}

func TestOrderThatMeansWhatItSaysIsKept(t *testing.T) {
	t.Parallel()
	const site = "respond /private 401\nresilient_proxy a:1\n"
	for order, site := range map[string]string{
		"order resilient_proxy first":           site,
		"order resilient_proxy last":            site + "file_server",
		"order respond after resilient_proxy":   site,
		"order respond before resilient_proxy":  site,
		"order basic_auth before reverse_proxy": site + "tls internal",
		"order respond before reverse_proxy":    "route {\n" + site + "}",
	} {
		config := "{\n" + order + "\n}\n:80 {\n" + site + "\n}"
		got, err := adapt(config)
		equal(t, fmt.Sprint(order, err), toStock.Replace(got), must(adapt(toStock.Replace(config))))
	}
}

func TestEveryMixOfDirectivesIsSortedAsStockSortsIt(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 1))
	var lines func(depth int) string
	lines = func(depth int) (text string) {
		for range 1 + random.IntN(5) {
			matcher := oneOf(random, "", "", "*", "/a", "/a*", "/a/b/*", "/c/*", "@one", "@two")
			switch name := oneOf(random, "resilient_proxy", "reverse_proxy", "resilient_proxy", "reverse_proxy",
				"resilient_php_fastcgi", "php_fastcgi", "respond", "import", "handle", "route", "handle_response"); {
			case name == "import":
				text += "import both\n"
			case name == "respond":
				text += "respond " + matcher + " 403\n"
			case strings.Contains(name, "proxy"), strings.Contains(name, "php"):
				text += fmt.Sprintf("%s %s a:%d%s\n", name, matcher, 1+random.IntN(9999), oneOf(random, "", " {\nheader_up A b\n}"))
			case depth == 2:
			case name == "handle_response":
				text += oneOf(random, "resilient_proxy", "reverse_proxy") + " " + matcher + " a:1 {\nhandle_response {\nvars a b\n" + lines(depth+1) + "}\n}\n"
			default:
				text += name + " " + matcher + " {\nvars a b\n" + lines(depth+1) + "}\n"
			}
		}
		return text
	}
	const matchers = "@one method GET\n@two host b.test\n"
	for range 400 {
		config := "(both) {\nreverse_proxy /s/* s:1\nresilient_proxy /s/t/* s:2\n}\n" +
			"&(named) {\n" + matchers + strings.ReplaceAll(lines(1), "import both", "") + "}\n" +
			":80 {\n" + matchers + "invoke /n named\n" + lines(0) + "handle_errors {\nvars a b\n" + lines(1) + "}\n}\n:81 {\n" + matchers + lines(0) + "}"
		got, err := adapt(config)
		if toStock.Replace(got) != must(adapt(toStock.Replace(config))) {
			t.Fatalf("%v\n%s", err, config)
		}
	}
}

func TestMixedSiteRoutesByPath(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "respond ok")
	for _, site := range []string{
		"reverse_proxy /api/* %s\nresilient_proxy %s", "resilient_proxy %[2]s\nreverse_proxy /api/* %[1]s",
		"resilient_proxy /api/* %s\nreverse_proxy %s", "reverse_proxy %[2]s\nresilient_proxy /api/* %[1]s",
	} {
		c.reload(site, a, b)
		c.get("/api/x").expect(t, 200, "A")
		c.get("/").expect(t, 200, "B")
		equal(t, "pools", len(c.pools()), 1)
	}
}

func TestPHPDirectiveKeepsGuardsAndTakesOurOptions(t *testing.T) {
	t.Parallel()
	root, fpm := startPHP(t, 2, map[string]string{".env": "secret", "index.php": `<?php echo $_SERVER["SHOP_NAME"], " ", $_SERVER["REQUEST_URI"];`, "a.txt": "static"})
	check(os.Mkdir(filepath.Join(root, "dir"), 0o700))
	check(os.WriteFile(filepath.Join(root, "dir/index.php"), nil, 0o600))
	c := startCaddy(t, "respond ok")
	for _, proxy := range []string{
		"php_fastcgi " + fpm + " {",
		"resilient_php_fastcgi " + inline.dead(t, "dead").address + " {\nbackup " + fpm + "\nname index\nRetry_Timeout 10s",
	} {
		c.reload("root * %s\n%s\nenv SHOP_NAME shop\n}\nrespond /.env 403\nfile_server", root, proxy)
		c.get("/.env").expect(t, 403)
		c.get("/a.txt").expect(t, 200, "static")
		c.do("POST", "/cart?a=1", "pay").expect(t, 200, "shop /cart?a=1")
		_, in := c.dial(request("GET /dir", "", ""))
		readReply(in).expect(t, 308)
	}
	equal(t, "the pool's name", c.pools()[0].Name, "index")
}

func TestOptionAmongTheAddressesIsRefused(t *testing.T) {
	t.Parallel()
	for _, lines := range []string{
		"backend canary b:1 weight 5", "backend canary weight 5", "backend canary b:1 Priority", "backend canary b:1 backup",
		"backend canary b:1 weight=5", "backup b:1 max_requests 10", "backend x {\nto b:1 5%\n}", "to b:1 weight 5", "to b:1 backup c:1", "to 8080",
	} {
		_, err := adapt(block(lines))
		contains(t, fmt.Sprint(lines, ": ", err), fmt.Sprint("Caddyfile:", 3+strings.Count(lines, "{")), "a line of its own")
	}
	for _, lines := range []string{"backup backup", "to primary backup", "to backend", "backend x b:1 weight:80", "to inf nan", "to unix//run/a=b"} {
		_, err := adapt(block(lines))
		equal(t, lines, err, nil)
	}
}

func TestBackendNeverGetsItsSchemeFromAnother(t *testing.T) {
	t.Parallel()
	site := func(lines string) string { return ":80 {\nresilient_proxy " + lines + "\n}\n}" }
	for lines, want := range map[string]string{
		"a:1 {\nbackup https://b:1":                                  `"a:1" has no scheme.*"tls".*Caddyfile:2`,
		"https://a:1 {\nbackup b:1":                                  `"b:1" has no scheme.*Caddyfile:3`,
		"{\nbackend x a:1 https://b:1":                               `"a:1" has no scheme`,
		"{\ndynamic a app 80\nbackup https://b:1":                    `has no scheme.*Caddyfile:3`,
		"a:1 {\nbackup h2c://b:1":                                    `"versions h2c"`,
		"a:1 {\nbackup https://b:1\ntransport http {\nversions 2\n}": `"tls"`,
	} {
		if _, err := adapt(site(lines)); !regexp.MustCompile(want).MatchString(fmt.Sprint(err)) {
			t.Errorf("%s: got %v, want %s", lines, err, want)
		}
	}
	secure := must(adapt(site("https://a:1 {\nbackup https://b:1")))
	contains(t, secure, `"tls":{}`)
	for _, lines := range []string{"a:1 {\nbackup https://b:1", "https://a:1 {\nbackup b:1"} {
		equal(t, lines, must(adapt(site(lines+"\ntransport http {\ntls\n}"))), secure)
	}
	equal(t, "plain", must(adapt(site("http://a:1 {\nbackup b:1"))), must(adapt(site("a:1 {\nbackup b:1"))))
	contains(t, must(adapt(site("a:1 https://b:1 {\nbackup https://c:1"))), `"tls":{}`) // as in stock
}
