package caddytest

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

// adapt returns the JSON with its keys sorted.
func adapt(text string) (string, error) {
	config, _, err := caddyconfig.GetAdapter("caddyfile").Adapt([]byte(text), map[string]any{"filename": "Caddyfile"})
	if err != nil {
		return "", err
	}
	return canonical(string(config)), nil
}

func canonical(config string) string {
	var value any
	check(json.Unmarshal([]byte(config), &value))
	return string(must(json.Marshal(value)))
}

func TestStockFixturesAdaptWhenRenamed(t *testing.T) {
	root := strings.TrimSpace(string(must(exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/caddyserver/caddy/v2").Output())))
	directive, compared := regexp.MustCompile(`(?m)(^|\s)(?:reverse_(proxy)|(php_fastcgi))(\s|$)`), 0
	for _, file := range must(filepath.Glob(filepath.Join(root, "caddytest/integration/caddyfile_adapt/*.caddyfiletest"))) {
		text, _, _ := strings.Cut(string(must(os.ReadFile(file))), "----------")
		if !directive.MatchString(text) {
			continue
		}
		compared++
		want, stockErr := adapt(text)
		got, err := adapt(directive.ReplaceAllString(text, "${1}resilient_$2$3$4"))
		equal(t, filepath.Base(file)+fmt.Sprint(" fails: ", err), err != nil, stockErr != nil)
		equal(t, filepath.Base(file), strings.ReplaceAll(got, "esilient_proxy", "everse_proxy"), want)
	}
	between(t, "fixtures", compared, 30, 1000)
}

// The JSON is what Caddy autosaves, so this fixture's names are a stored format.
func TestEveryOptionHasItsJSONAndLoads(t *testing.T) {
	t.Parallel()
	got := must(adapt(string(must(os.ReadFile("testdata/every_option.Caddyfile")))))
	equal(t, "JSON", got, canonical(string(must(os.ReadFile("testdata/every_option.json")))))
	check(command(t, "caddy", "validate", "--config", "testdata/every_option.json").Run())
}

func block(lines string) string { return ":80 {\nresilient_proxy a:1 {\n" + lines + "\n}\n}" }

func TestOtherSpellingsMeanTheSame(t *testing.T) {
	t.Parallel()
	for typed, clean := range map[string]string{
		"RETRY_ON 5XX,Connect , 429":           "retry_on 5xx connect 429",
		"retry_on \"502, 503\"\nretry_on tls":  "retry_on 502 503 tls",
		"Health_Check TLS\r\nfail_open 50%\r":  "health_check tls\nfail_open 50",
		"retry_budget OFF\nretry_buffer 2mib":  "retry_budget off\nretry_buffer 2097152",
		"failover Unavailable, INVALID":        "failover",
		"to b:1, c:1,d:1":                      "to b:1 c:1 d:1",
		"backup b:1\nbackup c:1":               "backend backup b:1, c:1 {\nPriority 1\n}",
		"backend x {\nto b:1\n}":               "backend x b:1",
		"backend x b:1 {\n}":                   "backend x b:1",
		"LB_Policy First\nlb_retries 1":        "lb_policy first\nlb_retries 1",
		"unhealthy_status 5XX, 429":            "unhealthy_status 5xx 429",
		"retry_on @m\n@m status 5XX, 404":      "@m status 5xx 404\nretry_on @m",
		"error_status DNS_Error 503":           "error_status dns_error 503",
		"HOLD Off":                             "hold off",
		"Hold 30S":                             "hold 0.5m",
		"hedge 50MS # cut the tail":            "hedge 0.05s",
		"retry_on 502 \\\n503\nslow_start 10s": "retry_on 502 503\nslow_start 10s",
	} {
		got, err := adapt(block(typed))
		equal(t, fmt.Sprint(typed, err), got, must(adapt(block(clean))))
	}
}

func TestMistakesNameTheirLineAndWhatWasExpected(t *testing.T) {
	t.Parallel()
	// The mistake is on the line with the comment, or else on the last.
	for lines, want := range map[string]string{
		"retry_onn 503":                 "retry_on",
		"retry_on":                      "<conditions...>",
		"retry_on 600":                  "200 to 599",
		"retry_on 504-500":              "500-504",
		"retry_on conect":               "connect",
		"retry_on @absent":              "matcher",
		"retry_backoff 25":              "unit",
		"retry_backoff 2s 1s":           "at least the base",
		"retry_budget 120%":             "0 to 100",
		"retry_budget 0.2":              "20%",
		"retry_budget 20 -1":            "0 or more",
		"retry_budget off 5":            "percentage",
		"retry_buffer lots":             "1MiB",
		"retry_buffer 1,5MiB":           "1.5MB",
		"retry_buffer 1GiB":             "256MiB",
		"retry_timeout -1s":             "positive",
		"hedge 1s 2s":                   "hedge [<delay>]",
		"hedge { #\n1s\n}":              "hedge [<delay>]",
		"hedge\nhedge":                  "once",
		"hold":                          "<duration> | off",
		"hold 10":                       "unit",
		"hold -1s":                      "positive",
		"hold on":                       "off",
		"hold 5s #\nlb_try_duration 5s": "not both",
		"lb_retries 0\nhold 5s":         "not both",
		"lb_retries -1":                 "whole number",
		"lb_try_duration -1s":           "positive",
		"health_check tcp":              "connect or tls or http or grpc",
		"health_check http /health":     "health_uri",
		"health_check connect #\nhealth_uri /health":            "health_check http",
		"health_uri /\nhealth_body (":                           "regular expression",
		"health_uri /\nhealth_timeout -1s":                      "positive",
		"health_scheme ftp":                                     "http or https",
		"health_scheme https":                                   "health_check",
		"ready_interval 1s":                                     "ready_uri",
		"ready_header X-State":                                  "no arguments",
		"fail_open 101":                                         "0 to 100",
		"fail_open NaN":                                         "0 to 100",
		"outlier_ejection 5":                                    "off",
		"failover always":                                       "unavailable or invalid",
		"error_status refused 503":                              "connection_refused",
		"error_status dns_error 99":                             "200 to 599",
		"adaptive_limit 10":                                     "unit",
		"adaptive_limit off":                                    "duration",
		"adaptive_limit\nadaptive_limit #":                      "repeated",
		"adaptive_limit {\nfair_by client_ip #\n}":              "placeholder",
		"adaptive_limit {\nfair_by {host}\nfair_by {host} #\n}": "repeated",
		"adaptive_limit {\ncritical #\n}":                       "a matcher",
		"adaptive_limit {\ncritical @checkout #\n}":             "critical path",
		"adaptive_limit {\nmax_requests 5 #\n}":                 "fair_by or critical",
		"critical path /pay":                                    "block of adaptive_limit",
		"max_requests -1":                                       "whole number",
		"max_requests 5 #\nunhealthy_request_count 5":           "not both",
		"name a/b":                          "URL path",
		"backend":                           "<name>",
		"backend b:1":                       "a name",
		"backend x {\nweight 1000001 #\n}":  "0 to 1000000",
		"backend x {\npriority -1 #\n}":     "0 to 65535",
		"backend x {\nweight 0.5 #\n}":      "whole number",
		"backend x {\nlb_policy first #\n}": "max_requests",
		"backend x b:1\nbackend x c:1":      "repeated",
		"backup b:1\nbackend backup c:1":    "repeated",
		"backend default b:1":               "repeated",
		"backup":                            "<upstreams...>",
	} {
		at := strings.Index(lines+"#", "#")
		_, err := adapt(block(lines))
		contains(t, fmt.Sprint(lines, ": ", err), fmt.Sprint("Caddyfile:", 3+strings.Count(lines[:at], "\n")), "expected")
		contains(t, fmt.Sprint(err), want)
	}
	_, err := adapt(":80 {\nresilient_proxy {\nbackend x a:1 {\nweight 0\n}\n}\n}")
	contains(t, fmt.Sprint(err), "weight 0", "Caddyfile:2")
	_, err = adapt(block("backend x http://b:1 h2c://c:1\ntransport http {\nversions h2c\n}"))
	contains(t, fmt.Sprint(err), "same scheme", "Caddyfile:3")
}

func TestJSONMistakesFailTheLoad(t *testing.T) {
	t.Parallel()
	c := startCaddy(t, "respond running")
	for handler, want := range map[string]string{
		`"retry": {"on": ["6xx"]}`:                          "retry_on",
		`"retry": {"timeuot": "1s"}`:                        "unknown field",
		`"adaptive_limit": {"fair_by": "ip"}`:               "placeholder",
		`"adaptive_limit": {"critical": [{"pth": []}]}`:     "critical",
		`"backends": [null]`:                                "a name",
		`"backends": [{"name": "a", "weight": -1}]`:         "weight",
		`"fail_open": {"percent": 200}`:                     "percentage",
		`"health_checks": {"active": {"type": "ping"}}`:     "health_check",
		`"upstreams": [{"dial": "a:1-5"}]`:                  "one socket",
		`"transport": {"protocol": "http", "verzions": []}`: "unknown field",
	} {
		c.load("application/json", fmt.Sprintf(`{"admin": {"listen": %q}, "apps": {"http": {"servers": {"s": {"routes": [{"handle": [
			{"handler": "resilient_proxy", %s}]}]}}}}}`, c.admin, handler)).expect(t, 400, want)
	}
	c.get("/").expect(t, 200, "running")
}

// Stock's structs are embedded, so a field that a new Caddy adds would be accepted and
// then ignored. When this fails, make the field work, and only then add it to the list.
func TestEveryStockFieldIsHandled(t *testing.T) {
	t.Parallel()
	var fields []string
	seen := make(map[reflect.Type]bool)
	var walk func(reflect.Type)
	walk = func(typ reflect.Type) {
		for typ.Kind() == reflect.Pointer || typ.Kind() == reflect.Slice {
			typ = typ.Elem()
		}
		if typ.Kind() != reflect.Struct || seen[typ] || typ.PkgPath() != reflect.TypeFor[reverseproxy.Handler]().PkgPath() {
			return
		}
		seen[typ] = true
		line := typ.Name() + ":"
		for field := range typ.Fields() {
			if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); field.IsExported() && name != "-" {
				line += " " + name
				walk(field.Type)
			}
		}
		fields = append(fields, line)
	}
	for _, id := range caddy.Modules() {
		walk(reflect.TypeOf(must(caddy.GetModule(id)).New()))
	}
	slices.Sort(fields)
	equal(t, "stock's fields", strings.Join(fields, "\n")+"\n", string(must(os.ReadFile("testdata/stock_fields.txt"))))
}
