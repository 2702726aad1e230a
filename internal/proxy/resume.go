package proxy

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/http1"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/retries"
)

var contentRange = regexp.MustCompile(`^bytes (\d{1,18})-(\d{1,18})/(\d{1,18})$`)

// download is a range of bytes, inclusive, of one version of a resource.
type download struct {
	etag, encoding     string
	first, last, total int64
}

// downloadOf returns nil unless the response says exactly which bytes it has.
func downloadOf(res *http.Response) *download {
	etags := res.Header["Etag"]
	if len(etags) != 1 || len(etags[0]) < 2 || !strings.HasPrefix(etags[0], `"`) || !strings.HasSuffix(etags[0], `"`) || res.Uncompressed {
		return nil
	}
	d := &download{etags[0], strings.Join(res.Header["Content-Encoding"], ","), 0, res.ContentLength - 1, res.ContentLength}
	if res.StatusCode == http.StatusOK && res.ContentLength > 0 {
		return d
	}
	numbers := contentRange.FindStringSubmatch(strings.Join(res.Header["Content-Range"], ","))
	if res.StatusCode != http.StatusPartialContent || numbers == nil {
		return nil
	}
	for i, field := range []*int64{&d.first, &d.last, &d.total} {
		*field, _ = strconv.ParseInt(numbers[i+1], 10, 64) // the pattern leaves it no way to fail
	}
	if d.first > d.last || d.last >= d.total || res.ContentLength >= 0 && res.ContentLength != d.size() {
		return nil
	}
	return d
}

func (d *download) size() int64 { return d.last - d.first + 1 }

// askFor makes the header that of a request for d, and for nothing else.
func (d *download) askFor(header http.Header) {
	delete(header, "If-None-Match")
	delete(header, "If-Modified-Since")
	header["Range"], header["If-Range"] = []string{fmt.Sprintf("bytes=%d-%d", d.first, d.last)}, []string{d.etag}
}

// resumable returns the final response's download, if its rest could be asked for.
func (x *exchange) resumable() *download {
	res := x.final.Response
	if !x.Client.HidesFaults || x.final.Request.Method != http.MethodGet || x.body != nil || len(res.Trailer) > 0 ||
		strings.EqualFold(res.Header.Get("Accept-Ranges"), "none") || !x.run.Replays(x.final) {
		return nil
	}
	return downloadOf(res)
}

// resume goes on with a response that the upstream has broken, and returns what ends it, as http1.Copy does.
func (x *exchange) resume(o *output, broke error) (readErr, writeErr error) {
	whole := x.resumable()
	if whole == nil {
		return broke, nil
	}
	if err := o.startNow(); err != nil {
		return nil, err
	}
	for asked := int64(-1); o.received > asked && o.received < whole.size(); { // an attempt that brings nothing is the last
		asked = o.received
		if o.flusher == nil {
			_ = http.NewResponseController(o.to).Flush() // there may be a wait
		}
		rest := *whole
		rest.first += asked
		x.resumed = &rest
		if x.goOn(x.run.Resume, broke) != nil {
			break
		}
		res := x.final.Response
		if got := downloadOf(res); got == nil || *got != rest {
			x.run.Stop("not_the_same_download")
			break
		}
		broke, writeErr = http1.Copy(o, io.LimitReader(res.Body, rest.size()), rest.size())
		if writeErr != nil || o.received == whole.size() {
			return nil, writeErr
		}
		broke = cmp.Or(broke, io.ErrUnexpectedEOF)
		if !x.brokeUpstream(broke) {
			break
		}
	}
	return broke, nil
}

// goOn makes more attempts after a cut, which see the placeholders that the first saw.
func (x *exchange) goOn(follow func(context.Context, *retries.Attempt, error) (*retries.Attempt, *outcome.Error), cut error) (failure *outcome.Error) {
	x.placeholders.ForgetResult()
	x.final, failure = follow(x.in.Context(), x.final, cut)
	x.placeholders.DescribeResult(x.final)
	x.logAttempts()
	return failure
}
