package placeholders

import (
	"context"
	"net/http"
	"reflect"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
)

// New returns the values of a request that has yet to Start.
func New(run *retries.Run, repl *caddy.Replacer) *Values { return &Values{run: run, repl: repl} }

// Start adds them to the replacer, and returns those of an earlier handler of the request, or nil.
// The first provider there wins, so a later one chains itself to it.
func (p *Values) Start(r *http.Request, now time.Time) (earlier *Values) {
	p.start, p.followsStock = now, transport.StockHasRun(r.Context())
	found, _ := p.repl.Get(placeholdersKey)
	earlier, ok := found.(*Values)
	if ok {
		earlier.successor = p
	} else {
		p.repl.Map(p.get)
	}
	return earlier
}

// End says that the handler is done.
func (p *Values) End() { p.duration = time.Since(p.start) }

// Detach lets go of the run, and of the response's header if its text is given, so that they can be recycled.
func (p *Values) Detach(rawHeader string) {
	p.run = nil
	if rawHeader != "" {
		p.header, p.rawHeader = nil, rawHeader
	}
}

// DescribeStart makes the upstream's placeholders describe an attempt that is about to start.
// Those of a response stay an earlier proxy's until the last attempt, so each sees what the first saw.
func (p *Values) DescribeStart(a *retries.Attempt) {
	p.describeLease(a.Lease)
	p.override("upstream.address", "upstream.host", "upstream.port", "upstream.requests", "upstream.max_requests", "upstream.fails")
}

// DescribeResult makes the placeholders describe the attempt that serves the request, or if that is nil, the last.
func (p *Values) DescribeResult(final *retries.Attempt) {
	if final != nil {
		p.describe(final)
		p.saveEarlier()
		p.override("")
	} else if last := p.run.Last(); last != nil {
		p.describe(last)
		p.override("retries", "duration")
	}
}

// ForgetResult undoes DescribeResult.
func (p *Values) ForgetResult() {
	p.status, p.header = 0, nil
	for key, value := range p.earlier {
		p.repl.Set(key, value)
	}
}

// saveEarlier copies what a stock handler before us has set. A replacer has no way to list its keys.
func (p *Values) saveEarlier() {
	if !p.followsStock || p.earlier != nil {
		return
	}
	p.earlier = make(map[string]any)
	for key := range reflect.ValueOf(p.repl).Elem().FieldByName("static").Seq() {
		if strings.HasPrefix(key.String(), stockPrefix) {
			p.earlier[key.String()], _ = p.repl.Get(key.String())
		}
	}
}

// override deletes what a stock handler before us has set, which would win over ours.
func (p *Values) override(prefixes ...string) {
	if p.followsStock {
		for _, prefix := range prefixes {
			p.repl.DeleteByPrefix(stockPrefix + prefix)
		}
	}
}

// For returns the attempt's request, with a replacer of its own that describes it.
func (p *Values) For(a *retries.Attempt) *http.Request {
	own, repl := &Values{run: p.run, start: p.start}, caddy.NewEmptyReplacer()
	own.describe(a)
	repl.Map(own.get)
	repl.Map(func(key string) (any, bool) {
		if own.status != 0 && strings.HasPrefix(key, stockPrefix) {
			return nil, false
		}
		return p.repl.Get(key)
	})
	return a.Request.WithContext(context.WithValue(a.Request.Context(), caddy.ReplacerCtxKey, repl))
}
