package proxy

import (
	"bytes"
	"io"
)

// source reads the final response's body.
type source struct {
	*exchange
	rescuable bool // nothing has been read, and the client has had nothing
}

func (s *source) Read(p []byte) (int, error) {
	if !s.rescuable {
		return s.final.Response.Body.Read(p)
	}
	s.rescuable = false
	retries := s.run.Retries()
	n, err := s.run.ReadFirst(s.in.Context(), s.final, p)
	if s.run.Retries() > retries {
		s.placeholders.DescribeResult(s.final)
		s.logAttempts()
	}
	return n, err
}

// buffer reads up to limit bytes of the body now, or all if limit is negative. Any error will be met again after them.
func (x *exchange) buffer(limit int64) error {
	res := x.final.Response
	var body io.Reader = &source{x, true}
	if limit > 0 {
		body = io.LimitReader(body, limit)
	}
	start, err := io.ReadAll(body)
	rest := io.Reader(res.Body)
	if err != nil {
		rest = failedReader{err}
	}
	res.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(start), rest), res.Body}
	return err
}

type failedReader struct{ err error }

func (f failedReader) Read([]byte) (int, error) { return 0, f.err }
