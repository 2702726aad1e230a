package outcome

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"regexp"
	"slices"
	"strings"
	"syscall"
)

// Causes with which the proxy cancels its own attempts.
var (
	ErrOvertaken = errors.New("another attempt was quicker")
	ErrDeadline  = errors.New("retry_timeout passed")
)

// ErrNoPorts says that every local port is in use towards an upstream.
var ErrNoPorts = errors.New("no local port is free")

// ErrClosedAtOnce is a connect that only seemed to work.
var ErrClosedAtOnce = errors.New("the connection was accepted and closed at once")

// oversized is how each client, ours too, says that a response's header is past its limit.
var oversized = regexp.MustCompile(`^[^"]*(response headers exceeded|response header (list |is )larger than|HEADERS frame too large)`)

// Interrupted explains why ctx, which must be done, ended an attempt or a wait.
func Interrupted(ctx context.Context) *Error {
	cause := context.Cause(ctx)
	e := &Error{Class: Canceled, Type: ResponseTimeout, Err: cause}
	switch {
	case errors.Is(cause, ErrOvertaken):
		e.Class = Overtaken
	case errors.Is(cause, ErrDeadline), errors.Is(cause, context.DeadlineExceeded):
		e.Class = Deadline
	}
	return e
}

// Dial classifies a failure to connect.
func Dial(err error) *Error {
	e := &Error{Class: Connect, Type: ConnectionRefused, Err: err}
	dns, isDNS := errors.AsType[*net.DNSError](err)
	switch {
	case isExhaustion(err):
		e.Class, e.Type = Local, InternalError
	case isCertificate(err): // QUIC connects and shakes hands in one step
		return Handshake(err)
	case errors.Is(err, ErrClosedAtOnce):
		e.Type = ConnectionTerminated
	case isDNS && dns.IsTimeout:
		e.Type = DNSTimeout
	case isDNS:
		e.Type = DNSError
	case IsTimeout(err):
		e.Type = ConnectionTimeout
	case errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH):
		e.Type = DestinationUnroutable
	}
	return e
}

// Handshake classifies a failure of the TLS handshake.
func Handshake(err error) *Error {
	e := &Error{Class: TLS, Type: TLSProtocolError, Err: err}
	switch {
	case isCertificate(err):
		e.Type = TLSCertificateError
	case IsTimeout(err):
		e.Type = ConnectionTimeout
	}
	return e
}

// Response classifies a failure between sending a request and having its
// response header. answered is true if any byte of a response came.
func Response(err error, answered, reused bool) *Error {
	switch {
	case IsTimeout(err):
		return &Error{Class: Timeout, Type: ResponseTimeout, Err: err, Sent: true}
	case oversized.MatchString(err.Error()):
		return &Error{Class: BadResponse, Type: ResponseHeaderSize, Err: err, Sent: true}
	case answered && (errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)):
		return &Error{Class: BadResponse, Type: ResponseIncomplete, Err: err, Sent: true}
	case answered:
		return &Error{Class: BadResponse, Type: ProtocolError, Err: err, Sent: true}
	case !reused && RefusesCertificate(err):
		return Handshake(err)
	default:
		return &Error{Class: EmptyResponse, Type: ConnectionTerminated, Err: err, Sent: true, Stale: reused}
	}
}

// IsTimeout reports whether err is a network timeout.
func IsTimeout(err error) bool {
	netErr, ok := errors.AsType[net.Error](err)
	return ok && netErr.Timeout()
}

// IsNoSuchName reports whether DNS answered that a name has no records.
func IsNoSuchName(err error) bool {
	dns, ok := errors.AsType[*net.DNSError](err)
	return ok && dns.IsNotFound
}

func isCertificate(err error) bool {
	_, ok := errors.AsType[*tls.CertificateVerificationError](err)
	return ok
}

// RefusesCertificate reports whether err is the alert with which TLS 1.3 refuses a client's
// certificate. It comes once the request has been written, but the server has read none of that.
func RefusesCertificate(err error) bool {
	remote, ok := errors.AsType[*net.OpError](err)
	alerts := []tls.AlertError{40, 42, 43, 44, 45, 46, 48, 49, 51, 116} // RFC 8446, section 6
	return ok && remote.Op == "remote error" && slices.ContainsFunc(alerts, func(a tls.AlertError) bool { return a.Error() == remote.Err.Error() })
}

func isExhaustion(err error) bool {
	dns, isDNS := errors.AsType[*net.DNSError](err) // which keeps only the text of its cause
	return slices.ContainsFunc([]error{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS, syscall.EADDRINUSE, ErrNoPorts}, func(cause error) bool {
		return errors.Is(err, cause) || isDNS && strings.HasSuffix(dns.Err, cause.Error())
	})
}
