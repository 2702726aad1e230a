package transport

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"testing"
	"testing/synctest"
	"time"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

func TestHowOftenATripTriesForAStream(t *testing.T) {
	const ms, endless = time.Millisecond, maxStreamTries * (maxStreamPauses + 1)
	// other is another request, which gets a stream during each try and has it for so long.
	type other struct {
		lasts    time.Duration
		answered bool
	}
	for name, c := range map[string]struct {
		try      time.Duration
		refused  bool
		newConn  bool
		longPoll bool // from before the trip
		other    *other
		want     int
	}{
		"GOAWAY":                                  {try: ms, want: maxDials},
		"GOAWAY while a long poll goes on":        {try: ms, longPoll: true, want: maxDials},
		"GOAWAY for others too":                   {try: ms, other: &other{lasts: 2 * ms}, want: maxStreamTries},
		"a slow GOAWAY for others too":            {try: 300 * ms, other: &other{lasts: 400 * ms}, want: maxStreamTries},
		"others are answered":                     {try: 2 * ms, other: &other{lasts: ms, answered: true}, want: endless},
		"others keep their streams":               {try: ms, other: &other{lasts: 5 * time.Second}, want: endless},
		"a refusal":                               {try: ms, refused: true, want: 1},
		"a refusal while others are answered":     {try: 2 * ms, refused: true, other: &other{lasts: ms, answered: true}, want: 1},
		"a refusal of all on a new connection":    {try: ms, refused: true, newConn: true, want: 1},
		"a refusal for an earlier request's sake": {try: ms, refused: true, newConn: true, longPoll: true, want: maxStreamTries},
		"a refusal on a new connection":           {try: 2 * ms, refused: true, other: &other{lasts: ms, answered: true}, newConn: true, want: endless},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				e := new(Endpoint)
				if c.longPoll {
					e.streams.begin(new(tracedRoundTrip))
					time.Sleep(ms)
				}
				tries, made := streamTries{since: time.Now()}, 0
				for again := true; again; again = tries.again(t.Context(), e, c.refused) {
					if rt := new(tracedRoundTrip); c.other != nil {
						e.streams.begin(rt)
						time.AfterFunc(c.other.lasts, func() { e.streams.end(rt, c.other.answered) })
					}
					if c.newConn {
						e.streams.noteNewConn()
					}
					time.Sleep(c.try)
					made, tries.dials = made+1, tries.dials+1
				}
				if made != c.want {
					t.Errorf("made %d tries, want %d", made, c.want)
				}
			})
		})
	}
}

func TestClientThatLeavesEndsThePauseForAStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		tries := streamTries{since: time.Now(), dials: maxDials}
		if tries.again(ctx, new(Endpoint), false) || time.Since(tries.since) > 0 {
			t.Errorf("it went on for %v", time.Since(tries.since))
		}
	})
}

// withStream is a round trip that has just been given an HTTP/2 connection.
func withStream(t *testing.T) (*tracedRoundTrip, httptrace.GotConnInfo) {
	trip := &Trip{Client: &Client{http: &reverseproxy.HTTPTransport{Versions: []string{"h2c"}}}, Endpoint: new(Endpoint)}
	trip.Request = new(http.Request)
	conn, _ := net.Pipe()
	rt, info := newTracedRoundTrip(t.Context(), trip, nil, time.Now()), httptrace.GotConnInfo{Conn: conn}
	rt.gotConn(info)
	if !rt.endpoint.streams.takenSince(rt.start, 0) {
		t.Fatal("it has no stream")
	}
	return rt, info
}

func TestStreamIsForgottenHoweverItEnds(t *testing.T) {
	for name, end := range map[string]func(*tracedRoundTrip, httptrace.GotConnInfo){
		"a response":             func(rt *tracedRoundTrip, _ httptrace.GotConnInfo) { _, _ = rt.classify(nil) },
		"an error":               func(rt *tracedRoundTrip, _ httptrace.GotConnInfo) { _, _ = rt.classify(net.ErrClosed) },
		"a refusal, then a dial": func(rt *tracedRoundTrip, _ httptrace.GotConnInfo) { _ = rt.beforeResend() },
		"a refusal, then a try":  (*tracedRoundTrip).gotConn,
	} {
		rt, info := withStream(t)
		if end(rt, info); len(rt.endpoint.streams.open) > 0 {
			t.Errorf("it is still open after %s", name)
		}
	}
}

// Go can promise one stream to two requests, and then turns one away itself.
func TestOnlyAStreamThatWasWrittenIsRefusedByTheUpstream(t *testing.T) {
	for wrote, want := range map[bool]error{true: errRefusedStream, false: errNoStream} {
		rt, info := withStream(t)
		if wrote {
			rt.wroteHeaders()
		}
		if rt.gotConn(info); !errors.Is(rt.stopped, want) {
			t.Errorf("stopped with %v, want %v", rt.stopped, want)
		}
	}
}
