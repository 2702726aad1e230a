package mock

import (
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/miekg/dns"
)

// Outage is a way for a DNS server to fail.
type Outage int

// It works, answers SERVFAIL to every query or only to those for A records, or does not answer.
const (
	NoOutage Outage = iota
	ServerFailure
	FailureOfA
	Silence
)

// DNS is a name server on loopback. It rotates its answers, as real ones do.
type DNS struct {
	Address string
	servers []*dns.Server

	mu      sync.Mutex
	records map[string][]dns.RR
	outage  Outage
	queries int
}

// NewDNS starts a server, on UDP and TCP, that knows no names.
func NewDNS() (*DNS, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	d := &DNS{Address: listener.Addr().String(), records: make(map[string][]dns.RR)}
	packets, err := net.ListenPacket("udp", d.Address)
	if err != nil {
		_ = listener.Close()
		return NewDNS() // that port was free only for TCP
	}
	d.servers = []*dns.Server{{Listener: listener, Handler: d}, {PacketConn: packets, Handler: d}}
	for _, server := range d.servers {
		started := make(chan struct{})
		server.NotifyStartedFunc = func() { close(started) }
		go func() { _ = server.ActivateAndServe() }()
		<-started
	}
	return d, nil
}

// Set gives a name its records, such as "A 127.0.0.1". With none, it exists and has an empty answer.
func (d *DNS) Set(name string, records ...string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.records[name] = nil
	for _, record := range records {
		d.records[name] = append(d.records[name], must(dns.NewRR(name+" 1 IN "+record)))
	}
}

// Remove makes a name cease to exist.
func (d *DNS) Remove(name string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.records, name)
}

// Suffer begins or ends an outage.
func (d *DNS) Suffer(outage Outage) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.outage = outage
}

// Queries is how many the server has had.
func (d *DNS) Queries() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.queries
}

// ServeDNS implements dns.Handler.
func (d *DNS) ServeDNS(w dns.ResponseWriter, query *dns.Msg) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.queries++
	reply, question := new(dns.Msg).SetReply(query), query.Question[0]
	reply.Authoritative, reply.RecursionAvailable = true, true
	switch records, exists := d.records[strings.ToLower(question.Name)]; {
	case d.outage == Silence:
		return
	case d.outage == ServerFailure, d.outage == FailureOfA && question.Qtype == dns.TypeA:
		reply.Rcode = dns.RcodeServerFailure
	case !exists:
		reply.Rcode = dns.RcodeNameError
	case len(records) > 0:
		turn := d.queries % len(records)
		reply.Answer = slices.DeleteFunc(slices.Concat(records[turn:], records[:turn]), func(r dns.RR) bool { return r.Header().Rrtype != question.Qtype })
	}
	if w.LocalAddr().Network() == "udp" {
		reply.Truncate(dns.MinMsgSize)
	}
	_ = w.WriteMsg(reply)
}

// Close stops the server.
func (d *DNS) Close() {
	for _, server := range d.servers {
		_ = server.Shutdown()
	}
}
