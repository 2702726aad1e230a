package http1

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
func (x *Exchange) readResponse(in *bufio.Reader) (*http.Response, error) {
	if x.readPlainResponse(in) {
		return &x.response, nil
	}
	return http.ReadResponse(in, x.Request)
}

// readPlainResponse takes a header that has all arrived, is beyond reproach, and has
// one Content-Length and nothing else to say about framing. It gives what
// http.ReadResponse would, with less garbage. Of any other it reads nothing.
func (x *Exchange) readPlainResponse(in *bufio.Reader) bool {
	const proto = "HTTP/1.1"
	arrived, _ := in.Peek(in.Buffered())
	end := bytes.Index(arrived, []byte("\r\n\r\n"))
	if end < len(proto+" 200 ") || !bytes.HasPrefix(arrived, []byte(proto+" ")) || x.Request.Method == http.MethodHead {
		return false
	}
	status, fields := cutLine(string(arrived[len(proto)+1 : end+2]))
	code, _ := strconv.Atoi(status[:min(3, len(status))])
	if code < 200 || code == http.StatusNoContent || code == http.StatusNotModified || len(status) < 4 || status[3] != ' ' || !httpguts.ValidHeaderFieldValue(status) {
		return false
	}
	if x.header == nil {
		x.header = make(http.Header)
	}
	length := parseFields(x.header, fields)
	if length < 0 {
		clear(x.header)
		return false
	}
	_, _ = in.Discard(end + 4)
	x.rawHeader, x.sized = fields, sizedBody{in, length}
	x.response = http.Response{
		Status: status, StatusCode: code, Proto: proto, ProtoMajor: 1, ProtoMinor: 1,
		Header: x.header, ContentLength: length, Body: &x.sized, Request: x.Request,
	}
	if length == 0 {
		x.response.Body = http.NoBody
	}
	return true
}

// ParseFields parses the text that Exchange.Recycle returned.
func ParseFields(fields string) http.Header {
	header := make(http.Header)
	parseFields(header, fields)
	return header
}

// parseFields fills header and returns the Content-Length, or -1 if the fields are not plain.
func parseFields(header http.Header, fields string) (length int64) {
	count := strings.Count(fields, "\n")
	length = -1
	if count > maxPlainFields {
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
	return textproto.CanonicalMIMEHeaderKey(name), textproto.TrimString(value), ok && httpguts.ValidHeaderFieldName(name) && httpguts.ValidHeaderFieldValue(value)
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
	b.left -= int64(n)
	if b.left == 0 {
		return n, io.EOF
	} else if err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

func (*sizedBody) Close() error { return nil }
