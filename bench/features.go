package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/coder/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

var certificateFiles = sync.OnceValues(func() (certificate, key string) {
	certificate, key = mock.CertificatePEM()
	return writeFile("certificate", certificate), writeFile("key", key)
})

func features() {
	o := startOrigin()
	certificate, key := certificateFiles()
	tlsSite := "tls " + certificate + " " + key + "\n"
	plain := strings.Join(o.plain, " ")
	dns := must(mock.NewDNS())
	defer dns.Close()
	var records []string
	for _, address := range o.plain {
		records = append(records, "SRV 10 1 "+port(address)[1:]+" origin.test.")
	}
	dns.Set("pool.test.", records...)
	dns.Set("origin.test.", "A 127.0.0.1")
	resolvers := "resolvers " + dns.Address

	var php string
	if phpFPM.installed() {
		php = phpFPM.start(mock.FreeAddress(), loadCore, 0, os.DevNull).address + " {" + caddyFastCGI("") + "\n}"
	}

	globals := map[string]string{"Logging off": "log {\noutput discard\n}", "Caddy's HTTP metrics on": "metrics"}
	get1k := wrk("http", "/1k", 64)
	printHeading("Case", "Stock, CPU µs", "Ours, CPU µs", "Stock's over ours")
	for _, c := range []struct {
		name, site, proxy string
		load              load
	}{
		{"No options", "", plain, get1k},
		{"TLS clients", tlsSite, plain, wrk("https", "/1k", 64)},
		{"HTTP/2 clients", tlsSite, plain, http2Load},
		{"TLS upstreams", "", each("https://$item ", o.secure) + "{\ntransport http {\ntls_trust_pool file " + certificate + "\n}\n}", get1k},
		{"Upstreams that close each connection", "", plain, wrk("http", "/close/1k", 64)},
		{"h2c upstreams", "", each("h2c://$item ", o.h2c), get1k},
		{"HTTP/2 TLS upstreams", "", each("https://$item ", o.h2) + "{\ntransport http {\ntls_trust_pool file " + certificate + "\n}\n}", get1k},
		{"gRPC calls", tlsSite, "h2c://" + startGRPC(), grpcLoad},
		{"WebSocket messages", "", serve(http.HandlerFunc(mock.EchoWebSocket)), webSocketLoad},
		{"FastCGI", "", php, wrk("http", "/?work=0", 16)},
		{"log and encode", "log {\noutput file " + filepath.Join(workDir, "access.log") + "\n}\nencode zstd gzip\n", plain, wrk("http", "/1k.html", 64)},
		{"keepalive_idle_conns 100", "", plain + " {\ntransport http {\nkeepalive_idle_conns 100\n}\n}", get1k},
		{"max_conns_per_host 100", "", plain + " {\ntransport http {\nmax_conns_per_host 100\n}\n}", get1k},
		{"max_conns_per_host 8, which is reached", "", plain + " {\ntransport http {\nmax_conns_per_host 8\n}\n}", get1k},
		{"Header operations", "", plain + " {\nheader_up X-Real-IP {remote_host}\nheader_up -Referer\nheader_down -Etag\nheader_down X-Served-By {upstream_hostport}\n}", get1k},
		{"lb_policy cookie", "", plain + " {\nlb_policy cookie\n}", get1k},
		{"lb_policy client_ip_hash", "", plain + " {\nlb_policy client_ip_hash\n}", get1k},
		{"dynamic srv", "", "{\ndynamic srv pool.test. {\n" + resolvers + "\n}\ntransport http {\n" + resolvers + "\n}\n}", get1k},
		{"Logging off", "", plain, get1k},
		{"Caddy's HTTP metrics on", "", plain, get1k},
		{"Address from a placeholder", "", "{http.request.host}" + port(o.plain[0]), get1k},
	} {
		if !wanted(c.name) || c.proxy == "" {
			continue
		}
		theirs, mine := startCaddy(stock, c.site+stock+" "+c.proxy, globals[c.name]), startCaddy(ours, c.site+ours+" "+c.proxy, globals[c.name])
		f := compare(c.name, c.load, theirs, mine)
		printRow(c.name, fmt.Sprintf("%.1f", f[0].micros), fmt.Sprintf("%.1f", f[1].micros), fmt.Sprintf("%.2f", f[1].ratio))
		theirs.stop()
		mine.stop()
	}
}

// serve runs an upstream until the benchmark ends.
func serve(handler http.Handler) string {
	address := mock.FreeAddress()
	serveAt(address, handler)
	return address
}

func serveAt(address string, handler http.Handler) (stop func()) {
	listener, server := must(net.Listen("tcp", address)), &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	return func() { _ = server.Close() }
}

func startGRPC() string {
	listener, server := must(net.Listen("tcp", mock.FreeAddress())), grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	return listener.Addr().String()
}

// closedLoop has 64 workers each make one call after another.
func closedLoop(length time.Duration, call func(worker int) error) (s sample) {
	var workers sync.WaitGroup
	var counts [64]float64
	end := time.Now().Add(length)
	for i := range counts {
		workers.Go(func() {
			for ; time.Now().Before(end); counts[i]++ {
				check(call(i))
			}
		})
	}
	workers.Wait()
	for _, n := range counts {
		s.requests += n
	}
	return s
}

func http2Load(p *process, length time.Duration) sample {
	var transports [8]http.Transport
	for i := range transports {
		transports[i] = http.Transport{ForceAttemptHTTP2: true, MaxConnsPerHost: 1, TLSClientConfig: &tls.Config{RootCAs: mock.CertificatePool()}}
		defer transports[i].CloseIdleConnections()
	}
	template := must(http.NewRequest(http.MethodGet, "https://"+p.address+"/1k", nil))
	for _, header := range browserHeaders {
		name, value, _ := strings.Cut(header, ": ")
		template.Header.Set(name, value)
	}
	return closedLoop(length, func(worker int) error {
		res, err := transports[worker%len(transports)].RoundTrip(template)
		if err != nil {
			return err
		}
		defer res.Body.Close()
		if res.StatusCode != http.StatusOK || res.ProtoMajor != 2 {
			return errors.New(res.Proto + " " + res.Status)
		}
		_, err = io.Copy(io.Discard, res.Body)
		return err
	})
}

func grpcLoad(p *process, length time.Duration) sample {
	conn := must(grpc.NewClient("passthrough:///"+p.address, grpc.WithTransportCredentials(credentials.NewClientTLSFromCert(mock.CertificatePool(), ""))))
	defer conn.Close()
	client := grpc_health_v1.NewHealthClient(conn)
	return closedLoop(length, func(int) error {
		_, err := client.Check(context.Background(), new(grpc_health_v1.HealthCheckRequest))
		return err
	})
}

func openWebSockets(p *process, n int) (conns []*websocket.Conn, closeAll func()) {
	for range n {
		conn, _, err := websocket.Dial(context.Background(), "ws://"+p.address, nil)
		check(err)
		check(echo(conn))
		conns = append(conns, conn)
	}
	return conns, func() {
		for _, conn := range conns {
			_ = conn.CloseNow()
		}
	}
}

func echo(conn *websocket.Conn) error {
	if err := conn.Write(context.Background(), websocket.MessageBinary, make([]byte, 256)); err != nil {
		return err
	}
	_, _, err := conn.Read(context.Background())
	return err
}

func webSocketLoad(p *process, length time.Duration) sample {
	conns, closeAll := openWebSockets(p, 64)
	defer closeAll()
	return closedLoop(length, func(worker int) error { return echo(conns[worker]) })
}
