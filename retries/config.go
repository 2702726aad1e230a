package retries

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/conditions"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/replay"
)

const (
	defaultBackoffBase = 25 * time.Millisecond
	defaultBackoffMax  = time.Second
	defaultBuffer      = 1 << 20

	defaultBudgetPercent   = 20
	defaultBudgetPerSecond = 10
)

// Config says which attempts are retried, and at what cost.
type Config struct {
	// The failures to retry: "connect", "tls", "empty_response", "bad_response", "cut_response",
	// "timeout", "errors" (all of those), "grpc_unavailable", and statuses such as
	// "503", "5xx" and "500-504". A request that was not sent is always retried.
	// Default: "errors", and 502 and 503 for a safe method on an untried upstream
	On []string `json:"on,omitempty"`

	// Responses to retry, beside those in "on". Either replaces the default.
	OnResponse []caddyhttp.ResponseMatcher `json:"on_response,omitempty"`

	// The first wait before returning to an upstream. Each later one doubles. Default: 25ms
	BackoffBase caddy.Duration `json:"backoff_base,omitempty"`

	// The longest such wait, and the longest Retry-After to honour. Default: 1s
	BackoffMax caddy.Duration `json:"backoff_max,omitempty"`

	// How much load repeats and hedges may add.
	Budget *Budget `json:"budget,omitempty"`

	// The largest request body to record for a replay, in bytes.
	// Default: 1 MiB, or request_buffers if that is larger
	Buffer *int64 `json:"buffer,omitempty"`

	// The hard limit on all attempts and waits, up to the response header. Default: none
	Timeout caddy.Duration `json:"timeout,omitempty"`

	// Send a slow, safe request without a body to a second upstream too.
	Hedge *Hedge `json:"hedge,omitempty"`
}

// Budget limits repeats of sent requests, and hedges.
type Budget struct {
	// The share of the last 10 seconds' requests that they may add. Default: 20
	Percent *float64 `json:"percent,omitempty"`
	// How many a second they may add on top of that. Default: 10
	PerSecond *float64 `json:"per_second,omitempty"`
	// Have no limit.
	Disabled bool `json:"disabled,omitempty"`
}

// Hedge turns hedging on.
type Hedge struct {
	// How long to wait for the first response header. Default: follow the route's recent latency
	Delay caddy.Duration `json:"delay,omitempty"`
}

// Validate checks the options, each alone and all together. A nil *Config is valid.
func (c *Config) Validate() error {
	if c == nil {
		return nil
	}
	if _, err := conditions.Parse(c.On, nil); err != nil {
		return err
	}
	percent, perSecond := c.Budget.limits()
	switch base, longest := c.backoff(); {
	case c.BackoffBase < 0 || c.BackoffMax < 0 || c.Timeout < 0 || c.Hedge != nil && c.Hedge.Delay < 0:
		return errors.New("retry_backoff, retry_timeout and hedge: expected a positive duration")
	case longest < base:
		return fmt.Errorf("retry_backoff: expected a max of at least the base, %v, got %v", base, longest)
	case !(percent >= 0 && percent <= 100):
		return fmt.Errorf("retry_budget: expected a percentage from 0 to 100, got %v", percent)
	case !(perSecond >= 0):
		return fmt.Errorf("retry_budget: expected 0 or more a second, got %v", perSecond)
	case c.Budget != nil && c.Budget.Disabled && (c.Budget.Percent != nil || c.Budget.PerSecond != nil):
		return errors.New("retry_budget: expected limits or disabled, not both")
	case c.Buffer != nil && (*c.Buffer < 0 || *c.Buffer > replay.MaxRecorded):
		return fmt.Errorf("retry_buffer: expected a size from 0 to 256MiB, got %d bytes", *c.Buffer)
	}
	return nil
}

func (b *Budget) limits() (percent, perSecond float64) {
	b = cmp.Or(b, new(Budget))
	return *cmp.Or(b.Percent, new(float64(defaultBudgetPercent))), *cmp.Or(b.PerSecond, new(float64(defaultBudgetPerSecond)))
}

func (c *Config) backoff() (base, longest time.Duration) {
	base = cmp.Or(time.Duration(c.BackoffBase), defaultBackoffBase)
	return base, cmp.Or(time.Duration(c.BackoffMax), max(base, defaultBackoffMax))
}

// Policy is a Config with the other options that bear on retries.
type Policy struct {
	Config

	MaxRetries     *int // nil if unset
	TryDuration    time.Duration
	TryInterval    time.Duration
	Match          caddyhttp.MatcherSets
	RequestBuffers int64
	Pinning        bool // the lb_policy is
	ReadyHeader    bool
	IgnoreHeader   map[string]bool // the backends that do not have ReadyHeader
	CanRace        bool            // the transport can connect without sending
	CanHedge       bool            // the transport can take a request back

	conditions         conditions.Set
	responseMatch      caddyhttp.MatcherSets // those of Match that read the response
	percent, perSecond float64
	bufferLimit        int64
}

// Provision derives what the attempt loop needs. The Config must be valid.
func (p *Policy) Provision() (err error) {
	p.responseMatch = conditions.ResponseSets(p.Match)
	p.percent, p.perSecond = p.Budget.limits()
	if p.Budget != nil && p.Budget.Disabled {
		p.perSecond = math.Inf(1)
	}
	p.bufferLimit = max(defaultBuffer, p.RequestBuffers)
	switch {
	case p.Buffer != nil:
		p.bufferLimit = *p.Buffer
	case p.RequestBuffers < 0:
		p.bufferLimit = math.MaxInt64 / 2
	}
	p.conditions, err = conditions.Parse(p.On, p.OnResponse)
	return err
}

// maxWait is how long a request with nowhere to go waits.
func (p *Policy) maxWait() time.Duration {
	if p.TryDuration == 0 && p.MaxRetries != nil {
		return time.Duration(min(float64(*p.MaxRetries)*float64(p.TryInterval), math.MaxInt64/2))
	}
	return p.TryDuration
}

// backoff doubles base n times, and stretches it by up to half again with jitter, from 0 to 1.
// Near longest it starts lower, so that the waits there are not all equal.
func backoff(base, longest time.Duration, n int, jitter float64) time.Duration {
	least := max(min(math.Ldexp(float64(base), min(n, 64)), float64(longest)/1.5), float64(base))
	return min(time.Duration(least*(1+jitter/2)), longest)
}

// NewBody takes over the client's body, as replay.NewBody does.
func (p *Policy) NewBody(client *http.Request, size int64, spare *[]byte) *replay.Body {
	return replay.NewBody(client, size, p.bufferLimit, spare)
}

// mayConsent reports whether req could turn out to be repeatable once sent.
func (p *Policy) mayConsent(req *http.Request) bool {
	if p.MaxRetries != nil && *p.MaxRetries == 0 {
		return false
	}
	if len(p.Match) == 0 {
		return conditions.IsSafe(req.Method)
	}
	return conditions.MayMatch(p.Match, req)
}

func (p *Policy) retriesOn(class outcome.Class) bool {
	return p.conditions.Has(class)
}
