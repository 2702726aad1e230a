package main

import "strings"

// contender is a proxy with one config for every fault.
type contender struct {
	name  string
	needs string                                           // a program
	start func(upstreams []string, backup string) *process // the backup may be ""
}

func caddyContender(name, directive, options string) contender {
	return contender{name: name, start: func(upstreams []string, backup string) *process {
		options := options
		if len(upstreams) == 1 && backup == "" { // a passive check could only take it out of service
			options = strings.ReplaceAll(options, passiveChecks, "")
		}
		if backup != "" && directive == ours {
			options += "\nbackup " + backup
		} else if backup != "" {
			options = strings.ReplaceAll(options, "lb_policy least_conn", "") + "\nlb_policy first\nto " + backup
		}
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

const passiveChecks = `
fail_duration 2s
unhealthy_status 5xx`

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
lb_retry_match expression `+"`method('GET') && {rp.status_code} in [502, 503]`"+passiveChecks+caddyTimeouts),
	{"HAProxy, tuned", "haproxy", func(upstreams []string, backup string) *process {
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
			each("\tserver b$n $item backup\n", lastResorts(upstreams, backup)))
	}},
	{"nginx, tuned", "nginx", func(upstreams []string, backup string) *process {
		return startNginxProxy("least_conn;"+each("server $item max_fails=1 fail_timeout=5s;", upstreams)+
			each("server $item backup max_fails=0;", lastResorts(upstreams, backup)),
			"proxy_connect_timeout 250ms; proxy_read_timeout 500ms; proxy_next_upstream error timeout http_502 http_503;")
	}},
	{"Traefik, tuned", "traefik", func(upstreams []string, backup string) *process {
		services := traefikService("pool", upstreams)
		if backup != "" {
			services = "[http.services.pool.failover]\nservice = \"main\"\nfallback = \"spare\"\n" + traefikService("spare", []string{backup}) + traefikService("main", upstreams) +
				"[http.services.main.loadBalancer.healthCheck]\npath = \"/health\"\ninterval = \"250ms\"\ntimeout = \"250ms\"\n"
		}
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
` + services)
	}},
}

func lastResorts(upstreams []string, backup string) []string {
	if backup != "" {
		return []string{backup}
	}
	return upstreams
}

// traefikService has no passive check for a single server, which that could only take out of service.
func traefikService(name string, upstreams []string) string {
	service := "[http.services." + name + ".loadBalancer]\nstrategy = \"p2c\"\nserversTransport = \"quick\"\n"
	if len(upstreams) > 1 {
		service += "passiveHealthCheck = { failureWindow = \"1s\", maxFailedAttempts = 1 }\n"
	}
	return service + each("[[http.services."+name+".loadBalancer.servers]]\nurl = \"http://$item\"\n", upstreams)
}
