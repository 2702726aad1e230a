package main

import "strings"

// contender is a proxy with one config for every fault.
type contender struct {
	name  string
	needs string // a program
	start func(upstreams []string) *process
}

func caddyContender(name, directive, options string) contender {
	return contender{name: name, start: func(upstreams []string) *process {
		return startCaddy(name, directive+" "+strings.Join(upstreams, " ")+" {\n"+options+"\n}")
	}}
}

// Every tuned config has the same timeouts, and none may repeat a POST that it has sent.
// The peers do without HTTP probes, which would take them down when the health endpoints lie.
const caddyTimeouts = `
transport http {
	dial_timeout 250ms
	response_header_timeout 500ms
}`

const tuned = `
lb_try_duration 2500ms
retry_backoff 25ms 100ms
hedge
health_uri /health
health_interval 250ms
health_timeout 250ms
fail_open` + caddyTimeouts

var allContenders = []contender{
	caddyContender(ours, ours, ""),
	caddyContender(ours+", tuned", ours, tuned),
	caddyContender(stock, stock, ""),
	caddyContender(stock+", tuned", stock, `
lb_policy least_conn
lb_try_duration 2500ms
lb_try_interval 25ms
lb_retry_match method GET
lb_retry_match expression `+"`method('GET') && {rp.status_code} in [502, 503]`"+`
fail_duration 2s
unhealthy_status 5xx`+caddyTimeouts),
	{"HAProxy, tuned", "haproxy", func(upstreams []string) *process {
		// The unchecked backups keep a request retrying while every server is marked down.
		return startHAProxy(`
	balance leastconn
	timeout connect 250ms
	timeout server 500ms
	retries 10
	option redispatch 1
	retry-on all-retryable-errors
	http-request disable-l7-retry if METH_POST
` + each("\tserver s$n $item check inter 250ms downinter 3s fall 1 rise 2 observe layer7 error-limit 1 on-error mark-down\n", upstreams) +
			each("\tserver b$n $item backup\n", upstreams))
	}},
	{"nginx, tuned", "nginx", func(upstreams []string) *process {
		return startNginxProxy("least_conn;"+each("server $item max_fails=1 fail_timeout=5s; server $item backup max_fails=0;", upstreams),
			"proxy_connect_timeout 250ms; proxy_read_timeout 500ms; proxy_next_upstream error timeout http_502 http_503;")
	}},
	{"Traefik, tuned", "traefik", func(upstreams []string) *process {
		return startTraefik(`middlewares = ["connect"]
[http.routers.get]
rule = "Method(` + "`GET`" + `)"
priority = 100
service = "pool"
middlewares = ["status"]
[http.middlewares.connect.retry]
attempts = 12
initialInterval = "100ms"
retryNonIdempotentMethod = true
[http.middlewares.status.retry]
attempts = 12
initialInterval = "100ms"
status = ["502-504"]
[http.serversTransports.quick.forwardingTimeouts]
dialTimeout = "250ms"
responseHeaderTimeout = "500ms"
[http.services.pool.loadBalancer]
strategy = "p2c"
serversTransport = "quick"
passiveHealthCheck = { failureWindow = "1s", maxFailedAttempts = 1 }
` + each("[[http.services.pool.loadBalancer.servers]]\nurl = \"http://$item\"\n", upstreams))
	}},
}
