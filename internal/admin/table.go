package admin

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/history"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

func newTable(w io.Writer) (table *tabwriter.Writer, row func(cells ...string)) {
	table = tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	return table, func(cells ...string) {
		for i, cell := range cells {
			cells[i] = cmp.Or(outcome.Printable(cell), "-")
		}
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t")) // Flush reports errors
	}
}

func printFailures(w io.Writer, failures []history.Failure) error {
	if len(failures) == 0 {
		_, err := fmt.Fprintln(w, "No request has failed.")
		return err
	}
	table, row := newTable(w)
	row("TIME", "POOL", "METHOD", "PATH", "STATUS", "WAIT", "TRAIL")
	var hints []string
	for _, f := range failures {
		trail := f.Trail
		if f.Hint != "" {
			if !slices.Contains(hints, f.Hint) {
				hints = append(hints, f.Hint)
			}
			trail += fmt.Sprintf(" [%d]", 1+slices.Index(hints, f.Hint))
		}
		row(f.At.Local().Format(time.DateTime), f.Pool, f.Method, f.Path, strings.TrimSpace(fmt.Sprint(f.Status, " ", f.Error)), fmt.Sprint(f.WaitMillis, "ms"), trail)
	}
	for i, hint := range hints {
		row(fmt.Sprintf("[%d] %s", i+1, hint))
	}
	return table.Flush()
}

func describeSites(sites []Site) string {
	if len(sites) == 0 {
		return ""
	}
	text := strings.TrimSpace(sites[0].Address + " " + sites[0].Path)
	if len(sites) > 1 {
		text += fmt.Sprintf(" (+%d)", len(sites)-1)
	}
	return text
}

func printTable(w io.Writer, pools []Status) error {
	table, row := newTable(w)
	row("POOL", "SITE", "SERVED (5m)", "RESCUED", "FAILED", "LEFT")
	for _, p := range pools {
		r := p.Results.Recent
		row(p.Name, describeSites(p.Sites), fmt.Sprint(sum(r.Served)), fmt.Sprint(sum(r.Rescued)), fmt.Sprint(sum(r.Failed)), fmt.Sprint(sum(r.Left)))
	}
	row()
	row("POOL", "BACKEND", "UPSTREAM", "STATE", "FOR", "IN FLIGHT", "STREAMS", "FAILED (5m)", "REASON")
	var notes []string
	for _, p := range pools {
		ago := func(t time.Time) string { return p.Now.Sub(t).Round(time.Second).String() }
		for _, b := range p.Backends {
			if len(b.Upstreams) == 0 || b.State == upstreams.Invalid || b.Drained {
				row(p.Name, b.Name, "", b.State, "", "", "", "", b.Reason)
			}
			for _, u := range b.Upstreams {
				reason := u.Reason
				if reason == "" && u.LastError != "" {
					reason = fmt.Sprintf("(%s ago: %s)", ago(u.LastErrorAt), u.LastError)
				}
				failed := fmt.Sprintf("%d of %d", sum(u.Recent.Failures), sum(u.Recent.Attempts))
				inFlight := fmt.Sprint(u.InFlight)
				if u.Limit > 0 {
					inFlight += fmt.Sprintf(" (limit %d)", u.Limit)
				}
				row(p.Name, b.Name, u.Address, string(u.State), ago(u.Since), inFlight, fmt.Sprint(u.Streams), failed, reason)
			}
		}
		notes = append(notes, poolNotes(p)...)
	}
	for _, note := range notes {
		_, _ = fmt.Fprintln(table, outcome.Printable(note))
	}
	return table.Flush()
}

func poolNotes(p Status) (notes []string) {
	if !p.Ready {
		notes = append(notes, "Pool "+p.Name+" has no upstream that can serve.")
	} else if p.Failing {
		notes = append(notes, "Pool "+p.Name+" has only upstreams that are failing.")
	}
	if sum(p.Results.Recent.Failed) > 0 {
		notes = append(notes, "Pool "+p.Name+" has failed requests, which the failures command lists.")
	}
	if s := p.Switch; s != nil {
		notes = append(notes, "Pool "+p.Name+" "+describeSwitch(s)+".")
	}
	if p.FailingOpen {
		notes = append(notes, "Pool "+p.Name+" is failing open.")
	}
	if p.Held > 0 {
		notes = append(notes, fmt.Sprintf("Pool %s is holding %d requests.", p.Name, p.Held))
	}
	if p.Overloaded {
		notes = append(notes, "Pool "+p.Name+" is overloaded.")
	}
	if q := p.Queue; q.Length > 0 {
		notes = append(notes, fmt.Sprintf("Pool %s has %d requests in its queue, the oldest for %v.", p.Name, q.Length, time.Duration(q.WaitMillis)*time.Millisecond))
	}
	if p.Refused > 0 {
		notes = append(notes, fmt.Sprintf("Pool %s has refused %d requests for being full.", p.Name, p.Refused))
	}
	return notes
}

func sum(counts []uint32) (total uint64) {
	for _, n := range counts {
		total += uint64(n)
	}
	return total
}
