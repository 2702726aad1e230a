package outcome

import (
	"errors"
	"net/http"
	"regexp"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// The HTTP/2 and HTTP/3 clients keep these errors private, so only their text tells them apart.
var (
	// The upstream cannot have acted on the request. Go returns the first in place of
	// a retry, when a GOAWAY with an error code leaves out a connection's first stream.
	unprocessed = regexp.MustCompile(`^(http2: (Transport received (Server's graceful shutdown )?GOAWAY|client conn (not usable|could not be established))|` +
		`http3: conn unusable|stream error: stream ID \d+; REFUSED_STREAM|H3_REQUEST_REJECTED)`)

	// The client would not encode the request.
	unencodable = regexp.MustCompile(`^(http[23]: )?invalid (Host header|:protocol header|request :path|HTTP (header|trailer)|\S+ request header|Trailer key)`)
	overLimit   = regexp.MustCompile(`request header list larger than peer's advertised limit`)

	// How servers end a stream or a connection over a header that is too large, when it comes before their limit is known.
	undecodable = regexp.MustCompile(`(ErrCode[:=]|stream ID \d+; )(COMPRESSION_ERROR|PROTOCOL_ERROR|FRAME_SIZE_ERROR|ENHANCE_YOUR_CALM)|^H3_EXCESSIVE_LOAD`)
)

// Hardly any server's limit on a request's header is lower.
const largeHeader = 4 << 10

// Stream classifies an HTTP/2 or HTTP/3 error. It returns nil for an error that is simply a broken connection or stream.
func Stream(err error, req *http.Request) *Error {
	switch text := err.Error(); {
	case unencodable.MatchString(text):
		return Invalid(err)
	case overLimit.MatchString(text):
		return headerTooLarge(false)
	case undecodable.MatchString(text) && headerSize(req) > largeHeader:
		return headerTooLarge(!unprocessed.MatchString(text))
	case unprocessed.MatchString(text):
		return Refused(err)
	}
	return nil
}

func headerTooLarge(sent bool) *Error {
	failure := Invalid(caddyhttp.Error(http.StatusRequestHeaderFieldsTooLarge, errors.New("the request's header is over the upstream's limit")))
	failure.Sent = sent
	return failure
}

// headerSize counts as SETTINGS_MAX_HEADER_LIST_SIZE does.
func headerSize(req *http.Request) int {
	const perField = 32
	size := len(req.URL.RequestURI())
	for name, values := range req.Header {
		for _, value := range values {
			size += len(name) + len(value) + perField
		}
	}
	return size
}
