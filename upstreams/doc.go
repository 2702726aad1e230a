// Package upstreams knows where requests can go, and chooses among those places.
//
// A [Pool] is one config's view of its backends. What has been learned about
// each upstream lives in a [Host], in a ledger that a pool hands on to its
// successor, so a reload forgets nothing. One lock, the ledger's, guards the
// hosts and every pool that shares them: choosing and counting are one step.
//
// A request makes a [Selection], and takes a [Lease] for each attempt.
package upstreams
