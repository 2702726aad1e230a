package proxy

import (
	"cmp"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/dunglas/httpsfv"
	"golang.org/x/net/http/httpguts"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
)

func isHopByHop(name string) bool {
	switch name {
	case "Alt-Svc", "Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization",
		"Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade":
		return true
	}
	return false
}

// copyEndToEnd adds the fields of src that are not about its connection. It shares their values.
func copyEndToEnd(dst, src http.Header) {
	named := src["Connection"]
	if len(named) == 1 && named[0] == "keep-alive" {
		named = nil
	}
	wasEmpty := len(dst) == 0
	for name, values := range src {
		switch {
		case isHopByHop(name), named != nil && httpguts.HeaderValuesContainsToken(named, name):
		case wasEmpty:
			dst[name] = slices.Clip(values)
		default:
			addValues(dst, name, values)
		}
	}
}

// addValues never writes to an array that it was given, since another header may share it.
func addValues(header http.Header, name string, values []string) {
	if prior := header[name]; len(prior) > 0 {
		values = slices.Concat(prior, values)
	}
	header[name] = slices.Clip(values)
}

// addForwarded sets X-Forwarded-*. Earlier values count only from a trusted proxy.
func (x *exchange) addForwarded(header http.Header) {
	names := [...]string{"X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Host"}
	client, trusted, known := x.peer()
	x.values[0], x.values[1], x.values[2] = client, "http", x.in.Host
	if x.in.TLS != nil {
		x.values[1] = "https"
	}
	for i, name := range names {
		prior, present := header[name]
		switch {
		case !known:
			delete(header, name)
			continue
		case present && prior == nil: // an earlier handler's way to say "leave it out"
			continue
		case !trusted || len(prior) == 0:
		case i > 0:
			x.values[i] = cmp.Or(prior[len(prior)-1], x.values[i])
		default:
			if chain := strings.Join(prior, ", "); chain != "" && client != "" {
				x.values[0] = chain + ", " + client
			} else {
				x.values[0] = chain + client
			}
		}
		if i > 0 || x.values[0] != "" {
			header[name] = x.values[i : i+1 : i+1]
		}
	}
}

// peer returns the IP address that the request came from, which is "" for a trusted unix socket.
func (x *exchange) peer() (ip string, trusted, known bool) {
	trusted, _ = caddyhttp.GetVar(x.in.Context(), caddyhttp.TrustedProxyVarKey).(bool)
	if x.in.RemoteAddr == "@" {
		return "", trusted, trusted
	}
	ip, _, err := net.SplitHostPort(x.in.RemoteAddr)
	ip, _, _ = strings.Cut(ip, "%")
	if !trusted && len(x.trusted) > 0 {
		addr, _ := netip.ParseAddr(ip)
		trusted = slices.ContainsFunc(x.trusted, func(prefix netip.Prefix) bool { return prefix.Contains(addr) })
	}
	return ip, trusted, err == nil
}

func via(major, minor int) string {
	if major == 1 && minor == 1 {
		return "1.1 Caddy"
	}
	return strconv.Itoa(major) + "." + strconv.Itoa(minor) + " Caddy"
}

// spellWebSocketHeaders uses RFC 6455's letter case, which some peers insist on.
func spellWebSocketHeaders(header http.Header) {
	for _, name := range [...]string{"Accept", "Extensions", "Key", "Protocol", "Version"} {
		if values, ok := header["Sec-Websocket-"+name]; ok {
			delete(header, "Sec-Websocket-"+name)
			header["Sec-WebSocket-"+name] = values
		}
	}
}

// proxyStatus is an RFC 9209 field, after any valid one that the upstream sent.
func proxyStatus(name string, errorType outcome.Type, upstream http.Header) string {
	members, err := httpsfv.UnmarshalList(upstream.Values("Proxy-Status"))
	if err != nil || slices.ContainsFunc(members, func(m httpsfv.Member) bool {
		item, _ := m.(httpsfv.Item)
		_, isString := item.Value.(string)
		_, isToken := item.Value.(httpsfv.Token)
		return !isString && !isToken
	}) {
		members = nil
	}
	value, _ := httpsfv.Marshal(append(members, statusName(name))) // the name has passed CheckStatusName
	if errorType == outcome.IncrementalRefused {
		return value + ";error=" + string(errorType) // byte for byte as stock reports it
	}
	return value + "; error=" + string(errorType)
}

func statusName(name string) httpsfv.Item {
	item := httpsfv.NewItem(httpsfv.Token(cmp.Or(name, "Caddy")))
	if _, err := httpsfv.Marshal(item); err != nil {
		item.Value = name
	}
	return item
}

// CheckStatusName reports whether name can stand in a Proxy-Status header.
func CheckStatusName(name string) error {
	_, err := httpsfv.Marshal(statusName(name))
	return err
}
