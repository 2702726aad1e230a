package outcome

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"syscall"
)

// Causes with which the proxy cancels its own attempts.
var (
	ErrOvertaken = errors.New("another attempt was quicker")
	ErrDeadline  = errors.New("retry_timeout passed")
)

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
	case isCertificate(err): // QUIC connects and shakes hands in one step
		return Handshake(err)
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
	case answered:
		return &Error{Class: BadResponse, Type: ProtocolError, Err: err, Sent: true}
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
