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

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
)

// Exit codes, beside 0 for success.
const (
	exitFailed   = 1
	exitTimedOut = 2
)

func init() {
	caddycmd.RegisterCommand(caddycmd.Command{
		Name:  "resilient-proxy",
		Usage: "status | failures | drain | resume | switch | page",
		Short: "Shows resilient_proxy's upstreams, and drains, resumes and switches them",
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
	status := add("status [<pool>]", "Shows what clients got, and each upstream's state", cobra.MaximumNArgs(1), session.status)
	failures := add("failures [<pool>]", "Lists the last 100 requests that failed", cobra.MaximumNArgs(1), session.failures)
	drain := add("drain <upstream> | --pool <pool> --backend <backend>", "Stops new requests to an upstream or a backend", cobra.MaximumNArgs(1), session.drain)
	resume := add("resume <upstream> | --pool <pool> --backend <backend>", "Undoes a drain", cobra.MaximumNArgs(1), session.resume)
	for _, cmd := range []*cobra.Command{drain, resume} {
		cmd.Flags().String("backend", "", "A whole backend of the pool, in place of an upstream")
	}
	switcher := add("switch <pool> <backend> | <pool> --reset", "Moves traffic to a backend, once its checks pass", cobra.RangeArgs(1, 2), session.switchPool)
	switcher.Flags().Duration("over", 0, "Move it in steps over this time, and go back if the backend does worse")
	switcher.Flags().Duration("wait", defaultSwitchWait, "Wait up to this long for its checks, and again for the old backend's requests")
	switcher.Flags().Bool("reset", false, "Go back to the config's weights")
	switcher.Flags().Bool("json", false, "Print JSON")
	for _, cmd := range []*cobra.Command{status, failures, drain, resume} {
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
		err = printTable(os.Stdout, pools)
	}
	return exitCode(err), err
}

func (s session) failures() (int, error) {
	path := "/failures"
	if pool := cmp.Or(s.Arg(0), s.String("pool")); pool != "" {
		path = "/pools/" + url.PathEscape(pool) + path
	}
	var failures []history.Failure
	raw, err := s.call(http.MethodGet, path)
	switch {
	case err != nil:
	case s.Bool("json"):
		_, err = os.Stdout.Write(raw)
	default:
		if err = json.Unmarshal(raw, &failures); err == nil {
			err = printFailures(os.Stdout, failures)
		}
	}
	return exitCode(err), err
}

func exitCode(err error) int {
	if err != nil {
		return exitFailed
	}
	return caddy.ExitCodeSuccess
}
