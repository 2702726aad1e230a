package resilientproxy

import (
	"errors"
	"fmt"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

func (p *parser) parseAdaptiveLimit(l line) error {
	head, body := splitBlock(caddyfile.NewDispenser(l))
	args, err := head.args(0, 1, "[<max wait>]")
	if err != nil {
		return err
	}
	if err := parseDurations(args, &made(&p.AdaptiveLimit).MaxWait); err != nil {
		return head.wrap(err)
	}
	for _, l := range body {
		l = l.normalized()
		p.seen[l.name()] = l
		switch l.name() {
		case "fair_by":
			err = p.parseFairBy(l)
		case "critical":
			err = p.parseCritical(l)
		default:
			err = l.wrap(fmt.Errorf("adaptive_limit: expected fair_by or critical, got %q", l.name()))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *parser) parseFairBy(l line) error {
	args, err := l.args(1, 1, "<placeholder>")
	switch {
	case err != nil:
		return err
	case p.AdaptiveLimit.FairBy != "":
		return l.wrap(errors.New("fair_by is repeated: expected it once"))
	}
	p.AdaptiveLimit.FairBy = args[0]
	return nil
}

func (p *parser) parseCritical(l line) error {
	if len(l) > 1 && (strings.HasPrefix(l[1].Text, "@") || strings.HasPrefix(l[1].Text, "/")) {
		return l.wrap(fmt.Errorf("expected a matcher's type and its values, such as critical path /checkout*, got %s", l[1].Text))
	}
	d := caddyfile.NewDispenser(l)
	d.Next()
	set, err := caddyhttp.ParseCaddyfileNestedMatcherSet(d)
	if err != nil {
		return fmt.Errorf("critical: %w", err)
	}
	p.AdaptiveLimit.CriticalRaw = append(p.AdaptiveLimit.CriticalRaw, set)
	return nil
}
