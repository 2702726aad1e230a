package admin

import (
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// page serves the status page and its data, and nothing else of the admin API.
// That API refuses an address typed into a browser, because it comes with no Origin.
func (s session) page() (int, error) {
	if _, err := s.call(http.MethodGet, "/pools"); err != nil {
		return exitFailed, err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort("127.0.0.1", strconv.Itoa(s.Int("port"))))
	if err != nil {
		return exitFailed, err
	}
	mux := http.NewServeMux()
	for _, host := range []string{"127.0.0.1", "localhost"} { // not a name that some site has pointed here
		mux.HandleFunc("GET "+host+"/{$}", func(w http.ResponseWriter, r *http.Request) { _ = servePage(w, r) })
		mux.HandleFunc("GET "+host+"/pools", s.relayPools)
	}
	fmt.Printf("The status page is at http://%s/ until you press Ctrl-C.\n", listener.Addr())
	server := http.Server{Handler: mux, ReadHeaderTimeout: time.Minute}
	return exitFailed, server.Serve(listener)
}

func (s session) relayPools(w http.ResponseWriter, _ *http.Request) {
	pools, err := s.call(http.MethodGet, "/pools")
	if err != nil {
		http.Error(w, outcome.Brief(err), http.StatusBadGateway)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(pools)
}
