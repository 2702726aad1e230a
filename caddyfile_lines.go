package resilientproxy

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
)

const maxCount = math.MaxInt32

// line is a directive or a subdirective, with its block if it has one.
type line []caddyfile.Token

func splitBlock(d *caddyfile.Dispenser) (head line, body []line) {
	d.Next()
	head = append(line{d.Token()}, d.RemainingArgsAsTokens()...)
	for d.NextBlock(0) {
		body = append(body, line(d.NextSegment()))
	}
	return head, body
}

// joinBlock undoes splitBlock. The tokens keep their places, so errors name the right line.
func joinBlock(head line, body []line) *caddyfile.Dispenser {
	opening, closing := head[0], head[0]
	opening.Text, closing.Text, closing.Line = "{", "}", maxCount
	return caddyfile.NewDispenser(slices.Concat(head, line{opening}, slices.Concat(body...), line{closing}))
}

func (l line) name() string { return l[0].Text }

func named(name string, lines []line) []line {
	return slices.DeleteFunc(slices.Clone(lines), func(l line) bool { return l.name() != name })
}

func (l line) renamed(name string) line {
	l = slices.Clone(l)
	l[0].Text = name
	return l.normalized()
}

// normalized gives keywords one letter case and lists one separator.
func (l line) normalized() line {
	l = slices.Clone(l)
	lower := func(tokens line) {
		for i := range tokens {
			tokens[i].Text = strings.ToLower(tokens[i].Text)
		}
	}
	if strings.HasPrefix(l.name(), "@") {
		return l.withStatusLists()
	}
	lower(l[:1])
	switch l.name() {
	case "lb_policy", "transport", "dynamic":
		lower(l[:min(2, len(l))])
	case "health_status", "unhealthy_status":
		lower(l)
		return l.withoutCommas()
	case "to", "backup", "trusted_proxies", "retry_on", "failover":
		return l.withoutCommas()
	}
	return l
}

// withStatusLists normalizes the "status" lines of a response matcher.
func (l line) withStatusLists() (normal line) {
	inList := false
	for i, token := range l {
		starts := i > 0 && (i == 1 || token.Line != l[i-1].Line)
		inList = starts && strings.EqualFold(token.Text, "status") || !starts && inList
		if inList {
			token.Text = strings.ToLower(token.Text)
			normal = append(normal, line{token}.withoutCommas()...)
		} else {
			normal = append(normal, token)
		}
	}
	return normal
}

func (l line) withoutCommas() (split line) {
	for _, token := range l {
		parts := strings.Split(token.Text, ",")
		if strings.HasPrefix(token.Text, "unix") || strings.Contains(token.Text, "{") { // these may have their own
			parts = []string{strings.TrimSuffix(token.Text, ",")}
		}
		for _, part := range parts {
			token.Text = strings.TrimSpace(part)
			if token.Text != "" {
				split = append(split, token)
			}
		}
	}
	return split
}

// wrap adds the file and the line to err, unless that is nil.
func (l line) wrap(err error) error {
	if err == nil {
		return nil
	}
	d := caddyfile.NewDispenser(l)
	d.Next()
	if strings.HasPrefix(err.Error(), "expected") {
		err = fmt.Errorf("%s: %w", l.name(), err)
	}
	return d.WrapErr(err)
}

// args returns the arguments of a line that takes no block.
func (l line) args(least, most int, usage string) ([]string, error) {
	d := caddyfile.NewDispenser(l)
	d.Next()
	args := d.RemainingArgs()
	if len(args) < least || len(args) > most || d.Next() {
		return nil, l.wrap(fmt.Errorf("expected %s", strings.TrimSpace(l.name()+" "+usage)))
	}
	return args, nil
}

func (l line) integer(most int) (int, error) {
	args, err := l.args(1, 1, "<n>")
	if err != nil {
		return 0, err
	}
	n, err := parseInteger(args[0], most)
	return n, l.wrap(err)
}

func parseInteger(text string, most int) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n < 0 || n > most {
		return 0, fmt.Errorf("expected a whole number from 0 to %d, got %q", most, text)
	}
	return n, nil
}
