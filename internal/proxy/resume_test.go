package proxy

import (
	"fmt"
	"net/http"
	"testing"
)

// A response can be resumed only if its bytes are a range of the resource, and are as many as it sends.
func FuzzDownload(f *testing.F) {
	for _, span := range []string{"bytes 0-9/10", "bytes 5-14/10", "bytes 9-0/10", "bytes 0-9/*", "bytes 0-9/10\n", "bytes 0-999999999999999998/999999999999999999"} {
		f.Add(http.StatusPartialContent, int64(10), `"1"`, span)
		f.Add(http.StatusOK, int64(-1), `W/"1"`, span)
	}
	f.Fuzz(func(t *testing.T, status int, length int64, etag, span string) {
		d := downloadOf(&http.Response{StatusCode: status, ContentLength: length, Header: http.Header{"Etag": {etag}, "Content-Range": {span}}})
		if d == nil {
			return
		}
		want := download{etag: etag, last: length - 1, total: length}
		if status != http.StatusOK {
			_, _ = fmt.Sscanf(span, "bytes %d-%d/%d", &want.first, &want.last, &want.total)
		}
		if *d != want || etag[0] != '"' || d.first < 0 || d.size() < 1 || d.last >= d.total || length >= 0 && length != d.size() {
			t.Errorf("got %+v", d)
		}
	})
}
