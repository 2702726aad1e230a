// Command bench measures resilient_proxy beside stock Caddy and other proxies.
// It needs Linux, two idle cores, wrk and nginx. All of its traffic is on loopback.
//
//	go run ./bench [-only regexp] [-rounds n] [-seconds n] [-charts dir] [speed|features|faults|servers|overload|steering|scale|memory|limits ...]
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
)

// The proxy has one core to itself. The load, the upstreams and this program share the other.
const proxyCore, loadCore, bothCores = "0", "1", "0,1"

var (
	only       = flag.String("only", "", "run only the cases whose names match this regexp")
	rounds     = flag.Int("rounds", 5, "interleaved rounds of each case; the median is reported")
	seconds    = flag.Int("seconds", 2, "length of each round")
	charts     = flag.String("charts", "", "draw SVG charts into this directory")
	failureLog = flag.String("failures", "", "write each failed request of the faults or servers suite to this file")
	profile    = flag.String("profile", "", "write our CPU profile for each speed case into this directory")
	baseline   = flag.String("baseline", "", "a Caddy with an earlier build of the plugin, to compare with in place of the other proxies")
	caddy      = flag.String("caddy", "", "a Caddy with the plugin built in, instead of building one")
)

var suites = map[string]func(){
	"speed": speed, "features": features, "faults": faults, "servers": servers, "overload": overload, "steering": steering, "scale": scale, "memory": memory, "limits": limits,
}

var workDir string

func main() {
	flag.Parse()
	log.SetOutput(io.Discard) // the upstreams' servers would report every fault that they are told to have
	names := flag.Args()
	if slices.Equal(names, []string{grpcRole}) {
		serveGRPC()
		return
	}
	if len(names) == 0 {
		names = []string{"speed"}
	}
	for _, name := range names {
		if suites[name] == nil {
			check(fmt.Errorf("unknown suite %q: expected speed, features, faults, servers, overload, steering, scale, memory or limits", name))
		}
	}
	if *caddy == "" {
		os.Exit(buildAndPin())
	}
	workDir = must(os.MkdirTemp("", "bench"))
	check(os.Chmod(workDir, 0o755))
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt, syscall.SIGTERM)
	go func() { check(errors.New((<-interrupted).String())) }()
	for _, name := range names {
		fmt.Printf("\n## %s\n\n", name)
		suites[name]()
		stopAll()
	}
	check(os.RemoveAll(workDir))
}

// buildAndPin builds Caddy with every core, then runs this program again on one.
func buildAndPin() int {
	dir := must(os.MkdirTemp("", "bench"))
	defer os.RemoveAll(dir)
	binary := filepath.Join(dir, "caddy")
	for _, args := range [][]string{
		{"go", "build", "-o", binary, "github.com/caddyresilientproxy/caddy-resilient-proxy/cmd/caddy"},
		slices.Concat([]string{"taskset", "-c", loadCore, must(os.Executable()), "-caddy", binary}, os.Args[1:]),
	} {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if err := cmd.Run(); err != nil {
			fmt.Fprintln(os.Stderr, "bench:", err)
			return 1
		}
	}
	return 0
}

func wanted(name string) bool { return must(regexp.MatchString(*only, name)) }

func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		stopAll()
		_ = os.RemoveAll(workDir)
		os.Exit(1)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)-1)+0.5)]
}

func median(values []float64) float64 { return quantile(values, 0.5) }

func printHeading(cells ...string) {
	printRow(cells...)
	fmt.Println(strings.Repeat("|---", len(cells)) + "|")
}

func printRow(cells ...string) { fmt.Println("| " + strings.Join(cells, " | ") + " |") }
