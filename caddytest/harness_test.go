// Package caddytest tests the plugin from outside, through a real Caddy and real sockets.
// Each test starts this test binary again as its own Caddy, so -race covers the proxy too.
package caddytest

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	_ "github.com/caddyserver/caddy/v2/modules/standard"

	_ "github.com/caddyresilientproxy/caddy-resilient-proxy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

const (
	roleVariable = "RESILIENT_PROXY_TEST_ROLE"

	// patience is how long a test waits for something that should happen.
	patience = 20 * time.Second
)

func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "caddy":
		caddycmd.Main()
	case "app":
		runApp(os.Args[1])
	default:
		log.SetOutput(io.Discard) // the upstreams' servers would report every fault that they are told to have
		os.Exit(m.Run())
	}
}

func command(t *testing.T, role string, args ...string) *exec.Cmd {
	cmd, home := exec.Command(must(os.Executable()), args...), t.TempDir()
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "XDG_DATA_HOME="+home, "XDG_CONFIG_HOME="+home,
		"GORACE=atexit_sleep_ms=0", "GODEBUG=http2xconnect=1")
	return cmd
}

type lockedBuffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(p)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}

// instance is a running Caddy, with one main site.
type instance struct {
	t              *testing.T
	address, admin string
	scheme         string
	home, config   string // its data directory, and its Caddyfile
	env            []string
	kill           func()
	exited         <-chan struct{}
	globals, sites string // more global options, and more sites
	client         *http.Client
	cmd            *exec.Cmd
	log            lockedBuffer
	descriptors    int  // the most that it may have open, if not 0
	pluginsPanic   bool // on purpose
}

func newCaddy(t *testing.T) *instance {
	transport := &http.Transport{MaxIdleConnsPerHost: 100, DisableCompression: true, TLSClientConfig: trustMock(), ForceAttemptHTTP2: true}
	t.Cleanup(transport.CloseIdleConnections)
	return &instance{t: t, home: t.TempDir(), address: mock.FreeAddress(), admin: mock.FreeAddress(), scheme: "http", client: &http.Client{Transport: transport, Timeout: patience}}
}

// startCaddy serves the given directives.
func startCaddy(t *testing.T, format string, args ...any) *instance {
	t.Helper()
	return newCaddy(t).start(format, args...)
}

// secure makes the main site speak TLS, and so HTTP/2 and HTTP/3.
func (c *instance) secure() *instance {
	c.scheme = "https"
	return c
}

func (c *instance) caddyfile(format string, args ...any) string {
	site := fmt.Sprintf(format, args...)
	if c.scheme == "https" {
		certificate, key := certificateFiles(c.t)
		site += "\ntls " + certificate + " " + key
	}
	return fmt.Sprintf("{\nadmin %s\npersist_config off\nauto_https off\ndefault_bind 127.0.0.1\n%s\n}\n:%s {\n%s\n}\n%s",
		c.admin, c.globals, portOf(c.address), site, c.sites)
}

func (c *instance) start(format string, args ...any) *instance {
	c.t.Helper()
	return c.run(c.caddyfile(format, args...))
}

func (c *instance) run(caddyfile string) *instance {
	c.t.Helper()
	c.cmd = command(c.t, "caddy", "run", "--config", writeFile(c.t, "Caddyfile", caddyfile))
	c.config, c.cmd.Env = caddyfile, append(c.cmd.Env, "XDG_DATA_HOME="+c.home)
	c.cmd.Env = append(c.cmd.Env, c.env...)
	if c.descriptors > 0 {
		c.cmd.Path, c.cmd.Args = "/bin/sh", append([]string{"sh", "-c", fmt.Sprintf(`ulimit -n %d && exec "$0" "$@"`, c.descriptors)}, c.cmd.Args...)
	}
	c.cmd.Stdout, c.cmd.Stderr = &c.log, &c.log
	check(c.cmd.Start())
	exited := make(chan struct{})
	c.exited = exited
	go func() {
		_ = c.cmd.Wait()
		close(exited)
	}()
	c.kill = func() {
		_ = c.cmd.Process.Kill()
		<-exited
	}
	c.t.Cleanup(func() {
		c.kill()
		output := c.log.String()
		crash := `DATA RACE|panic|fatal error`
		if c.pluginsPanic {
			crash = `DATA RACE|(?m)^panic:|fatal error`
		}
		if at := regexp.MustCompile(crash).FindStringIndex(output); at != nil {
			c.t.Errorf("Caddy reported:\n%.6000s", output[at[0]:])
		} else if c.t.Failed() {
			c.t.Logf("Caddy's log ends:\n%s", output[max(0, len(output)-2500):])
		}
	})
	eventually(c.t, "Caddy starts", func() bool {
		select {
		case <-exited:
			c.t.Fatal("Caddy exited")
		default:
		}
		return strings.Contains(c.log.String(), "serving initial configuration")
	})
	return c
}

// restart kills Caddy without warning, and returns a new process with the same config and data.
func (c *instance) restart() *instance {
	c.t.Helper()
	c.kill()
	next := newCaddy(c.t)
	next.address, next.admin, next.home, next.globals, next.sites = c.address, c.admin, c.home, c.globals, c.sites
	return next.run(c.config)
}

func (c *instance) terminate() { check(c.cmd.Process.Signal(syscall.SIGTERM)) }

func (c *instance) load(contentType, config string) reply {
	return c.askAdmin("POST", "/load", config, "Content-Type: "+contentType, "Cache-Control: must-revalidate")
}

// askAdmin tries again after a broken connection, since each load replaces the admin server in the background.
func (c *instance) askAdmin(method, path, body string, headers ...string) (r reply) {
	for range 20 {
		if r = c.fetch(method, "http://"+c.admin+path, body, append(headers, "Connection: close")...); r.err == nil {
			break
		}
	}
	return r
}

func (c *instance) reload(format string, args ...any) {
	c.t.Helper()
	c.config = c.caddyfile(format, args...)
	c.loadAndSettle("text/caddyfile", c.config)
}

func (c *instance) loadAndSettle(contentType, config string) {
	c.t.Helper()
	c.load(contentType, config).expect(c.t, 200)
	// Caddy stops the old server in the background, and that drops connections which have no request yet.
	eventually(c.t, "the old server has stopped listening", func() bool {
		return !slices.ContainsFunc(c.goroutines(), func(stack string) bool {
			return strings.Contains(stack, "caddyhttp.(*App).stop") && !strings.Contains(stack, "[select") &&
				(strings.Contains(stack, ".Shutdown(") || !strings.Contains(stack, "[sync.WaitGroup.Wait"))
		})
	})
	c.client.CloseIdleConnections()
}

func (c *instance) debug(profile string) string {
	return c.askAdmin("GET", "/debug/pprof/"+profile, "").body
}

func (c *instance) goroutines() []string { return strings.Split(c.debug("goroutine?debug=2"), "\n\n") }

// reply is a whole response, or as much as came before err.
type reply struct {
	status          int
	header, trailer http.Header
	body            string
	err             error
}

func (c *instance) url(path string) string { return c.scheme + "://" + c.address + path }

func (c *instance) get(path string, headers ...string) reply {
	return c.do("GET", path, "", headers...)
}

func (c *instance) do(method, path, body string, headers ...string) reply {
	return c.fetch(method, c.url(path), body, headers...)
}

func (c *instance) api(method, path string) reply {
	return c.askAdmin(method, "/resilient_proxy"+path, "")
}

func (c *instance) fetch(method, url, body string, headers ...string) reply {
	req := must(http.NewRequest(method, url, strings.NewReader(body)))
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		req.Header.Add(name, value)
	}
	req.Host, req.Close = req.Header.Get("Host"), req.Header.Get("Connection") == "close"
	return c.send(req)
}

func (c *instance) send(req *http.Request) reply {
	res, err := c.client.Do(req)
	if err != nil {
		return reply{err: err}
	}
	return replyOf(res)
}

func replyOf(res *http.Response) reply {
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	return reply{res.StatusCode, res.Header, res.Trailer, string(body), err}
}

// expect checks the status, and that the body has each text.
func (r reply) expect(t *testing.T, status int, texts ...string) reply {
	t.Helper()
	if r.err != nil || r.status != status {
		t.Fatalf("got %d %.300q (error %v, Proxy-Status %q), want %d", r.status, r.body, r.err, r.header.Get("Proxy-Status"), status)
	}
	contains(t, r.body, texts...)
	return r
}

// expectError checks that the reply is one of the proxy's own errors.
func (r reply) expectError(t *testing.T, status int, errorType string) {
	t.Helper()
	equal(t, "Proxy-Status", r.expect(t, status).header.Get("Proxy-Status"), "Caddy; error="+errorType)
}

// tally counts the bodies of n GETs, or their statuses if those are not 200.
func (c *instance) tally(n int, headers ...string) map[string]int {
	counts := make(map[string]int)
	for range n {
		if r := c.get("/", headers...); r.status == 200 {
			counts[r.body]++
		} else {
			counts[strconv.Itoa(r.status)]++
		}
	}
	return counts
}

// These types repeat the documented JSON, so that a renamed field fails a test.
type poolState struct {
	Name          string
	FailingOpen   bool `json:"failing_open"`
	Held, Refused int
	Overloaded    bool
	Queue         struct {
		Length     int
		WaitMillis int `json:"wait_ms"`
	}
	Failing bool
	Sites   []struct{ Address, Path string }
	Results struct {
		Served, Rescued, Failed, Left int
		RescuedBy                     map[string]int `json:"rescued_by"`
	}
	Switch struct {
		Backend, State, Reason string
		Share                  float64
	}
	Backends []struct {
		Name, State, Reason string
		Upstreams           []upstreamState
	}
}

type upstreamState struct {
	Address, State, Reason   string
	Since                    time.Time
	InFlight                 int `json:"in_flight"`
	Streams, Attempts, Limit int
	LastError                string `json:"last_error"`
}

func (c *instance) pools() (pools []poolState) {
	c.t.Helper()
	check(json.Unmarshal([]byte(c.api("GET", "/pools").expect(c.t, 200).body), &pools))
	return pools
}

func (p poolState) upstream(address string) upstreamState {
	for _, b := range p.Backends {
		for _, u := range b.Upstreams {
			if u.Address == address {
				return u
			}
		}
	}
	return upstreamState{State: "absent"}
}

func (c *instance) state(u *upstream) upstreamState { return c.pools()[0].upstream(u.address) }

func (c *instance) awaitState(u *upstream, state string) {
	c.t.Helper()
	eventually(c.t, u.name+" is "+state, func() bool { return c.state(u).State == state })
}

func (c *instance) awaitHeld(n int) {
	c.t.Helper()
	eventually(c.t, fmt.Sprint(n, " requests are held"), func() bool { return c.pools()[0].Held == n })
}

func (c *instance) awaitLog(text string) {
	c.t.Helper()
	eventually(c.t, "the log has "+text, func() bool { return strings.Contains(c.log.String(), text) })
}

// metric returns the sum of the samples whose names and labels match, or -1 if none does.
func (c *instance) metric(pattern string) float64 {
	text := c.askAdmin("GET", "/metrics", "").body
	samples, sum := regexp.MustCompile(`(?m)^`+pattern+`.* (\S+)$`).FindAllStringSubmatch(text, -1), 0.0
	for _, sample := range samples {
		sum += must(strconv.ParseFloat(sample[len(sample)-1], 64))
	}
	if samples == nil {
		return -1
	}
	return sum
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("timed out waiting until", what)
		}
	}
}

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(patience):
		t.Fatal("timed out waiting on a channel")
	}
	return value
}

func later(request func() reply) <-chan reply {
	done := make(chan reply, 1)
	go func() { done <- request() }()
	return done
}

// atOnce makes n requests side by side, and returns how many did not get a 200.
func atOnce(n int, request func() reply) (failed int) {
	replies := make([]<-chan reply, n)
	for i := range replies {
		replies[i] = later(request)
	}
	for _, done := range replies {
		if r := <-done; r.err != nil || r.status != 200 {
			failed++
		}
	}
	return failed
}

const stock, ours = "reverse_proxy", "resilient_proxy"

// onBoth runs a test of what stock gets right on stock, and on us.
func onBoth(t *testing.T, test func(t *testing.T, proxy string)) {
	t.Parallel()
	for _, proxy := range []string{stock, ours} {
		t.Run(proxy, func(t *testing.T) {
			t.Parallel()
			test(t, proxy)
		})
	}
}

// underLoad has four clients make one request after another while action runs, and returns how many they made.
func underLoad(t *testing.T, request func(n int) reply, action func()) (made int) {
	t.Helper()
	var mu sync.Mutex
	var clients sync.WaitGroup
	stopped := false
	for range 4 {
		clients.Go(func() {
			for {
				mu.Lock()
				made++
				n, done := made, stopped || made > 1_000_000
				mu.Unlock()
				if done {
					return
				}
				if r := request(n); r.err != nil || r.status != 200 {
					t.Errorf("request %d failed: %d %q %v", n, r.status, r.header.Get("Proxy-Status"), r.err)
					return
				}
			}
		})
	}
	defer clients.Wait()
	defer func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
	}()
	action()
	return
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %.500q, want %.500q", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func between[T int | float64 | time.Duration](t *testing.T, what string, got, least, most T) {
	t.Helper()
	if got < least || got > most {
		t.Errorf("%s: got %v, want %v to %v", what, got, least, most)
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%.2000q does not contain %q", text, part)
		}
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func writeFile(t *testing.T, name, content string) string {
	path := filepath.Join(t.TempDir(), name)
	check(os.WriteFile(path, []byte(content), 0o600))
	return path
}

// socketPath is short enough for a unix socket, which a test's own directory may not be.
func socketPath(t *testing.T) string {
	dir := must(os.MkdirTemp("", "rp")) //nolint:usetesting // as above
	t.Cleanup(func() { check(os.RemoveAll(dir)) })
	return filepath.Join(dir, "s")
}

func certificateFiles(t *testing.T) (certificate, key string) {
	certificate, key = mock.CertificatePEM()
	return writeFile(t, "certificate.pem", certificate), writeFile(t, "key.pem", key)
}

func trustMock() *tls.Config { return &tls.Config{RootCAs: mock.CertificatePool()} }

func portOf(address string) string { return address[strings.LastIndex(address, ":")+1:] }

// needs finds one of the programs. Without it the test is skipped, except in CI.
func needs(t *testing.T, programs ...string) string {
	t.Helper()
	for _, program := range programs {
		if path, err := exec.LookPath(program); err == nil {
			return path
		}
	}
	if os.Getenv("CI") != "" {
		t.Fatal("not installed:", programs[0])
	}
	t.Skip("not installed:", programs[0])
	return ""
}
