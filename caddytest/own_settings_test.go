package caddytest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// tells answers with its request's Host and two headers, and whether it came over TLS.
func tells(w http.ResponseWriter, r *http.Request) {
	fmt.Fprintf(w, "%s|%s|%s|%s|%v", r.Host, r.Header.Get("X-Pool"), r.Header.Get("X-Own"), r.Proto, r.TLS != nil)
}

func TestRequestThatMovesGetsEachBackendsOwnSettings(t *testing.T) {
	t.Parallel()
	seen := make(chan string, 10)
	fails := func(w http.ResponseWriter, r *http.Request) {
		told := httptest.NewRecorder()
		tells(told, r)
		seen <- told.Body.String()
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	secure, plain, h2c := overTLS.upstream(t, "A").does(fails), newUpstream(t, "B").does(fails), overH2C.upstream(t, "C").does(tells)
	c := startCaddy(t, `resilient_proxy {
		header_up X-Pool all
		lb_retries 2
		backend secure https://%s {
			transport http {
				tls_insecure_skip_verify
			}
			header_up X-Own secure
			header_up X-Pool mine
		}
		backend plain http://%s {
			priority 1
		}
		backend standby h2c://%s {
			priority 2
			header_up Host standby.test
		}
	}`, secure, plain, h2c)
	c.get("/").expect(t, 200, "standby.test|all||HTTP/2.0|false")
	equal(t, "at the first", receive(t, seen), secure.address+"|mine|secure|HTTP/1.1|true")
	equal(t, "at the second", receive(t, seen), c.address+"|all||HTTP/1.1|false")
}

func TestBackendsTransportIsThePoolsWithItsOwnOptionsAndScheme(t *testing.T) {
	t.Parallel()
	const secure = "transport http {\ntls_server_name a.test\ndial_timeout 1s\n}\n"
	for block, want := range map[string]string{
		"backend b {\nto https://b\ntransport http {\ndial_timeout 1s\n}\nto https://c\n}": `{"dial_timeout":1000000000,"protocol":"http","tls":{}}`,
		"to a:80\nbackup b:80":                                        "",
		"to https://a\nbackup https://b":                              "",
		"to https://a\nbackup http://b":                               `{"protocol":"http"}`,
		"to a:9000\ntransport fastcgi\nbackup http://b":               "",
		"to h2c://a:80\nbackup https://b":                             `{"protocol":"http","tls":{}}`,
		secure + "to a:443\nbackup b:443":                             "",
		secure + "to a:443\nbackup http://b":                          `{"dial_timeout":1000000000,"protocol":"http"}`,
		secure + "to a:443\nbackend b b:9000 {\ntransport fastcgi\n}": `{"protocol":"fastcgi"}`,
		secure + "to a:443\nbackend b b:443 {\ntransport http {\ndial_timeout 2s\ntls_timeout 3s\n}\n}": `{"dial_timeout":2000000000,"protocol":"http","tls":{"handshake_timeout":3000000000,"server_name":"a.test"}}`,
		"to https://a\nbackend b {\ndynamic a b.test 80\ntransport http\n}":                             `{"protocol":"http"}`,
	} {
		adapted, err := adapt(":80 {\nresilient_proxy {\n" + block + "\n}\n}")
		equal(t, "error", err, nil)
		var backends []struct{ Transport json.RawMessage }
		_, rest, _ := strings.Cut(adapted, `"backends":`)
		check(json.NewDecoder(strings.NewReader(rest)).Decode(&backends))
		equal(t, "the transport under "+block, string(backends[0].Transport), want)
	}
	for block, want := range map[string]string{
		"to https://a\nbackend b b:443 {\ntransport http {\ndial_timeout 1s\n}\n}": "has no scheme",
		"backend b http://b {\ntransport http {\ntls\n}\n}":                        "scheme is HTTP",
		"transport fastcgi\nbackend b https://b":                                   "does not support TLS",
		"backend b b:80 {\nready_interval 1s\n}":                                   "ready_uri",
		"backend b b:80 {\nhealth_uri /a\nhealth_check connect\n}":                 "no use for health_uri",
		"backend b b:80 {\nhealth_nonsense 1\n}":                                   "health_nonsense",
		"backend b b:80 {\nheader_down A b\n}":                                     "header_down",
	} {
		_, err := adapt(":80 {\nresilient_proxy {\n" + block + "\n}\n}")
		contains(t, fmt.Sprint(err), want, "Caddyfile:")
	}
}

func TestBackendsChecksAreThePoolsWithItsOwnOptions(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	for _, u := range []*upstream{a, b, d} {
		u.on("/health", answers(500, "")).on("/ready", func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("X-Key") != "k" {
				w.WriteHeader(http.StatusForbidden)
			}
		})
	}
	site := `resilient_proxy %s {
		health_uri /health
		health_interval 20ms
		health_headers {
			X-Key k
		}
		backend uri %s {
			health_uri %s
		}
		backend connect %s {
			health_check connect
		}
	}`
	c := startCaddy(t, site, a, b, "/ready", d)
	c.awaitState(a, "unhealthy")
	b.awaitProbes(3)
	equal(t, "states", c.state(b).State+" "+c.state(d).State, "healthy healthy")
	equal(t, "HTTP probes at the one that connects", d.probes.Load(), 0)
	d.stop()
	c.awaitState(d, "unhealthy")
	c.reload(site, a, b, "/health", d)
	equal(t, "state after a reload", c.state(d).State, "unhealthy")
	c.awaitState(b, "unhealthy")
}

func TestOnlyTheBackendWithReadyHeaderObeysIt(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	a.does(answers(200, "A", "Upstream-State: draining", "Retry-After: 30"))
	b.does(answers(200, "B", "Upstream-State: draining", "Retry-After: 30"))
	c := startCaddy(t, "resilient_proxy {\nbackend a %s {\nready_header\n}\nbackup %s\n}", a, b)
	equal(t, "its header", c.get("/").expect(t, 200, "A").header.Get("Upstream-State"), "")
	equal(t, "its header", c.get("/").expect(t, 200, "B").header.Get("Upstream-State"), "draining")
	equal(t, "states", c.state(a).State+" "+c.state(b).State, "not_ready healthy")
}

func TestOneAddressHasAStateForEachBackendsSettings(t *testing.T) {
	t.Parallel()
	edge := newUpstream(t, "edge").does(tells).on("/health", func(w http.ResponseWriter, r *http.Request) {
		if r.Host == "blue.test" {
			w.WriteHeader(http.StatusInternalServerError)
		}
	})
	backend := "backend %s %s {\npriority %d\nheader_up Host %[1]s.test\nhealth_headers {\nHost %[1]s.test\n}\n}\n"
	c := startCaddy(t, "resilient_proxy {\nhealth_uri /health\n%s%s}", fmt.Sprintf(backend, "blue", edge, 0), fmt.Sprintf(backend, "green", edge, 1))
	c.awaitState(edge, "unhealthy")
	c.get("/").expect(t, 200, "green.test")
	equal(t, "green's attempts", c.metric(`caddy_resilient_proxy_attempts_total{outcome="2xx",pool="`+edge.address+`",upstream="`+edge.address+` \(green\)"`), 1)
}

func TestFastCGIPoolHasAnHTTPStandby(t *testing.T) {
	t.Parallel()
	root, php := startPHP(t, 1, map[string]string{"index.php": `<?php echo "php ", file_get_contents("php://input");`})
	standby := newUpstream(t, "standby").does(digests)
	c := startCaddy(t, "root %s\nresilient_php_fastcgi %s {\nname p\nbackend standby %s {\npriority 1\ntransport http\n}\n}", root, php, standby)
	c.do("POST", "/", "pay").expect(t, 200, "php pay")
	c.succeeds("drain --pool p --backend default")
	c.do("POST", "/", "pay").expect(t, 200, digest("pay"))
}
