package admin

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
)

// Exit codes, beside 0 for success.
const (
	exitFailed   = 1
	exitTimedOut = 2
)

const progressPollInterval = 100 * time.Millisecond

func init() {
	caddycmd.RegisterCommand(caddycmd.Command{
		Name:  "resilient-proxy",
		Usage: "status | drain | resume | page",
		Short: "Shows resilient_proxy's upstreams, and drains and resumes them",
		Long: `Works on a running Caddy, through its admin API.

The exit code is 0 on success, 2 if --wait ran out, and 1 for any other failure.`,
		CobraFunc: addCommands,
	})
}

func addCommands(parent *cobra.Command) {
	// Without these, a mistyped subcommand would print the help and exit with 0.
	parent.Args = cobra.NoArgs
	parent.RunE = func(cmd *cobra.Command, _ []string) error { return cmd.Help() }
	flags := parent.PersistentFlags()
	flags.String("address", "", "The admin API's address, if not the default")
	flags.StringP("config", "c", "", "A config file to read the admin API's address from")
	flags.StringP("adapter", "a", "", "The config file's adapter")

	add := func(use, short string, args cobra.PositionalArgs, run func(session) (int, error)) *cobra.Command {
		cmd := &cobra.Command{Use: use, Short: short, Args: args, RunE: caddycmd.WrapCommandFuncForCobra(func(f caddycmd.Flags) (int, error) {
			address, err := caddycmd.DetermineAdminAPIAddress(f.String("address"), nil, f.String("config"), f.String("adapter"))
			if err != nil {
				return exitFailed, err
			}
			return run(session{Flags: f, address: address})
		})}
		parent.AddCommand(cmd)
		return cmd
	}
	status := add("status [<pool>]", "Shows each upstream's state", cobra.MaximumNArgs(1), session.status)
	drain := add("drain <upstream>", "Stops new requests to an upstream", cobra.ExactArgs(1), session.drain)
	resume := add("resume <upstream>", "Undoes a drain", cobra.ExactArgs(1), session.resume)
	for _, cmd := range []*cobra.Command{status, drain, resume} {
		cmd.Flags().String("pool", "", "Only this pool")
		cmd.Flags().Bool("json", false, "Print JSON")
	}
	drain.Flags().Duration("wait", 0, "Wait up to this long for its requests and streams to end")
	resume.Flags().Duration("wait", 0, "Keep it drained until its checks pass, for up to this long")
	page := add("page", "Serves the status page to a browser on this machine", cobra.NoArgs, session.page)
	page.Flags().Int("port", 0, "The loopback port to serve it on, if not any free one")
}

// session is one run of a subcommand.
type session struct {
	caddycmd.Flags
	address string
}

func (s session) call(method, path string) ([]byte, error) {
	res, err := caddycmd.AdminAPIRequest(s.address, method, root+path, nil, nil)
	if err != nil {
		return nil, err
	}
	defer res.Body.Close()
	return io.ReadAll(res.Body)
}

// pools fetches the named pool, or all for "".
func (s session) pools(name string) (pools []Status, raw []byte, err error) {
	if name == "" {
		raw, err = s.call(http.MethodGet, "/pools")
	} else {
		raw, err = s.call(http.MethodGet, "/pools/"+url.PathEscape(name))
		raw = fmt.Appendf(nil, "[%s]\n", bytes.TrimSpace(raw))
	}
	if err == nil {
		err = json.Unmarshal(raw, &pools)
	}
	return pools, raw, err
}

func (s session) status() (int, error) {
	pools, raw, err := s.pools(cmp.Or(s.Arg(0), s.String("pool")))
	switch {
	case err != nil:
	case s.Bool("json"):
		_, err = os.Stdout.Write(raw)
	default:
		err = printTable(os.Stdout, pools, time.Now())
	}
	return exitCode(err), err
}

func exitCode(err error) int {
	if err != nil {
		return exitFailed
	}
	return caddy.ExitCodeSuccess
}

// act calls an endpoint for the command's upstream.
func (s session) act(method, action, query string) (status drainStatus, timedOut bool, err error) {
	path := "/" + action + "?upstream=" + url.QueryEscape(s.Arg(0)) + query
	if pool := s.String("pool"); pool != "" {
		path = "/pools/" + url.PathEscape(pool) + path
	}
	raw, err := s.call(method, path)
	if err == nil {
		return status, false, json.Unmarshal(raw, &status)
	}
	_, body, timedOut := strings.Cut(err.Error(), "HTTP 504: ") // Caddy's client keeps the response only as text
	if timedOut && json.Unmarshal([]byte(body), &status) == nil {
		err = fmt.Errorf("%s: %s", status.Upstream, status.Error)
	}
	return status, timedOut, err
}

func (s session) resume() (int, error) {
	var query string
	if s.Changed("wait") {
		query = "&wait=" + url.QueryEscape(s.Duration("wait").String())
	}
	status, timedOut, err := s.act(http.MethodPost, "resume", query)
	if timedOut {
		return exitTimedOut, err
	} else if err == nil {
		err = s.report(status, "resumed")
	}
	return exitCode(err), err
}

func (s session) drain() (int, error) {
	status, _, err := s.act(http.MethodPost, "drain", "")
	wait := s.Duration("wait")
	deadline, shown := time.Now().Add(wait), hosts.Work{}
	for err == nil && status.Drained && !status.Idle() && time.Now().Before(deadline) {
		if status.Work != shown {
			shown = status.Work
			fmt.Fprintf(os.Stderr, "%s: waiting for %s\n", status.Upstream, describeWork(shown))
		}
		time.Sleep(progressPollInterval)
		status, _, err = s.act(http.MethodGet, "work", "")
	}
	switch {
	case err != nil:
		return exitFailed, err
	case !status.Drained:
		return exitFailed, fmt.Errorf("%s was resumed while draining", status.Upstream)
	case status.Idle():
		err = s.report(status, "drained")
	default:
		err = s.report(status, "draining, with "+describeWork(status.Work))
		if err == nil && s.Changed("wait") {
			return exitTimedOut, fmt.Errorf("%s is still draining after %v", status.Upstream, wait)
		}
	}
	return exitCode(err), err
}

func (s session) report(status drainStatus, state string) error {
	if s.Bool("json") {
		return json.NewEncoder(os.Stdout).Encode(status)
	}
	_, err := fmt.Printf("%s: %s\n", status.Upstream, state)
	return err
}

func describeWork(w hosts.Work) string {
	return fmt.Sprintf("%d in flight and %d streaming", w.InFlight, w.Streams)
}
