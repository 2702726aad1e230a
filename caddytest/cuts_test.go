package caddytest

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/mock"
)

func cutsAfter(n int, handler http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) { handler(&mock.CutWriter{ResponseWriter: w, Left: n}, r) }
}

func sized(body string, headers ...string) http.HandlerFunc {
	return answers(200, body, append(headers, "Content-Length: "+strconv.Itoa(len(body)))...)
}

func file(content, etag string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Etag", etag)
		http.ServeContent(w, r, "file.bin", time.Time{}, strings.NewReader(content))
	}
}

// inTurn uses each handler for one request, and the last for the rest.
func inTurn(handlers ...http.HandlerFunc) http.HandlerFunc {
	var seen atomic.Int64
	return func(w http.ResponseWriter, r *http.Request) { handlers[min(int(seen.Add(1)), len(handlers))-1](w, r) }
}

func TestResponseCutBeforeItStartsIsRepeated(t *testing.T) {
	forEach(t, transports, func(t *testing.T, tr transport) {
		a, b := tr.upstream(t, "A"), tr.upstream(t, "B").does(sized("whole", "X-From: B"))
		c := startCaddy(t, "log\nresilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\n%s\n}", a, b, tr)
		for _, sent := range []int{0, 1, 20_000} {
			a.does(cutsAfter(sent, sized(noise(200_000), "X-From: A", "Set-Cookie: a=1")))
			var r reply
			eventually(t, "the cut comes within the wait", func() bool {
				r = c.get(fmt.Sprint("/?", a.count()))
				return r.err == nil
			})
			equal(t, "response", fmt.Sprint(r.status, r.body, r.header["X-From"], r.header["Set-Cookie"]), "200whole[B] []")
		}
		c.awaitLog(a.address + " cut_response")
	})
}

func TestCutResponseIsRepeatedOnlyWhereARepeatIsAllowed(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	a.does(cutsAfter(0, sized("whole")))
	const config = "resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\n%s\n}"
	c := startCaddy(t, config, a, b, "")
	c.post().expectError(t, 502, "http_response_incomplete")
	c.reload(config, a, b, "retry_on connect")
	c.get("/").expectError(t, 502, "http_response_incomplete")
	c.reload(config, a, b, "lb_retries 0")
	equal(t, "error", c.get("/").err, io.ErrUnexpectedEOF)
	equal(t, "requests at B", b.count(), 0)

	b.does(digests)
	for _, option := range []string{"retry_on cut_response", "response_buffers 1MiB"} {
		c.reload(config, a, b, option+"\nlb_retry_match method POST")
		c.post().expect(t, 200, digest("pay"))
	}
	b.does(cutsAfter(0, sized("whole")))
	c.reload(config, a, b, "")
	before := a.count() + b.count()
	c.get("/other").expectError(t, 502, "http_response_incomplete")
	equal(t, "deliveries", a.count()+b.count()-before, 2)
}

func TestSlowBodyIsNotKeptFromTheClient(t *testing.T) {
	t.Parallel()
	rest := make(chan struct{})
	a := newUpstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
		name, value, _ := strings.Cut(r.Header.Get("X-Set"), ": ")
		w.Header().Set(name, value)
		w.Header().Set("Content-Length", "100000")
		must(io.WriteString(w, "start"))
		check(http.NewResponseController(w).Flush())
		until(rest)(w, r)
	})
	c := startCaddy(t, "resilient_proxy /flush %s {\nflush_interval -1\n}\nresilient_proxy %[1]s", a)
	for path, header := range map[string]string{"/": "X-Plain: 1", "/events": "Content-Type: text/event-stream", "/part": "Incremental: ?1", "/flush": "X-Plain: 1"} {
		_, in := c.dial(request("GET "+path, "X-Set: "+header, "", ""))
		start := make([]byte, 5)
		must(io.ReadFull(must(http.ReadResponse(in, nil)).Body, start))
		equal(t, "start of "+path, string(start), "start")
		equal(t, "memory", c.metric("caddy_resilient_proxy_recorded_bytes"), 0)
	}
}

func TestStreamsAreNotHeldBackForACut(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "respond ok")
	for _, test := range [][2]string{{"Content-Type: text/event-stream", ""}, {"Incremental: ?1", ""}, {"X-Plain: 1", "flush_interval 1s"}} {
		a.does(cutsAfter(5, sized("start and more", test[0])))
		c.reload("resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\n%s\n}", a, b, test[1])
		r := c.get("/")
		equal(t, fmt.Sprint("reply with ", test), fmt.Sprint(r.body, ", ", r.err), "start, unexpected EOF")
	}
	equal(t, "requests at B", b.count(), 0)
}

func TestDownloadIsResumedFromAPeer(t *testing.T) {
	content := noise(2 << 20)
	forEach(t, transports, func(t *testing.T, tr transport) {
		a, b := tr.upstream(t, "A").does(cutsAfter(700_000, file(content, `"v1"`))), tr.upstream(t, "B").does(file(content, `"v1"`))
		c := startCaddy(t, "log\nresilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\n%s\n}", a, b, tr)
		equal(t, "whole", digest(c.get("/", `If-None-Match: "v0"`).expect(t, 200).body), digest(content))
		equal(t, "range", digest(c.get("/", "Range: bytes=1000-1500000").expect(t, 206).body), digest(content[1000:1500001]))
		equal(t, "suffix", digest(c.get("/", "Range: bytes=-1000000").expect(t, 206).body), digest(content[len(content)-1000000:]))
		equal(t, "requests at B", b.count(), 3)
		c.awaitLog(a.address + " cut_response")
		c.awaitLog("; " + b.address + " 206")
	})
}

func TestDownloadIsResumedAfterARestart(t *testing.T) {
	t.Parallel()
	content, proceed := noise(2<<20), make(chan struct{})
	defer close(proceed)
	a := newUpstream(t, "A").does(inTurn(func(w http.ResponseWriter, r *http.Request) {
		file(content, `"v1"`)(&mock.CutWriter{ResponseWriter: w, Left: 1 << 20, Proceed: proceed}, r)
	}, file(content, `"v1"`)))
	c := startCaddy(t, "resilient_proxy %s", a)
	_, in := c.dial(request("GET /", "", ""))
	res, start := must(http.ReadResponse(in, nil)), make([]byte, 1<<19)
	must(io.ReadFull(res.Body, start))
	rest := later(func() reply { return replyOf(res) })
	a.stop()
	c.awaitHeld(1)
	a.start()
	equal(t, "download", digest(string(start)+receive(t, rest).expect(t, 200).body), digest(content))
}

func TestTwoVersionsAreNeverSpliced(t *testing.T) {
	t.Parallel()
	const size, sent = 1 << 20, 400_000
	content, other := noise(size), strings.Repeat("x", size)
	part := func(contentRange string, headers ...string) http.HandlerFunc {
		return answers(206, other[sent:], append(headers, `Etag: "v1"`, "Content-Range: bytes "+contentRange)...)
	}
	right := fmt.Sprintf("%d-%d/%d", sent, size-1, size)
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\n}", a, b)
	for name, test := range map[string]struct {
		etag string
		peer http.HandlerFunc
	}{
		"a new version":    {`"v1"`, file(other, `"v2"`)},
		"no ranges":        {`"v1"`, sized(other, `Etag: "v1"`)},
		"ignores If-Range": {`"v0"`, part(right)},
		"no ETag in reply": {`"v1"`, answers(206, other[sent:], "Content-Range: bytes "+right)},
		"a weak ETag":      {`W/"v1"`, answers(206, other[sent:], `Etag: W/"v1"`, "Content-Range: bytes "+right)},
		"no ETag":          {"", answers(206, other[sent:], "Content-Range: bytes "+right)},
		"another offset":   {`"v1"`, part(fmt.Sprintf("%d-%d/%d", sent-1, size-2, size))},
		"another length":   {`"v1"`, part(fmt.Sprintf("%d-%d/%d", sent, size-1, size+1))},
		"unknown length":   {`"v1"`, part(fmt.Sprintf("%d-%d/*", sent, size-1))},
		"another encoding": {`"v1"`, part(right, "Content-Encoding: gzip")},
		"an error":         {`"v1"`, answers(404, other)},
	} {
		a.does(cutsAfter(sent, file(content, test.etag)))
		b.does(test.peer)
		r := c.get("/")
		equal(t, name, fmt.Sprint(digest(r.body), r.err), fmt.Sprint(digest(content[:sent]), io.ErrUnexpectedEOF))
	}
	a.does(cutsAfter(sent, file(content, `"v1"`)))
	b.does(part(right))
	equal(t, "the right part", digest(c.get("/").expect(t, 200).body), digest(content[:sent]+other[sent:]))
}

func TestResumesAreBounded(t *testing.T) {
	t.Parallel()
	const piece = 300_000
	content := noise(4 * piece)
	a := newUpstream(t, "A").on("/four", cutsAfter(piece, file(content, `"v1"`))).does(cutsAfter(piece, file(content+"more", `"v1"`)))
	c := startCaddy(t, "log\nresilient_proxy %s", a)
	equal(t, "in four pieces", digest(c.get("/four").expect(t, 200).body), digest(content))
	equal(t, "in five", c.get("/five").err, io.ErrUnexpectedEOF)
	equal(t, "requests at A", a.count(), 8)
	c.awaitLog("stopped: too_many_resumes")
	equal(t, "of a POST", c.do("POST", "/four", "").err, io.ErrUnexpectedEOF)
	c.reload("resilient_proxy %s {\nlb_retries 0\n}", a)
	equal(t, "with lb_retries 0", c.get("/four").err, io.ErrUnexpectedEOF)
	equal(t, "requests at A", a.count(), 10)
}

func TestAttemptsAfterACutSeeWhatForwardAuthSet(t *testing.T) {
	t.Parallel()
	content, users := noise(1<<20), make(chan string, 3)
	serve := inTurn(cutsAfter(0, sized("lost", "X-User: app")), cutsAfter(400_000, file(content, `"v1"`)), file(content, `"v1"`))
	auth, a := newUpstream(t, "auth").does(answers(200, "", "X-User: alice")), newUpstream(t, "A").does(func(w http.ResponseWriter, r *http.Request) {
		users <- r.Header.Get("X-User")
		serve(w, r)
	})
	c := startCaddy(t, "forward_auth %s {\nuri /\n}\nresilient_proxy %s {\nheader_up X-User {rp.header.X-User}\n}", auth, a)
	equal(t, "download", digest(c.get("/").expect(t, 200).body), digest(content))
	for range 3 {
		equal(t, "user", receive(t, users), "alice")
	}
}

func TestResponseIsNotKeptBackPastTheReplayCap(t *testing.T) {
	t.Parallel()
	const replayCap = 256 << 20
	a, b, _ := newUpstreams(t)
	a.on("/upload", hangs).does(cutsAfter(5, sized(noise(200_000))))
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\noutlier_ejection off\nretry_buffer 256MiB\n}", a, b)
	conn, _ := c.dial(request("GET /upload", fmt.Sprint("Content-Length: ", replayCap-1000), "", ""))
	for part := range slices.Chunk(make([]byte, replayCap-1000), 1<<20) {
		check(conn.SetDeadline(time.Now().Add(patience))) // the whole can take longer under the race detector
		must(conn.Write(part))
	}
	eventually(t, "the upload is recorded", func() bool { return c.metric("caddy_resilient_proxy_recorded_bytes") > replayCap-200_000 })
	equal(t, "error", c.get("/").err, io.ErrUnexpectedEOF)
	equal(t, "requests at B", b.count(), 0)
}
