package admin

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/deploy"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/hosts"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

const progressInterval = 100 * time.Millisecond

// say prints a line that may hold text from an upstream or another instance.
func say(w io.Writer, parts ...string) {
	_, _ = fmt.Fprintln(w, outcome.Printable(strings.Join(parts, ": ")))
}

// post makes a command's request, and meanwhile prints each new thing that progress says.
// It returns the exit code. With an answer, an error is the answer's own.
func post[T drainStatus | switchResult](s session, path string, query url.Values, progress func() string) (answer *T, code int, err error) {
	for _, flag := range []string{"wait", "over"} {
		if s.Changed(flag) {
			query.Set(flag, s.Duration(flag).String())
		}
	}
	var raw []byte
	done := make(chan struct{})
	go func() {
		defer close(done)
		raw, err = s.call(http.MethodPost, path+"?"+query.Encode())
	}()
	for shown, waiting := "", true; waiting; {
		select {
		case <-done:
			waiting = false
		case <-time.After(progressInterval):
			if line := progress(); line != "" && line != shown {
				say(os.Stderr, line)
				shown = line
			}
		}
	}
	code = exitCode(err)
	if err != nil { // Caddy's client keeps the response only as text
		head, body, _ := strings.Cut(err.Error(), ": {")
		raw = []byte("{" + body)
		if strings.HasSuffix(head, "HTTP 504") {
			code = exitTimedOut
		}
	}
	var r struct {
		result
		Traffic json.RawMessage
	}
	if json.Unmarshal(raw, &r) != nil || r.Traffic == nil || json.Unmarshal(raw, &answer) != nil {
		return nil, exitFailed, cmp.Or(err, errors.New("the answer is not resilient_proxy's"))
	}
	if s.Bool("json") {
		_, _ = os.Stdout.Write(append(bytes.TrimSpace(raw), '\n'))
	}
	err = r.explain()
	return answer, cmp.Or(code, exitCode(err)), err
}

// explain prints the result's warnings, and returns its error.
func (r result) explain() error {
	for _, name := range r.Silent {
		say(os.Stderr, "not waiting for "+name+", which has gone silent")
	}
	switch {
	case r.NotSaved == "":
	case r.Fleet == "":
		say(os.Stderr, "not saved, so a restart would undo this until it is", r.NotSaved)
	default:
		say(os.Stderr, "not saved", r.NotSaved)
		r.Error = cmp.Or(r.Error, "this has taken effect here, but not on the rest of fleet "+r.Fleet)
	}
	if r.Error == "" {
		return nil
	}
	return errors.New(outcome.Printable(r.Error))
}

// target returns the command's, as the API takes it and as people read it.
func (s session) target() (path string, query url.Values, name string, err error) {
	pool, backend := s.String("pool"), s.String("backend")
	if pool != "" {
		path = "/pools/" + url.PathEscape(pool)
	}
	switch {
	case backend == "" && s.NArg() == 1:
		return path, url.Values{"upstream": {s.Arg(0)}}, s.Arg(0), nil
	case backend != "" && pool != "" && s.NArg() == 0:
		return path, url.Values{"backend": {backend}}, "backend " + backend, nil
	}
	return "", nil, "", errors.New("expected either an upstream's address, or --pool and --backend")
}

func (s session) resume() (int, error) {
	return s.act("resume", func(drainStatus) string { return "resumed" })
}

func (s session) drain() (int, error) {
	return s.act("drain", func(status drainStatus) string {
		if status.Idle() && status.Lagging == nil {
			return "drained"
		}
		return "draining, with " + status.Describe()
	})
}

func (s session) act(action string, state func(drainStatus) string) (int, error) {
	path, query, name, err := s.target()
	if err != nil {
		return exitFailed, err
	}
	work := path + "/work?" + query.Encode()
	status, code, err := post[drainStatus](s, path+"/"+action, query, func() string {
		var status drainStatus
		if raw, err := s.call(http.MethodGet, work); err != nil || json.Unmarshal(raw, &status) != nil || status.Idle() || action != "drain" {
			return ""
		}
		return name + ": waiting for " + status.Describe()
	})
	if status != nil && (err == nil || action == "drain" && status.Drained) && !s.Bool("json") {
		say(os.Stdout, name, state(*status))
		for _, pool := range status.Pools {
			say(os.Stderr, "pool "+pool, status.Traffic[pool])
		}
	}
	if status != nil && err != nil {
		err = fmt.Errorf("%s: %w", name, err)
	}
	return code, err
}

func (s session) switchPool() (int, error) {
	pool, query := s.Arg(0), url.Values{"backend": {s.Arg(1)}}
	if s.Bool("reset") == (s.NArg() == 2) || s.Bool("reset") && s.Changed("over") {
		return exitFailed, errors.New("expected either a backend, or --reset without --over")
	} else if s.Bool("reset") {
		query = url.Values{"reset": {"true"}}
	}
	current := func() (status deploy.SwitchStatus) {
		if pools, _, err := s.pools(pool); err == nil && pools[0].Switch != nil {
			return *pools[0].Switch
		}
		return status
	}
	earlier := current()
	answer, code, err := post[switchResult](s, "/pools/"+url.PathEscape(pool)+"/switch", query, func() string {
		switch status := current(); {
		case s.Bool("reset"):
			return ""
		case status.Since.Equal(earlier.Since):
			return "pool " + pool + " is checking backend " + s.Arg(1)
		default:
			status.Reason = ""
			return "pool " + pool + " " + describeSwitch(&status)
		}
	})
	if answer != nil && !s.Bool("json") {
		if err == nil && answer.Switch != nil {
			say(os.Stdout, "pool "+pool+" "+describeSwitch(answer.Switch))
		}
		say(os.Stdout, "pool "+pool, answer.Traffic)
	}
	return code, err
}

func describeSwitch(s *deploy.SwitchStatus) string {
	text := "is switched to backend " + s.Backend
	switch s.State {
	case hosts.Switching:
		text = fmt.Sprintf("is switching to backend %s, which has %.0f%%", s.Backend, 100*s.Share)
	case hosts.RolledBack:
		text = "has rolled back from backend " + s.Backend
	}
	return strings.TrimSuffix(text+": "+s.Reason, ": ")
}
