package resilientproxy

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"

	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
)

func init() {
	httpcaddyfile.RegisterGlobalOption(appName, parseGlobalOption)
}

// parseGlobalOption parses:
//
//	resilient_proxy {
//	    fleet <name>
//	}
func parseGlobalOption(d *caddyfile.Dispenser, earlier any) (any, error) {
	head, body := splitBlock(d)
	if earlier != nil || len(head) > 1 || len(body) != 1 || body[0].normalized().name() != "fleet" {
		return nil, head.wrap(errors.New("expected this global option once, as a block with one line: fleet <name>"))
	}
	args, err := body[0].args(1, 1, "<name>")
	if err != nil {
		return nil, err
	}
	if err := checkFleet(cmp.Or(args[0], " ")); err != nil {
		return nil, body[0].wrap(err)
	}
	return httpcaddyfile.App{Name: appName, Value: caddyconfig.JSON(&App{Fleet: args[0]}, nil)}, nil
}

// A fleet's name is part of a storage key.
var fleetName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$`)

func checkFleet(name string) error {
	if name != "" && !fleetName.MatchString(name) {
		return fmt.Errorf("fleet: expected a name of up to 64 letters, digits, dots, dashes and underscores, got %q", name)
	}
	return nil
}
