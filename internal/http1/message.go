package http1

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// MaxInterim is how many 1xx responses one request may get.
const MaxInterim = 100

// ErrEndlessInterim is the error for one more.
var ErrEndlessInterim = fmt.Errorf("more than %d interim responses", MaxInterim)

// Body is a request body that an attempt can read from its start.
type Body interface {
	// Small returns the whole body, if it is short and has arrived or does in a moment.
	Small() ([]byte, bool)
	// Intact reports whether the start is still there.
	Intact() bool
	// Broken reports whether reading it from the client has failed.
	Broken() bool
	// Open returns a reader whose Close ends a pending Read, and which fills
	// in trailer at its end. It fails unless the body is intact.
	Open(trailer http.Header) (io.ReadCloser, error)
}

// InterimWriter takes 1xx responses. It is not called after Do has returned.
type InterimWriter interface {
	WriteInterim(status int, header http.Header)
}

// UpgradeType returns the protocol that a message upgrades to, in lower case, or "".
func UpgradeType(header http.Header) string {
	if upgrade := header["Upgrade"]; len(upgrade) > 0 && httpguts.HeaderValuesContainsToken(header["Connection"], "upgrade") {
		return strings.ToLower(upgrade[0])
	}
	return ""
}

// Validate refuses a request that would put a line break or a stray field on the wire.
func Validate(req *http.Request) error {
	if !httpguts.ValidHeaderFieldName(req.Method) {
		return errors.New("invalid method")
	}
	if hasControl(req.URL.RawQuery) || hasControl(req.URL.Opaque) { // the path gets escaped
		return errors.New("control character in the URI")
	}
	if hasControl(req.Host) {
		return errors.New("control character in the host")
	}
	for name, values := range req.Header {
		if !httpguts.ValidHeaderFieldName(name) {
			return errors.New("invalid header name")
		}
		for _, value := range values {
			if !httpguts.ValidHeaderFieldValue(value) {
				return fmt.Errorf("invalid value in header %s", name)
			}
		}
	}
	for name := range req.Trailer {
		if !httpguts.ValidHeaderFieldName(name) {
			return errors.New("invalid trailer name")
		}
	}
	return nil
}

func hasControl(s string) bool {
	return strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r == 0x7f })
}

// CheckStatus refuses a final response that has no meaning for the request.
func CheckStatus(req *http.Request, res *http.Response) error {
	if res.StatusCode == http.StatusSwitchingProtocols {
		asked, got := UpgradeType(req.Header), UpgradeType(res.Header)
		if _, writable := res.Body.(io.Writer); asked == "" || asked != got || !writable {
			return errors.New("switched to a protocol that was not asked for")
		}
	} else if res.StatusCode < 200 || res.StatusCode > 999 {
		return fmt.Errorf("invalid final status %d", res.StatusCode)
	}
	return nil
}

// IsEventStream reports whether a response is server-sent events.
func IsEventStream(header http.Header) bool {
	values := header["Content-Type"]
	if len(values) == 0 {
		return false
	}
	mediaType, _, _ := strings.Cut(values[0], ";")
	return strings.EqualFold(strings.TrimSpace(mediaType), "text/event-stream")
}
