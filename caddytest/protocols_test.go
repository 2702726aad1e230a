package caddytest

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/pires/go-proxyproto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func TestGRPC(t *testing.T) {
	t.Parallel()
	const serving, notServing = grpc_health_v1.HealthCheckResponse_SERVING, grpc_health_v1.HealthCheckResponse_NOT_SERVING
	a, server, checks := inline.dead(t, "A"), grpc.NewServer(), health.NewServer()
	grpc_health_v1.RegisterHealthServer(server, checks)
	reflection.Register(server)
	checks.SetServingStatus("pay", serving)
	listener := must(net.Listen("tcp", a.address))
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()

	c := newCaddy(t).secure().start("resilient_proxy h2c://%s h2c://%s {\nhealth_check grpc pay\n%s}", inline.dead(t, "dead"), a, often)
	conn := must(grpc.NewClient("passthrough:///"+c.address, grpc.WithTransportCredentials(credentials.NewTLS(trustMock()))))
	defer conn.Close()
	client := grpc_health_v1.NewHealthClient(conn)

	equal(t, "unary", must(client.Check(t.Context(), new(grpc_health_v1.HealthCheckRequest))).GetStatus(), serving)
	_, err := client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: "absent"})
	equal(t, "trailers-only error", status.Code(err), codes.NotFound)

	both := must(reflectionpb.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context()))
	for range 3 {
		check(both.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: new(reflectionpb.ServerReflectionRequest_ListServices)}))
		contains(t, must(both.Recv()).String(), "grpc.health.v1.Health")
	}
	check(both.CloseSend())
	_, err = both.Recv()
	equal(t, "end of the stream", err, io.EOF)

	watch := must(client.Watch(t.Context(), &grpc_health_v1.HealthCheckRequest{Service: "pay"}))
	equal(t, "first event", must(watch.Recv()).GetStatus(), serving)
	checks.SetServingStatus("pay", notServing)
	equal(t, "second event", must(watch.Recv()).GetStatus(), notServing)
	c.awaitState(a, "unhealthy")
	equal(t, "reason", c.state(a).Reason, "grpc: NOT_SERVING")

	checks.SetServingStatus("pay", serving)
	secure, overTLS := inline.dead(t, "secure"), grpc.NewServer(grpc.Creds(credentials.NewServerTLSFromCert(new(mock.Certificate()))))
	grpc_health_v1.RegisterHealthServer(overTLS, checks)
	secureListener := must(net.Listen("tcp", secure.address))
	go func() { _ = overTLS.Serve(secureListener) }()
	defer overTLS.Stop()
	c.reload("resilient_proxy %s {\n%s\n}", secure, overH2)
	equal(t, "over TLS", must(client.Check(t.Context(), new(grpc_health_v1.HealthCheckRequest), grpc.WaitForReady(true))).GetStatus(), serving)

	c.reload("resilient_proxy %s {\nhealth_check grpc pay\n%s}", a, often) // the probe needs no h2c from the traffic
	c.awaitState(a, "healthy")
}

// startPHP runs php-fpm on a unix socket, and returns the scripts' directory and the address.
func startPHP(t *testing.T, workers int, scripts map[string]string) (root, address string) {
	fpm, socket := needs(t, "php-fpm", "php-fpm8.2", "php-fpm8.3", "php-fpm8.4"), socketPath(t)
	root = filepath.Dir(socket)
	for name, script := range scripts {
		check(os.WriteFile(filepath.Join(root, name), []byte(script), 0o600))
	}
	config := writeFile(t, "fpm.conf", fmt.Sprintf("[global]\nerror_log=%s/log\n[www]\nlisten=%s\npm=static\npm.max_children=%d\n", root, socket, workers))
	cmd := exec.Command(fpm, "--nodaemonize", "--allow-to-run-as-root", "--fpm-config", config)
	check(cmd.Start())
	t.Cleanup(func() {
		check(cmd.Process.Signal(os.Interrupt))
		_ = cmd.Wait()
	})
	eventually(t, "php-fpm listens", func() bool {
		conn, err := net.Dial("unix", socket)
		return err == nil && conn.Close() == nil
	})
	return root, "unix/" + socket
}

func TestPHPFPM(t *testing.T) {
	t.Parallel()
	root, address := startPHP(t, 3, map[string]string{
		"index.php": `<?php header("X-Php: 1"); http_response_code(201); echo $_SERVER["REQUEST_METHOD"], " ", $_SERVER["PATH_INFO"], " ", strlen(file_get_contents("php://input"));`,
		"sleep.php": `<?php sleep(15);`,
	})
	a := &upstream{name: "A", address: address}
	c := startCaddy(t, `resilient_proxy %s %s {
		retry_timeout 2s
		health_uri /health.php
		health_body fine
		%s
		transport fastcgi {
			root %s
			split .php
		}
	}`, mock.FreeAddress(), a, often, root)
	c.awaitState(a, "unhealthy")
	check(os.WriteFile(filepath.Join(root, "health.php"), []byte(`<?php echo "fine";`), 0o600))
	c.awaitState(a, "healthy")

	equal(t, "header", c.get("/index.php/a").expect(t, 201, "GET /a 0").header.Get("X-Php"), "1")
	c.do("PUT", "/index.php/b", noise(300_000)).expect(t, 201, "PUT /b 300000")
	_, in := c.dial(request("POST /index.php/c", "Transfer-Encoding: chunked", "", "3\r\nabc\r\n0\r\n\r\n"))
	readReply(in).expect(t, 201, "POST /c 3")
	c.get("/index.php/%00").expect(t, 400)
	c.get("/sleep.php").expectError(t, 504, "http_response_timeout")
}

func TestMutualTLSAndServerNameFromAPlaceholder(t *testing.T) {
	t.Parallel()
	a := overH2.upstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
		answers(200, fmt.Sprint(len(r.TLS.PeerCertificates), " ", r.TLS.ServerName, " ", r.Host, " ", r.Proto))(w, r)
	})
	certificate, key := certificateFiles(t)
	c := startCaddy(t, "resilient_proxy https://%s {\ntransport http {\ntls_trust_pool file %s\ntls_client_auth %[2]s %s\ntls_server_name {header.X-Name}\n}\n}", a, certificate, key)
	c.get("/", "X-Name: localhost").expect(t, 200, "1 localhost "+a.address+" HTTP/2.0")
}

func TestHTTP3Upstream(t *testing.T) {
	t.Parallel()
	a := inline.dead(t, "A").does(digests)
	serveHTTP3(t, a)
	dead := inline.dead(t, "dead")
	const config = "resilient_proxy https://%s https://%s {\nlb_policy first\nhealth_check tls\nhealth_timeout 2s\ntransport http {\nversions 3\ntls_insecure_skip_verify\n}\n}"
	c := startCaddy(t, config, dead, a)
	c.awaitState(dead, "unhealthy")
	equal(t, "Via", c.do("POST", "/", "pay").expect(t, 200, digest("pay")).header.Get("Via"), "3.0 Caddy")

	released := make(chan struct{})
	a.does(until(released))
	working := later(func() reply { return c.do("POST", "/", "") })
	eventually(t, "A has the request", func() bool { return a.count() == 2 })
	c.reload(config, dead, a)
	close(released)
	receive(t, working).expect(t, 200, "released")
}

func TestProxyProtocolKeepsClientsApart(t *testing.T) {
	t.Parallel()
	a := rawUpstream(t, func(conn net.Conn, in *bufio.Reader) {
		header, err := proxyproto.Read(in)
		for err == nil {
			if _, err = http.ReadRequest(in); err == nil {
				_, err = fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nX-Client: %s\r\nContent-Length: 0\r\n\r\n", header.SourceAddr)
			}
		}
	})
	c := newCaddy(t)
	c.globals = "servers {\ntrusted_proxies static 127.0.0.1\n}"
	c.start("resilient_proxy %s {\nhealth_uri /health\n%stransport http {\nproxy_protocol v2\n}\n}", a, often)
	for _, client := range []string{"192.0.2.1", "192.0.2.2", "192.0.2.1"} {
		equal(t, "client", c.get("/", "X-Forwarded-For: "+client).expect(t, 200).header.Get("X-Client"), client+":0")
	}
	equal(t, "last error", c.state(a).LastError, "")
}

func TestForwardProxy(t *testing.T) {
	t.Parallel()
	forward := newUpstream(t, "forward").does(func(w http.ResponseWriter, r *http.Request) { answers(200, r.RequestURI)(w, r) })
	c := startCaddy(t, "resilient_proxy {\nbackend far far.test:81\nhealth_check connect\nheader_up Host {upstream_hostport}\ntransport http {\nnetwork_proxy url http://%s\n}\n}", forward)
	c.get("/a").expect(t, 200, "http://far.test:81/a")
}

func TestOneTLSConnectionServesRequestsInTurnButNotTheNextConfig(t *testing.T) {
	forEach(t, []transport{overTLS, overH2}, func(t *testing.T, tr transport) {
		a := tr.upstream(t, "A")
		c := startCaddy(t, "resilient_proxy %s {\n%s\n}", a, tr)
		equal(t, "requests", c.tally(10)["A"], 10)
		equal(t, "connections", a.conns.Load(), 1)
		c.reload("resilient_proxy %s {\n%s\n}", a, tr)
		c.get("/").expect(t, 200)
		equal(t, "connections", a.conns.Load(), 2)
		eventually(t, "the first is closed", func() bool { return a.open.Load() == 1 })
	})
}
