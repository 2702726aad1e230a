package wire

import (
	"bufio"
	"bytes"
	"io"
	"net/http"
	"net/textproto"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"
)

const maxPlainFields = 64

// readResponse is http.ReadResponse, with a shortcut for the commonest kind of response.
func (t *Trip) readResponse(in *bufio.Reader) (*http.Response, error) {
	if t.readPlainResponse(in) {
		return &t.response, nil
	}
	return http.ReadResponse(in, t.Request)
}

// readPlainResponse takes a header that has all arrived, is beyond reproach, and has
// one Content-Length and nothing else to say about framing. It gives what
// http.ReadResponse would, with a third of the garbage. Of any other it reads nothing.
func (t *Trip) readPlainResponse(in *bufio.Reader) bool {
	const proto = "HTTP/1.1"
	arrived, _ := in.Peek(in.Buffered())
	end := bytes.Index(arrived, []byte("\r\n\r\n"))
	if end < len(proto+" 200 ") || !bytes.HasPrefix(arrived, []byte(proto+" ")) || t.Request.Method == http.MethodHead {
		return false
	}
	status, fields := cutLine(string(arrived[len(proto)+1 : end+2]))
	code, _ := strconv.Atoi(status[:min(3, len(status))])
	if code < 200 || code == http.StatusNoContent || code == http.StatusNotModified || len(status) < 4 || status[3] != ' ' || !validValue(status) {
		return false
	}
	if t.Spare == nil {
		t.Spare = make(http.Header)
	}
	length := parseFields(t.Spare, fields)
	if length < 0 {
		clear(t.Spare)
		return false
	}
	_, _ = in.Discard(end + 4)
	t.rawHeader, t.sized = fields, sizedBody{in, length}
	t.response = http.Response{
		Status: status, StatusCode: code, Proto: proto, ProtoMajor: 1, ProtoMinor: 1,
		Header: t.Spare, ContentLength: length, Body: &t.sized, Request: t.Request,
	}
	if length == 0 {
		t.response.Body = http.NoBody
	}
	return true
}

// ParseFields parses the text that Trip.Recycle returned.
func ParseFields(fields string) http.Header {
	header := make(http.Header)
	parseFields(header, fields)
	return header
}

// parseFields fills header and returns the Content-Length, or -1 if the fields are not plain.
func parseFields(header http.Header, fields string) (length int64) {
	count := strings.Count(fields, "\n")
	if length = -1; count > maxPlainFields {
		return -1
	}
	for values := make([]string, count); fields != ""; values = values[1:] {
		var line string
		line, fields = cutLine(fields)
		name, value, ok := cutField(line)
		switch name {
		case "Content-Length":
			n, err := strconv.ParseUint(value, 10, 63)
			ok, length = ok && err == nil && length < 0, int64(n)
		case "Connection":
			ok = ok && strings.EqualFold(value, "keep-alive")
		case "Transfer-Encoding", "Pragma":
			ok = false
		}
		if !ok {
			return -1
		}
		values[0] = value
		if prior := header[name]; prior != nil {
			header[name] = append(prior, value)
		} else {
			header[name] = values[:1:1]
		}
	}
	return length
}

// cutLine returns "" for a line that does not end in CRLF.
func cutLine(text string) (line, rest string) {
	end := strings.IndexByte(text, '\n')
	if end < 1 || text[end-1] != '\r' {
		return "", ""
	}
	return text[:end-1], text[end+1:]
}

func cutField(line string) (name, value string, ok bool) {
	name, value, ok = strings.Cut(line, ":")
	if !isCommonName(name) {
		ok, name = ok && httpguts.ValidHeaderFieldName(name), textproto.CanonicalMIMEHeaderKey(name)
	}
	return name, textproto.TrimString(value), ok && validValue(value)
}

// isCommonName spares the names in most messages a check of each letter.
func isCommonName(name string) bool {
	switch name {
	case "Accept", "Accept-Encoding", "Accept-Language", "Accept-Ranges", "Authorization", "Cache-Control", "Connection",
		"Content-Length", "Content-Type", "Cookie", "Date", "Last-Modified", "Referer", "Server", "Set-Cookie", "User-Agent",
		"Vary", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto":
		return true
	}
	return false
}

// validValue is httpguts.ValidHeaderFieldValue, eight bytes at a time while there is no control character.
func validValue(s string) bool {
	const ones, highs = 0x0101010101010101, 0x8080808080808080
	for ; len(s) >= 8; s = s[8:] {
		word := uint64(s[0]) | uint64(s[1])<<8 | uint64(s[2])<<16 | uint64(s[3])<<24 |
			uint64(s[4])<<32 | uint64(s[5])<<40 | uint64(s[6])<<48 | uint64(s[7])<<56
		if ((word-' '*ones)|(word+ones)|word)&highs != 0 {
			break
		}
	}
	return httpguts.ValidHeaderFieldValue(s)
}

type sizedBody struct {
	in   *bufio.Reader
	left int64
}

func (b *sizedBody) Read(p []byte) (int, error) {
	if b.left == 0 {
		return 0, io.EOF
	}
	n, err := b.in.Read(p[:min(int64(len(p)), b.left)])
	if b.left -= int64(n); b.left == 0 {
		return n, io.EOF
	} else if err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

func (*sizedBody) Close() error { return nil }
