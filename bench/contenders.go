package main

import (
	"slices"
	"strings"
)

// contender is a proxy with one config for every fault.
type contender struct {
	name  string
	needs string // a program
	start func(target) *process
}

// target is what a contender proxies to.
type target struct {
	upstreams []string
	backup    string // or ""
	protocol  protocol
}

// chooseContenders leaves out those that are not installed.
func chooseContenders() []contender {
	if *baseline != "" {
		return append(allContenders[:2:2], caddyContender("baseline", ours, ""), caddyContender("baseline, tuned", ours, tuned))
	}
	return slices.DeleteFunc(slices.Clone(allContenders), func(c contender) bool { return c.needs != "" && !installed(c.needs) })
}

func namesOf(contenders []contender) (names []string) {
	for _, c := range contenders {
		names = append(names, c.name)
	}
	return names
}

// caddyFastCGI is a transport that sends every request to the PHP app.
func caddyFastCGI(options string) string {
	return "\ntransport fastcgi {\nroot " + appDir() + "\nenv SCRIPT_FILENAME " + appDir() + "/app.php\n" + options + "\n}"
}

// haproxyFastCGI does the same, after a server with "proto fcgi".
func haproxyFastCGI() string {
	return "\n\tuse-fcgi-app php\nfcgi-app php\n\tno option keep-conn\n\tdocroot " + appDir() + "\n\tset-param SCRIPT_FILENAME " + appDir() + "/app.php"
}

func caddyContender(name, directive, options string) contender {
	return contender{name: name, start: func(to target) *process {
		options, upstreams, backup := options, each("$item ", to.upstreams), to.backup
		if untimed, timed := strings.CutSuffix(options, caddyTimeouts); to.protocol == fastCGI && timed {
			options = untimed + caddyFastCGI("dial_timeout 250ms\nread_timeout 500ms")
		} else if to.protocol == fastCGI {
			options += caddyFastCGI("")
		} else if to.protocol == overGRPC {
			upstreams = each("h2c://$item ", to.upstreams)
		}
		if len(to.upstreams) == 1 && backup == "" { // a passive check could only take it out of service
			options = strings.ReplaceAll(options, passiveChecks, "")
		}
		if backup != "" && directive == ours {
			options += "\nbackup " + backup
		} else if backup != "" {
			options = strings.ReplaceAll(options, "lb_policy least_conn", "") + "\nlb_policy first\nto " + backup
		}
		return startCaddy(name, directive+" "+upstreams+"{\n"+options+"\n}")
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
	{"HAProxy, tuned", "haproxy", func(to target) *process {
		proto, app := map[protocol]string{fastCGI: " proto fcgi", overGRPC: " proto h2"}[to.protocol], ""
		if to.protocol == fastCGI {
			app = haproxyFastCGI()
		}
		// The unchecked backups keep a request retrying while every server is marked down.
		return startHAProxy(`
	balance leastconn
	timeout connect 250ms
	timeout server 500ms
	retries 10
	option redispatch 1
	retry-on all-retryable-errors
	http-request disable-l7-retry if METH_POST
` + each("\tserver s$n $item check inter 250ms downinter 3s fall 1 rise 2 observe layer7 error-limit 1 on-error mark-down"+proto+"\n", to.upstreams) +
			each("\tserver b$n $item backup"+proto+"\n", to.lastResorts()) + app)
	}},
	{"nginx, tuned", "nginx", func(to target) *process {
		module, pass := "proxy", nginxProxyPass
		switch to.protocol {
		case overGRPC:
			module, pass = "grpc", "grpc_pass grpc://pool;"
		case fastCGI:
			module, pass = "fastcgi", `fastcgi_pass pool; fastcgi_param REQUEST_METHOD $request_method; fastcgi_param REQUEST_URI $request_uri;
fastcgi_param CONTENT_LENGTH $content_length; fastcgi_param SCRIPT_FILENAME `+appDir()+"/app.php;"
		}
		options := "$item_connect_timeout 250ms; $item_read_timeout 500ms; $item_next_upstream error timeout http_503"
		if to.protocol != fastCGI { // which has no such condition
			options += " http_502"
		}
		return startNginxProxy("least_conn;"+each("server $item max_fails=1 fail_timeout=5s;", to.upstreams)+
			each("server $item backup max_fails=0;", to.lastResorts()), pass+each(options+";", []string{module}))
	}},
	{"Traefik, tuned", "traefik", func(to target) *process {
		upstreams, backup := to.upstreams, to.backup
		services := traefikService("pool", upstreams)
		if backup != "" {
			services = "[http.services.pool.failover]\nservice = \"main\"\nfallback = \"spare\"\n" + traefikService("spare", []string{backup}) + traefikService("main", upstreams) +
				"[http.services.main.loadBalancer.healthCheck]\npath = \"/health\"\ninterval = \"250ms\"\ntimeout = \"250ms\"\n"
		}
		if to.protocol == overGRPC {
			services = strings.ReplaceAll(services, "http://", "h2c://")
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

func (t target) lastResorts() []string {
	if t.backup != "" {
		return []string{t.backup}
	}
	return t.upstreams
}

// traefikService has no passive check for a single server, which that could only take out of service.
func traefikService(name string, upstreams []string) string {
	service := "[http.services." + name + ".loadBalancer]\nstrategy = \"p2c\"\nserversTransport = \"quick\"\n"
	if len(upstreams) > 1 {
		service += "passiveHealthCheck = { failureWindow = \"1s\", maxFailedAttempts = 1 }\n"
	}
	return service + each("[[http.services."+name+".loadBalancer.servers]]\nurl = \"http://$item\"\n", upstreams)
}
