package caddytest

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

// twins is stock and us with one config, in front of an upstream that plays back a raw response.
type twins struct {
	t         *testing.T
	addresses [2]string

	mu       sync.Mutex
	response string
	received string
}

// newTwins takes a site's directives, with PROXY for the directive and UP for the upstream.
func newTwins(t *testing.T, site string) *twins {
	tw, c := &twins{t: t}, newCaddy(t)
	u := rawUpstream(t, tw.serve)
	tw.addresses = [2]string{mock.FreeAddress(), c.address}
	with := func(directive string) string {
		return strings.NewReplacer("PROXY", directive, "UP", u.address).Replace(site)
	}
	c.sites = fmt.Sprintf(":%s {\n%s\n}", portOf(tw.addresses[0]), with("reverse_proxy"))
	c.start("%s", with("resilient_proxy"))
	return tw
}

func (tw *twins) serve(conn net.Conn, in *bufio.Reader) {
	for {
		var raw strings.Builder // the header as it came, for the letter case of its names
		for !strings.HasSuffix(raw.String(), "\r\n\r\n") {
			line, err := in.ReadString('\n')
			if raw.WriteString(line); err != nil {
				return
			}
		}
		lines := strings.Split(raw.String(), "\r\n")
		slices.SortStableFunc(lines[1:], func(a, b string) int {
			return strings.Compare(strings.Split(a, ":")[0], strings.Split(b, ":")[0])
		})
		req, err := http.ReadRequest(bufio.NewReader(io.MultiReader(strings.NewReader(raw.String()), in)))
		if err != nil {
			return
		}
		body, err := io.ReadAll(req.Body)
		tw.mu.Lock()
		tw.received += fmt.Sprintf("%q body=%s trailer=%v err=%v\n", lines, digest(string(body)), req.Trailer, err)
		response, closes := strings.CutSuffix(tw.response, "<close>")
		tw.mu.Unlock()
		if req.Method == http.MethodHead {
			response = response[:strings.LastIndex(strings.Split(response, "<body>")[0], "\r\n\r\n")+4]
		}
		if _, err := io.WriteString(conn, strings.Replace(response, "<body>", "", 1)); err != nil || closes {
			return
		}
	}
}

// compare checks that the upstream and the client each get the same from both.
// In response, <body> marks the start of the body, and <close> closes the connection.
func (tw *twins) compare(request, response string) {
	tw.t.Helper()
	var seen [2]string
	for i, address := range tw.addresses {
		tw.mu.Lock()
		tw.response, tw.received = response, ""
		tw.mu.Unlock()
		conn, in := dial(tw.t, address, request)
		client := describeResponses(in, &http.Request{Method: strings.Fields(request)[0]})
		_ = conn.Close()
		tw.mu.Lock()
		seen[i] = "upstream got " + tw.received + "client got " + client
		tw.mu.Unlock()
	}
	if seen[0] != seen[1] {
		tw.t.Errorf("for %.300q and %.300q\nstock: %s\nours:  %s", request, response, seen[0], seen[1])
	}
}

func describeResponses(in *bufio.Reader, req *http.Request) (described string) {
	for {
		res, err := http.ReadResponse(in, req)
		if err != nil {
			return described + err.Error()
		}
		r := replyOf(res)
		r.header.Del("Date")
		r.header.Del("Proxy-Status") // a listed difference
		described += fmt.Sprintln(r.status, r.header, res.TransferEncoding, res.Close, digest(r.body), r.trailer, r.err)
		if r.status >= 200 {
			return described
		}
	}
}

const (
	plainOK  = "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nServer: origin\r\nContent-Length: 2\r\n\r\n<body>ok"
	plainGET = "GET /a/b?c=d HTTP/1.1\r\nHost: site.test\r\n\r\n"
)

func request(line string, rest ...string) string {
	return line + " HTTP/1.1\r\nHost: site.test\r\n" + strings.Join(rest, "\r\n")
}

func response(status string, rest ...string) string {
	return "HTTP/1.1 " + status + "\r\nContent-Type: text/plain\r\n" + strings.Join(rest, "\r\n")
}

func gzipped(text string) string {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	must(io.WriteString(w, text))
	check(w.Close())
	return packed.String()
}

var sampleRequests = []string{
	plainGET,
	"GET / HTTP/1.0\r\n\r\n",
	request("GET http://elsewhere.test/absolute?x", "", ""),
	request("GET /%2Fa%20b/../c//d;e?f=%zz&g=é+h", "", ""),
	request("GET /?", "User-Agent: one", "User-Agent: two", "Accept-Encoding: br", "Empty:", "Cookie: a=1", "Cookie: b=2", "", ""),
	request("GET /", "Range: bytes=0-1", "Via: 1.0 earlier", "Te: gzip, trailers", "", ""),
	request("GET /", "Connection: X-Hop, x-forwarded-for", "X-Hop: 1", "Keep-Alive: 5", "Proxy-Authorization: x", "Upgrade: h2c", "", ""),
	request("GET /", "X-Forwarded-For: 192.0.2.1", "X-Forwarded-For: 192.0.2.2", "X-Forwarded-Proto: https", "X-Forwarded-Host: a", "X-Forwarded-Host: b", "", ""),
	request("GET /", "Connection: Upgrade", "Upgrade: WebSocket", "Sec-WebSocket-Key: abc", "Sec-Websocket-Version: 13", "", ""),
	request("HEAD /", "", ""),
	request("POST /", "", ""),
	request("DELETE /", "Content-Length: 0", "", ""),
	request("PURGE /", "Content-Length: 3", "", "abc"),
	request("POST /", "Incremental: ?1", "Content-Length: 3", "", "abc"),
	request("PUT /", "Content-Length: 100000", "", noise(100000)),
}

var chunkedRequests = []string{
	request("POST /", "Transfer-Encoding: chunked", "", "3\r\nabc\r\n1\r\nd\r\n0\r\n\r\n"),
	request("GET /", "Transfer-Encoding: chunked", "", "0\r\n\r\n"),
	request("POST /", "Transfer-Encoding: chunked", "Trailer: X-Sum", "", "3\r\nabc\r\n0\r\nX-Sum: 1\r\nX-More: 2\r\n\r\n"),
}

var sampleResponses = []string{
	plainOK,
	"HTTP/1.1 200\r\nContent-Length: 6\r\n\r\n<body><html>",
	"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\n<body>to the end<close>",
	response("200 OK", "Connection: close", "", "<body>to the end<close>"),
	response("204 No Content", "", ""),
	response("304 Not Modified", "Content-Length: 100", "Etag: \"a\"", "", ""),
	response("404 Not Found", "Content-Length: 4", "x-lower: a", "X-Lower: b", "Set-Cookie: a=1", "Set-Cookie: b=2", "Via: 1.1 inner", "", "<body>gone"),
	response("302 Found", "Content-Length: 0", "Location: http://inner.test/a", "Pragma: no-cache", "X-Folded: a", " b", "", ""),
	response("200 OK", "Content-Length: 0", "Connection: X-Hop", "X-Hop: 1", "Alt-Svc: h3", "Keep-Alive: timeout=60", "Proxy-Authenticate: x", "", ""),
	response("200 OK", "Content-Length: 2", "Content-Length: 2", "Incremental: ?1", "", "<body>ok"),
	response("200 OK", "Transfer-Encoding: chunked", "Trailer: X-Sum", "", "<body>2\r\nok\r\n0\r\nX-Sum: 1\r\n\r\n"),
	response("200 OK", "Transfer-Encoding: chunked", "", "<body>2\r\nok\r\n0\r\nX-Undeclared: 1\r\n\r\n"),
	response("200 OK", "Transfer-Encoding: chunked", "Content-Length: 99", "", "<body>2\r\nok\r\n0\r\n\r\n"),
	response("200 OK", "Content-Encoding: gzip", fmt.Sprint("Content-Length: ", len(gzipped("packed"))), "", "<body>"+gzipped("packed")),
	response("200 OK", "Content-Length: 300000", "", "<body>"+noise(300000)),
	response("200 OK", "Content-Length: 300000", "", "<body>"+noise(2000)+"<close>"),
	response("200 OK", "Transfer-Encoding: chunked", "", "<body>7d0\r\n"+noise(2000)+"\r\n<close>"),
	"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\nConnection: X-Hop\r\nX-Hop: 1\r\n\r\nHTTP/1.1 102 Processing\r\n\r\n" + plainOK,
	response("599 Odd", "Content-Length: 0", "", ""),
}

func TestSameAsStock(t *testing.T) {
	t.Parallel()
	for name, site := range map[string]string{
		"defaults":  "PROXY UP",
		"net/http":  "PROXY UP {\n" + netHTTP.with() + "\n}",
		"limited":   "PROXY UP {\n" + limited.with() + "\n}",
		"transport": "PROXY UP {\ntransport http {\ncompression off\nkeepalive off\nread_buffer 512\nwrite_buffer 64\nread_timeout 1m\nwrite_timeout 1m\n}\n}",
		"trusted":   "PROXY UP {\ntrusted_proxies private_ranges\nflush_interval 1s\nverbose_logs\n}",
		"rewrite":   "PROXY UP {\nmethod PATCH\nrewrite /v2{path}?{query}&added=1\n}",
		"headers": `PROXY UP {
			header_up Host {upstream_hostport}
			header_up +Via mine
			header_up -X-Forwarded-*
			header_up Cookie a=(.) z=$1
			header_up X-Facts "{rp.upstream.address} {rp.upstream.host} {rp.upstream.port} {rp.upstream.requests} {rp.upstream.max_requests} {rp.upstream.fails} {rp.status_code}"
			header_down -Server
			header_down Location inner outer
			header_down X-Facts "{rp.status_code} {rp.status_text} {rp.header.Server} {rp.header.X-Lower} {rp.header.Absent} {rp.header.X-Hop}"
		}`,
		"routes": `PROXY UP {
			@gone status 404
			@moved status 3xx
			@odd status 599
			replace_status @odd 500
			handle_response @gone {
				copy_response_headers {
					include x-lower Set-Cookie
				}
				respond "{rp.status_code} {rp.header.X-Lower}" 410
			}
			handle_response @moved {
				header X-Moved yes
				route {
					copy_response 200
				}
			}
		}`,
		"outer handlers": "encode gzip\nheader X-Outer 1\nheader >X-Late {rp.header.Server}\nrequest_header -Cookie\nPROXY UP",
		"after forward_auth": `route {
			reverse_proxy UP {
				method GET
				rewrite /auth
				handle_response {
					request_header X-Auth {rp.status_code}
				}
			}
			PROXY UP {
				header_up X-Before {rp.header.Server}
				header_down X-After "{rp.status_code} {rp.upstream.port}"
			}
		}`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			tw := newTwins(t, site)
			for _, request := range slices.Concat(sampleRequests, chunkedRequests) {
				if name != "rewrite" || !strings.HasPrefix(request, "HEAD") { // the response has a body that HEAD cannot carry
					tw.compare(request, plainOK)
				}
			}
			for _, response := range sampleResponses {
				if name == "routes" && strings.Contains(response, " 304 ") {
					continue // as a 200, it would lack the body that it declares
				}
				tw.compare(plainGET, response)
			}
			if name != "rewrite" {
				tw.compare(request("HEAD /", "", ""), response("200 OK", "Content-Length: 100", "", ""))
			}
		})
	}
}

func TestBuffersAreTheSameAsStocks(t *testing.T) {
	t.Parallel()
	tw := newTwins(t, "PROXY UP {\nrequest_buffers 1KB\nresponse_buffers 1KB\n}")
	for _, request := range append(sampleRequests, chunkedRequests[2]) {
		tw.compare(request, plainOK)
	}
	for _, response := range sampleResponses {
		tw.compare(plainGET, response)
	}
}

func TestGeneratedExchangesAreTheSameAsStocks(t *testing.T) {
	forEach(t, plainHTTP1, func(t *testing.T, tr transport) {
		tw, random := newTwins(t, "PROXY UP {\n"+tr.with()+"\n}"), rand.New(rand.NewPCG(1, 2))
		for range 250 {
			tw.compare(generateRequest(random), generateResponse(random))
		}
	})
}

func oneOf[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func generateFields(random *rand.Rand, special ...string) (fields string) {
	for range random.IntN(6) {
		value := oneOf(random, "", "a", " padded\t", "a, b", "é\"\\", strings.Repeat("v", 3000))
		fields += oneOf(random, "X-A", "x-a", "X-LONG-name", "Via", "Cache-Control") + ":" + value + "\r\n"
	}
	for _, field := range special {
		if random.IntN(5) == 0 {
			fields += field + "\r\n"
		}
	}
	return fields
}

// generateBody returns the framing fields, the end of the header, and the body.
func generateBody(random *rand.Rand, marker string, mayEndAtClose bool) string {
	body := noise(oneOf(random, 1, 100, 4096, 16<<10+1, 70_000))
	switch random.IntN(4) {
	case 0:
		return "Content-Length: 0\r\n\r\n" + marker
	case 1:
		chunks := ""
		for chunk := range slices.Chunk([]byte(body), oneOf(random, 50, 5000, 100_000)) {
			chunks += fmt.Sprintf("%x\r\n%s\r\n", len(chunk), chunk)
		}
		trailer := oneOf(random, [2]string{}, [2]string{"Trailer: X-T\r\n", "X-T: 1\r\n"})
		return "Transfer-Encoding: chunked\r\n" + trailer[0] + "\r\n" + marker + chunks + "0\r\n" + trailer[1] + "\r\n"
	case 2:
		if mayEndAtClose {
			return "Connection: close\r\n\r\n" + marker + body + "<close>"
		}
	}
	return fmt.Sprintf("Content-Length: %d\r\n\r\n%s%s", len(body), marker, body)
}

func generateRequest(random *rand.Rand) string {
	method := oneOf(random, "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY")
	head := request(method+" "+oneOf(random, "/", "/a%2fb?c", "//x/./y?", "/é?q=%00"),
		generateFields(random, "Connection: x-a", "Te: trailers", "Accept-Encoding: gzip", "Range: bytes=1-", "User-Agent: u", "X-Forwarded-For: 192.0.2.1"))
	if method == "HEAD" || random.IntN(3) == 0 {
		return head + "\r\n"
	}
	return head + generateBody(random, "", false)
}

func generateResponse(random *rand.Rand) string {
	hints := oneOf(random, "", "", "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
	return hints + response(oneOf(random, "200 OK", "201 Created", "404 Not Found", "500 ", "503 Busy"),
		generateFields(random, "Connection: x-a", "Server: s", "Set-Cookie: a=1", "Keep-Alive: timeout=30", "Pragma: no-cache")+generateBody(random, "<body>", true))
}
