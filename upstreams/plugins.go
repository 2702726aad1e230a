package upstreams

import (
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/members"
)

// LogPanic is deferred to stop a panic in another module's code, where no server is above it to keep the process alive.
func LogPanic(logger *zap.Logger, module string) {
	if p := recover(); p != nil {
		logger.Error(module+" panicked", zap.Any("error", p), zap.Stack("stack"))
	}
}

// pluginAnswers is what other modules have said about the pick in hand. Their code never runs under the
// lock. So a pick that needs the selector stops with its question, and is made again with the answer.
type pluginAnswers struct {
	own     bool              // the pick is on the request's goroutine, which has just asked the breaker
	offered []*members.Member // the question
	choices []pluginChoice
	header  http.Header // that came with the choice in use
}

type pluginChoice struct {
	offered []*members.Member
	chosen  *members.Member // nil if it would have none of them
	header  http.Header
}

// choiceAmong returns the selector's choice if it has made one that is still among members, and else puts the question.
func (a *pluginAnswers) choiceAmong(list []*members.Member) *members.Member {
	for _, c := range a.choices {
		if slices.Contains(list, c.chosen) || c.chosen == nil && slices.Equal(list, c.offered) {
			a.header = c.header
			return c.chosen
		}
	}
	a.offered = slices.Clone(list)
	return nil
}

// withPlugins calls pick, with the lock held, until the selector has answered all that it needs to know.
func (s *Selection) withPlugins(pick func()) {
	s.plugins.own = true
	defer func() { s.plugins = pluginAnswers{} }()
	for pick(); s.plugins.offered != nil; pick() {
		choice := pluginChoice{offered: s.plugins.offered, header: http.Header{}}
		s.unlocked(func() { choice.chosen = s.askSelector(choice.offered, choice.header) })
		s.plugins.offered, s.plugins.choices = nil, append(s.plugins.choices, choice)
	}
}

func (s *Selection) unlocked(do func()) {
	s.pool.Hosts.Unlock()
	defer s.pool.Hosts.Lock()
	do()
}

// askSelector returns nil if the selector chooses nothing, or panics.
func (s *Selection) askSelector(list []*members.Member, header http.Header) *members.Member {
	defer LogPanic(s.pool.Logger, "the selection policy")
	offered := make(reverseproxy.UpstreamPool, len(list))
	for i, m := range list {
		offered[i] = m.Host.Endpoint.Upstream
	}
	if at := slices.Index(offered, s.pool.selector.Select(offered, s.request.Request, headerOnly(header))); at >= 0 {
		return list[at]
	}
	return nil
}

// headerOnly collects the headers that a selector sets, for use if its choice serves.
type headerOnly http.Header

func (h headerOnly) Header() http.Header     { return http.Header(h) }
func (headerOnly) Write([]byte) (int, error) { return 0, http.ErrBodyNotAllowed }
func (headerOnly) WriteHeader(int)           {}

// breakerOpen is false if there is no breaker, or it panics. The lock must not be held.
func (p *Pool) breakerOpen() bool {
	if p.Breaker == nil {
		return false
	}
	defer LogPanic(p.Logger, "the circuit breaker")
	return !p.Breaker.OK()
}
