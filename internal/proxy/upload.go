package proxy

import (
	"net/http"
	"time"
)

const (
	// Some clients stop uploading when they have the response, so its end is kept from them for a while.
	// An upstream that refused the request gets as long as net/http allows.
	acceptedUploadWait = time.Second
	refusedUploadWait  = 50 * time.Millisecond

	// How long an upload of known length may then make no progress.
	maxUploadStall = 10 * time.Second
)

// awaitUpload gives the request's body time to reach an upstream that answered
// before it had read it, and reports whether the upload should still go on.
func (x *exchange) awaitUpload() (goesOn bool) {
	if x.uploaded == nil {
		return false
	}
	if x.final.Response.StatusCode >= http.StatusBadRequest {
		x.uploadEndsWithin(refusedUploadWait)
		return false
	}
	return !x.uploadEndsWithin(acceptedUploadWait)
}

// finishUpload follows a response that has been written whole. Returning would cut
// the upload short, though the client has been told that it was accepted.
func (x *exchange) finishUpload(w http.ResponseWriter) {
	if x.uploaded == nil {
		return
	}
	read := x.body.State().Read
	if !x.awaitUpload() {
		return
	}
	_ = http.NewResponseController(w).Flush() // if the client has gone, the upload ends
	// A body of unknown length may be a stream, whose client is waiting for the response to end.
	stall := acceptedUploadWait
	if x.out.ContentLength > 0 {
		read, stall = -1, maxUploadStall
	}
	for x.body.State().Read > read {
		read = x.body.State().Read
		if x.uploadEndsWithin(stall) {
			return
		}
	}
}

func (x *exchange) uploadEndsWithin(limit time.Duration) bool {
	select {
	case <-x.uploaded:
	case <-x.in.Context().Done():
	case <-time.After(limit):
		return false
	}
	return true
}
