// Package outcome names the ways in which a request can fail to get a response.
package outcome

import (
	"cmp"
	"errors"
	"maps"
	"net/http"
	"slices"
	"syscall"
)

// Class says what went wrong, judged by what happened on the wire.
type Class string

// The first six are an upstream's failures, named as in retry_on.
const (
	Connect       Class = "connect"
	TLS           Class = "tls"
	EmptyResponse Class = "empty_response"
	BadResponse   Class = "bad_response"
	CutResponse   Class = "cut_response"
	Timeout       Class = "timeout"

	BadRequest Class = "bad_request" // the request itself cannot be forwarded
	Local      Class = "local"       // this machine is out of descriptors, ports or memory
	Canceled   Class = "canceled"    // the client left
	Overtaken  Class = "overtaken"   // another attempt won a race or a hedge
	Deadline   Class = "deadline"    // retry_timeout passed
	NoUpstream Class = "no_upstream" // there was nowhere to send it
)

// UpstreamFaults are the classes that count against an upstream.
var UpstreamFaults = []Class{Connect, TLS, EmptyResponse, BadResponse, CutResponse, Timeout}

// Type is an error type of the Proxy-Status header (RFC 9209).
type Type string

// The types that the proxy reports.
const (
	DestinationNotFound    Type = "destination_not_found"
	DestinationUnavailable Type = "destination_unavailable"
	DestinationUnroutable  Type = "destination_ip_unroutable"
	ConnectionLimit        Type = "connection_limit_reached"
	ConnectionRefused      Type = "connection_refused"
	ConnectionTimeout      Type = "connection_timeout"
	ConnectionTerminated   Type = "connection_terminated"
	DNSError               Type = "dns_error"
	DNSTimeout             Type = "dns_timeout"
	TLSCertificateError    Type = "tls_certificate_error"
	TLSProtocolError       Type = "tls_protocol_error"
	ProtocolError          Type = "http_protocol_error"
	ResponseIncomplete     Type = "http_response_incomplete"
	ResponseHeaderSize     Type = "http_response_header_section_size"
	InternalError          Type = "proxy_internal_error"
	ResponseTimeout        Type = "http_response_timeout"
	RequestError           Type = "http_request_error"
	IncrementalRefused     Type = "incremental_refused"
)

var statuses = map[Type]int{
	DestinationNotFound:    http.StatusInternalServerError,
	DestinationUnavailable: http.StatusServiceUnavailable,
	DestinationUnroutable:  http.StatusBadGateway,
	ConnectionLimit:        http.StatusServiceUnavailable,
	ConnectionRefused:      http.StatusBadGateway,
	ConnectionTimeout:      http.StatusBadGateway,
	ConnectionTerminated:   http.StatusBadGateway,
	DNSError:               http.StatusBadGateway,
	DNSTimeout:             http.StatusBadGateway,
	TLSCertificateError:    http.StatusBadGateway,
	TLSProtocolError:       http.StatusBadGateway,
	ProtocolError:          http.StatusBadGateway,
	ResponseIncomplete:     http.StatusBadGateway,
	ResponseHeaderSize:     http.StatusBadGateway,
	InternalError:          http.StatusBadGateway,
	ResponseTimeout:        http.StatusGatewayTimeout,
	RequestError:           http.StatusBadRequest,
	IncrementalRefused:     http.StatusNotImplemented,
}

// Types lists every type, sorted.
func Types() []Type { return slices.Sorted(maps.Keys(statuses)) }

// Status is the type's default HTTP status, or 0 for an unknown type.
func (t Type) Status() int { return statuses[t] }

// Error is a failure to get a response header.
type Error struct {
	Class Class
	Type  Type
	Err   error

	// Sent is false only if the upstream cannot have acted on the request.
	Sent bool
	// Stale is true if the failure looks like a reused connection
	// that the upstream closed just as the request went out.
	Stale bool
	// Refused is true if a live HTTP/2 or HTTP/3 upstream turned the request away unprocessed.
	Refused bool
	// Running is not nil if the request could not be taken back. It is closed when the upstream is done with it.
	Running <-chan struct{}
}

// Status is the status for the client: the one that error_status gives, or else stock's.
func (e *Error) Status(overrides map[Type]int) int {
	status := overrides[e.Type]
	switch {
	case e.Type == ResponseIncomplete, e.Type == ResponseHeaderSize: // kinds of protocol error
		status = cmp.Or(status, overrides[ProtocolError])
	case e.Type == ConnectionTimeout && e.Class == TLS:
		status = cmp.Or(status, http.StatusGatewayTimeout)
	}
	return cmp.Or(status, e.Type.Status())
}

func (e *Error) Error() string {
	if e.Class == NoUpstream {
		return e.Err.Error()
	}
	return string(e.Class) + ": " + Brief(e.Err)
}

func (e *Error) Unwrap() error { return e.Err }

// UpstreamFault reports whether the failure counts against the upstream.
func (e *Error) UpstreamFault() bool { return slices.Contains(UpstreamFaults, e.Class) }

// Retryable reports whether another attempt could do better.
func (e *Error) Retryable() bool { return e.Class == Local || e.UpstreamFault() }

// Unreachable reports whether no usable connection could be made.
func (e *Error) Unreachable() bool { return e.Class == Connect || e.Class == TLS }

// HungUp reports whether the connection ended before the response did, as it does when an upstream dies.
func (e *Error) HungUp() bool { return e.Class == EmptyResponse || e.Type == ResponseIncomplete }

// BacklogFull reports whether a unix socket is listening, and has no room for another connection.
func (e *Error) BacklogFull() bool { return errors.Is(e.Err, syscall.EAGAIN) }

// Refusal is the error for a request that has no upstream to go to.
func Refusal(t Type, why string) *Error {
	return &Error{Class: NoUpstream, Type: t, Err: errors.New(why)}
}

// Refused is the error for a stream that the upstream turned away unprocessed.
func Refused(err error) *Error {
	return &Error{Class: Connect, Type: ConnectionRefused, Err: err, Refused: true}
}

// Cut is the error for a response that broke after its header.
func Cut(err error) *Error {
	e := &Error{Class: CutResponse, Type: ResponseIncomplete, Err: err, Sent: true}
	if IsTimeout(err) {
		e.Type = ResponseTimeout
	}
	return e
}

// Invalid is the error for a request that no upstream should be given.
func Invalid(err error) *Error {
	return &Error{Class: BadRequest, Type: RequestError, Err: err}
}
