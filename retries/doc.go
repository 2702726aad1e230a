// Package retries is the attempt loop: it takes a request from upstream to
// upstream until there is an answer worth giving, or no safe way to try again.
//
// Its one invariant: a request that may have reached an upstream is sent again
// only if its method is safe or the operator said so, and then with the same bytes.
package retries
