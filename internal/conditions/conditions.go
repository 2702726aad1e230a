// Package conditions says which failures call for a retry, and which requests may have one: retry_on and lb_retry_match.
package conditions

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

// Set is a parsed retry_on.
type Set struct {
	Explicit  bool // it is not the default
	classes   []outcome.Class
	statuses  [][2]int // inclusive ranges
	grpc      bool
	responses []caddyhttp.ResponseMatcher
}

// Check reports whether word is a condition of retry_on.
func Check(word string) error { return new(Set).add(word) }

// Parse reads retry_on.
func Parse(words []string, responses []caddyhttp.ResponseMatcher) (Set, error) {
	if len(words) == 0 && len(responses) == 0 {
		return Set{classes: outcome.UpstreamFaults}, nil
	}
	c := Set{Explicit: true, responses: responses}
	for _, word := range words {
		if err := c.add(word); err != nil {
			return c, err
		}
	}
	return c, nil
}

func (c *Set) add(word string) error {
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

// Names reports whether an explicit retry_on names the response.
func (c *Set) Names(res *http.Response) bool {
	if c.grpc && GRPCUnavailable(res) {
		return true
	}
	for _, r := range c.statuses {
		if r[0] <= res.StatusCode && res.StatusCode <= r[1] {
			return true
		}
	}
	return slices.ContainsFunc(c.responses, func(m caddyhttp.ResponseMatcher) bool { return m.Match(res.StatusCode, res.Header) })
}

// GRPCUnavailable reports whether the response is gRPC's status 14.
func GRPCUnavailable(res *http.Response) bool {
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

// ResponseSets picks the sets of lb_retry_match that stock tries on each response:
// those with an expression that reads it, or whose placeholder is only known later.
func ResponseSets(sets caddyhttp.MatcherSets) caddyhttp.MatcherSets {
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

// Matches reports whether any set does. One that cannot be evaluated,
// as when it reads a response that never came, does not.
func Matches(sets caddyhttp.MatcherSets, req *http.Request) bool {
	return slices.ContainsFunc(sets, func(set caddyhttp.MatcherSet) bool {
		match, err := set.MatchWithError(req)
		return match && err == nil
	})
}

// MayMatch is Matches before there is a response, which an expression may need.
func MayMatch(sets caddyhttp.MatcherSets, req *http.Request) bool {
	return slices.ContainsFunc(sets, func(set caddyhttp.MatcherSet) bool { return len(expressions(set)) > 0 }) || Matches(sets, req)
}

// Has reports whether the set has that class of error.
func (c *Set) Has(class outcome.Class) bool { return slices.Contains(c.classes, class) }
