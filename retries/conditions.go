package retries

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// conditions is a parsed retry_on.
type conditions struct {
	explicit  bool
	classes   []outcome.Class
	statuses  [][2]int // inclusive ranges
	grpc      bool
	responses []caddyhttp.ResponseMatcher
}

// CheckCondition reports whether word is a condition of retry_on.
func CheckCondition(word string) error { return new(conditions).add(word) }

func parseConditions(words []string, responses []caddyhttp.ResponseMatcher) (conditions, error) {
	if len(words) == 0 && len(responses) == 0 {
		return conditions{classes: outcome.UpstreamFaults}, nil
	}
	c := conditions{explicit: true, responses: responses}
	for _, word := range words {
		if err := c.add(word); err != nil {
			return c, err
		}
	}
	return c, nil
}

func (c *conditions) add(word string) error {
	switch lower := strings.ToLower(word); {
	case lower == "errors":
		c.classes = append(c.classes, outcome.UpstreamFaults...)
	case lower == "grpc_unavailable":
		c.grpc = true
	case slices.Contains(outcome.UpstreamFaults, outcome.Class(lower)):
		c.classes = append(c.classes, outcome.Class(lower))
	default:
		from, to, isRange := strings.Cut(lower, "-")
		if class, isClass := strings.CutSuffix(lower, "xx"); isClass {
			from, to = class+"00", class+"99"
		} else if !isRange {
			to = from
		}
		low, _ := strconv.Atoi(from)
		high, _ := strconv.Atoi(to)
		if low < 200 || high < low || high > 599 {
			return fmt.Errorf("retry_on: expected connect, tls, empty_response, bad_response, cut_response, timeout, errors, grpc_unavailable, "+
				"a status from 200 to 599 (such as 503, 5xx or 500-504) or a @matcher, got %q", word)
		}
		c.statuses = append(c.statuses, [2]int{low, high})
	}
	return nil
}

// name reports whether an explicit retry_on names the response.
func (c *conditions) name(res *http.Response) bool {
	if c.grpc && grpcUnavailable(res) {
		return true
	}
	for _, r := range c.statuses {
		if r[0] <= res.StatusCode && res.StatusCode <= r[1] {
			return true
		}
	}
	return slices.ContainsFunc(c.responses, func(m caddyhttp.ResponseMatcher) bool { return m.Match(res.StatusCode, res.Header) })
}

func grpcUnavailable(res *http.Response) bool {
	status := res.Header["Grpc-Status"]
	return len(status) > 0 && status[0] == "14"
}

// IsSafe reports whether a request with that method may be repeated without consent.
func IsSafe(method string) bool {
	switch method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, "QUERY":
		return true
	}
	return false
}

// responseSets picks the sets of lb_retry_match that stock tries on each response:
// those with an expression that reads it, or whose placeholder is only known later.
func responseSets(sets caddyhttp.MatcherSets) caddyhttp.MatcherSets {
	readsResponse := func(placeholder string) bool {
		name, _ := strings.CutPrefix(placeholder, "http.reverse_proxy.")
		return placeholder == "" || name != placeholder && (strings.HasPrefix(name, "header.") ||
			slices.Contains([]string{"status_code", "status_text", "upstream.latency", "upstream.latency_ms"}, name))
	}
	return slices.DeleteFunc(slices.Clone(sets), func(set caddyhttp.MatcherSet) bool {
		return !slices.ContainsFunc(expressions(set), func(e *caddyhttp.MatchExpression) bool {
			return slices.ContainsFunc(e.Placeholders(), readsResponse)
		})
	})
}

func expressions(set caddyhttp.MatcherSet) (found []*caddyhttp.MatchExpression) {
	for _, matcher := range set {
		if e, ok := matcher.(*caddyhttp.MatchExpression); ok {
			found = append(found, e)
		}
	}
	return found
}

// matches reports whether any set does. One that cannot be evaluated,
// as when it reads a response that never came, does not.
func matches(sets caddyhttp.MatcherSets, req *http.Request) bool {
	return slices.ContainsFunc(sets, func(set caddyhttp.MatcherSet) bool {
		match, err := set.MatchWithError(req)
		return match && err == nil
	})
}

// mayConsent reports whether req could turn out to be repeatable once sent.
func (p *Policy) mayConsent(req *http.Request) bool {
	if p.MaxRetries != nil && *p.MaxRetries == 0 {
		return false
	}
	if len(p.Match) == 0 {
		return IsSafe(req.Method)
	}
	return slices.ContainsFunc(p.Match, func(set caddyhttp.MatcherSet) bool { return len(expressions(set)) > 0 }) || matches(p.Match, req)
}

func (p *Policy) retriesOn(class outcome.Class) bool {
	return slices.Contains(p.conditions.classes, class)
}
