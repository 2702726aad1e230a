package resilientproxy

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/dustin/go-humanize"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/healthcheck"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// option is one of our subdirectives that takes only arguments.
type option struct {
	usage       string
	least, most int
	repeats     bool
	parse       func(p *parser, args []string) error
}

var options = map[string]option{
	"name": {"<pool>", 1, 1, false, func(p *parser, args []string) error {
		p.Name = args[0]
		return nil
	}},
	"failover": {"[unavailable] [invalid]", 0, 2, false, (*parser).failover},
	"lb_retries": {"<n>", 1, 1, true, func(p *parser, args []string) error {
		n, err := parseInteger(args[0], maxCount)
		made(&p.LoadBalancing).Retries = &n
		return err
	}},
	"retry_on": {"<conditions...>", 1, maxCount, true, (*parser).retryOn},
	"retry_backoff": {"<base> [<max>]", 1, 2, false, func(p *parser, args []string) error {
		return parseDurations(args, &made(&p.Retry).BackoffBase, &made(&p.Retry).BackoffMax)
	}},
	"retry_budget": {"<percent> [<per second>] | off", 1, 2, false, (*parser).retryBudget},
	"retry_buffer": {"<size>", 1, 1, false, func(p *parser, args []string) error {
		size, err := humanize.ParseBytes(args[0])
		if err != nil || size > math.MaxInt64 || strings.Contains(args[0], ",") { // 1,5MiB would be read as 15
			return fmt.Errorf("expected a size such as 1MiB or 1.5MB, got %q", args[0])
		}
		made(&p.Retry).Buffer = new(int64(size))
		return nil
	}},
	"retry_timeout": {"<duration>", 1, 1, false, func(p *parser, args []string) error {
		return parseDurations(args, &made(&p.Retry).Timeout)
	}},
	"hold": {"<duration> | off", 1, 1, false, func(p *parser, args []string) error {
		made(&p.Hold)
		if strings.EqualFold(args[0], "off") {
			return nil
		}
		if parseDurations(args, p.Hold) != nil {
			return fmt.Errorf("expected off, or a positive duration with a unit, such as 30s, got %q", args[0])
		}
		return nil
	}},
	"hedge": {"[<delay>]", 0, 1, false, func(p *parser, args []string) error {
		return parseDurations(args, &made(&made(&p.Retry).Hedge).Delay)
	}},
	"health_check": {"connect | tls | http | grpc [<service>]", 1, 2, false, (*parser).healthCheck},
	"health_scheme": {"http | https", 1, 1, false, func(p *parser, args []string) (err error) {
		made(&made(&p.HealthChecks).Active).Scheme, err = parseKeyword(args[0], healthcheck.Schemes...)
		return err
	}},
	"ready_uri": {"<uri>", 1, 1, false, func(p *parser, args []string) error {
		made(&made(&p.HealthChecks).Readiness).URI = args[0]
		return nil
	}},
	"ready_interval": {"<duration>", 1, 1, false, func(p *parser, args []string) error {
		return parseDurations(args, &made(&made(&p.HealthChecks).Readiness).Interval)
	}},
	"ready_header": {"with no arguments", 0, 0, false, func(p *parser, _ []string) error {
		made(&made(&p.HealthChecks).Readiness).Header = true
		return nil
	}},
	"fail_open": {"[<percent>]", 0, 1, false, func(p *parser, args []string) (err error) {
		made(&p.FailOpen)
		if len(args) > 0 {
			p.FailOpen.Percent, err = parsePercent(args[0])
		}
		return err
	}},
	"outlier_ejection": {"off", 1, 1, false, func(p *parser, args []string) error {
		word, err := parseKeyword(args[0], "off", "on")
		p.OutlierEjection = new(word == "on")
		return err
	}},
	"slow_start": {"<duration>", 1, 1, false, func(p *parser, args []string) error {
		return parseDurations(args, &p.SlowStart)
	}},
	"max_requests": {"<n>", 1, 1, false, func(p *parser, args []string) (err error) {
		p.MaxRequests, err = parseInteger(args[0], maxCount)
		return err
	}},
	"error_status": {"<error type> <status>", 2, 2, true, (*parser).errorStatus},
}

func (p *parser) failover(args []string) error {
	failover := made(&p.Failover)
	failover.Unavailable, failover.Invalid = len(args) == 0, len(args) == 0
	for _, arg := range args {
		word, err := parseKeyword(arg, "unavailable", "invalid")
		if err != nil {
			return err
		}
		failover.Unavailable = failover.Unavailable || word == "unavailable"
		failover.Invalid = failover.Invalid || word == "invalid"
	}
	return nil
}

func (p *parser) retryOn(args []string) error {
	config := made(&p.Retry)
	for _, arg := range args {
		if matcher, ok := p.matchers[arg]; ok {
			config.OnResponse = append(config.OnResponse, matcher)
		} else if strings.HasPrefix(arg, "@") {
			return fmt.Errorf("expected a response matcher that this block defines, got %s", arg)
		} else if err := conditions.Check(arg); err != nil {
			return err
		} else {
			config.On = append(config.On, strings.ToLower(arg))
		}
	}
	return nil
}

func (p *parser) retryBudget(args []string) error {
	budget := made(&made(&p.Retry).Budget)
	budget.Disabled = len(args) == 1 && strings.EqualFold(args[0], "off")
	if budget.Disabled {
		return nil
	}
	percent, err := parsePercent(args[0])
	budget.Percent = &percent
	if err != nil || len(args) == 1 {
		return err
	}
	perSecond, err := strconv.ParseFloat(args[1], 64)
	budget.PerSecond = &perSecond
	if err != nil || math.IsInf(perSecond, 0) {
		return fmt.Errorf("expected a number of retries a second, got %q", args[1])
	}
	return nil
}

func (p *parser) healthCheck(args []string) (err error) {
	active := made(&made(&p.HealthChecks).Active)
	active.Type, err = parseKeyword(args[0], healthcheck.Types...)
	if err != nil || len(args) == 1 {
		return err
	}
	active.GRPCService = args[1]
	if active.Type != healthcheck.GRPC {
		return fmt.Errorf("expected nothing after %s (a path goes in health_uri), got %q", active.Type, args[1])
	}
	return nil
}

func (p *parser) errorStatus(args []string) error {
	errorType := outcome.Type(strings.ToLower(args[0]))
	status, err := strconv.Atoi(args[1])
	if err != nil {
		return fmt.Errorf("expected a status from 200 to 599, got %q", args[1])
	}
	if _, repeated := p.ErrorStatus[errorType]; repeated {
		return fmt.Errorf("expected one status for %s, got two", errorType)
	}
	if p.ErrorStatus == nil {
		p.ErrorStatus = make(map[outcome.Type]int)
	}
	p.ErrorStatus[errorType] = status
	return checkErrorStatus(errorType, status)
}

func parseKeyword(text string, choices ...string) (string, error) {
	if word := strings.ToLower(text); slices.Contains(choices, word) {
		return word, nil
	}
	return "", fmt.Errorf("expected %s, got %q", strings.Join(choices, " or "), text)
}

func parseDurations(args []string, into ...*caddy.Duration) error {
	for i, arg := range args {
		d, err := caddy.ParseDuration(strings.ToLower(arg))
		if err != nil || d <= 0 {
			return fmt.Errorf("expected a positive duration with a unit, such as 250ms or 5s, got %q", arg)
		}
		*into[i] = caddy.Duration(d)
	}
	return nil
}

func parsePercent(text string) (float64, error) {
	number, hasSign := strings.CutSuffix(text, "%")
	percent, err := strconv.ParseFloat(number, 64)
	if err != nil || !(percent >= 0 && percent <= 100) {
		return 0, fmt.Errorf("expected a percentage from 0 to 100, such as 50 or 50%%, got %q", text)
	}
	if !hasSign && percent > 0 && percent < 1 {
		return 0, fmt.Errorf("expected a percentage, and %s could mean two: write %g%% or %s%%", text, percent*100, text)
	}
	return percent, nil
}
