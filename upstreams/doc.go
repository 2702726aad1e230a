// Package upstreams knows where requests can go, and chooses among those places.
//
// A [Pool] is one config's backends. What has been learned about each upstream is in a
// registry of hosts, which a pool hands on to its successor, so a reload forgets nothing.
// The registry's lock guards the pools too: choosing and counting are one step.
//
// A request makes a [Selection], and takes a [Lease] for each attempt.
package upstreams
