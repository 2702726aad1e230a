package balance

import (
	"math/rand/v2"
	"net/http"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
	"github.com/cespare/xxhash/v2"
)

// Request is what the policies know of one request, and the source of its randomness. It must not be copied.
type Request struct {
	Random rand.Rand
	// Token is the affinity cookie that it came with, or "".
	Token string
	// Explores is true if it may be used to find out how an upstream is doing.
	Explores bool
	// Rescuable is true if it would go to another upstream too, were it stuck.
	Rescuable bool
	// Picks counts the pool's choices so far.
	Picks uint64

	source   rand.PCG
	draw     uint64 // for StableRandom; from the key, under a hash policy
	key      string
	hashedBy *Policy
	sticky   *Policy
}

// Seed fixes every random choice for the request.
func (r *Request) Seed(seed uint64) {
	r.source.Seed(seed, 0)
	r.Random = *rand.New(&r.source)
	r.draw = r.source.Uint64()
}

// Read takes from req what the policy needs.
func (r *Request) Read(p *Policy, req *http.Request) {
	r.hashedBy, r.sticky, r.Token = nil, nil, ""
	for ; p != nil && r.hashedBy == nil; p = p.fallback {
		if p.kind == cookie && r.sticky == nil {
			r.sticky = p
			if c, err := req.Cookie(p.cookie.Name); err == nil {
				r.Token = c.Value
			}
		} else if p.kind == hashed {
			if key, ok := p.key(req); ok {
				r.hashedBy, r.key, r.draw = p, key, xxhash.Sum64String(key)
			}
		}
	}
}

// StableRandom is a number between 0 and 1 that is fixed for this request and name, and for a hash policy's key.
func (r *Request) StableRandom(name string) float64 { return stableRandom(r.draw, name) }

// ClientRandom is one that is fixed for the request's client address and name.
func ClientRandom(req *http.Request, name string) float64 {
	client, _ := caddyhttp.GetVar(req.Context(), caddyhttp.ClientIPVarKey).(string)
	return stableRandom(xxhash.Sum64String(client), name)
}

func stableRandom(draw uint64, name string) float64 {
	x := rand.NewPCG(draw, xxhash.Sum64String(name)).Uint64()
	return (float64(x>>11) + 0.5) / (1 << 53)
}

// SetCookie gives the client the affinity cookie of the upstream that served, unless it has that.
func (r *Request) SetCookie(served *Candidate, req *http.Request, w http.ResponseWriter) {
	if r.sticky != nil && served.Token != r.Token {
		r.sticky.cookie.Select(reverseproxy.UpstreamPool{{Dial: served.Dial, Host: new(reverseproxy.Host)}}, req, w)
	}
}
