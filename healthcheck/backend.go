package healthcheck

import (
	"cmp"
	"encoding/json"
)

// With returns a pool's checks with a backend's own options in their place. Either may be nil.
func (c *Config) With(own *Config) *Config {
	merged := new(Config)
	overlay := func(from *Config) {
		encoded, _ := json.Marshal(from) // plain data, with what is not set left out
		_ = json.Unmarshal(encoded, merged)
	}
	overlay(cmp.Or(c, new(Config)))
	own = cmp.Or(own, new(Config))
	// The options of another type of probe are not inherited.
	switch a, mine := merged.active(), own.active(); {
	case mine.Type != "" && mine.Type != HTTP:
		a.URI, a.Path, a.Method, a.Body, a.ExpectStatus, a.ExpectBody, a.FollowRedirects, a.GRPCService = "", "", "", "", 0, "", false, ""
	case mine.Type == HTTP, mine.URI != "" && a.Type != HTTP:
		a.Type, a.GRPCService = "", ""
	}
	if own.active().Port != 0 {
		merged.active().Upstream = ""
	}
	overlay(own)
	return merged
}
