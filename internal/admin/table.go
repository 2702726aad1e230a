package admin

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/upstreams"
)

func printTable(w io.Writer, pools []Status, now time.Time) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = cmp.Or(outcome.Printable(cell), "-")
		}
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t")) // Flush reports errors
	}
	ago := func(t time.Time) string { return now.Sub(t).Round(time.Second).String() }
	row("POOL", "BACKEND", "UPSTREAM", "STATE", "FOR", "IN FLIGHT", "STREAMS", "FAILED (5m)", "REASON")
	var notes []string
	for _, p := range pools {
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
