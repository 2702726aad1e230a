package proxy

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"
)

func init() {
	caddy.RegisterModule(copyResponse{})
	caddy.RegisterModule(copyResponseHeaders{})
}

type exchangeKey struct{}

// handleResponse runs a replace_status or a handle_response.
func (x *exchange) handleResponse(handler *caddyhttp.ResponseHandler, next caddyhttp.Handler) error {
	if handler.StatusCode != "" {
		return x.deliverAs(x.w, handler.StatusCode)
	}
	x.routed, x.inRoutes = true, true
	x.setAffinity()
	x.awaitUpload()
	x.handBack()
	r := x.in.WithContext(context.WithValue(x.in.Context(), exchangeKey{}, x))
	// The routes may go on to other handlers, this pool's among them, so an
	// upstream whose response they cannot copy is freed first.
	if !x.copiesResponse {
		x.run.Close()
	}
	x.answer(x.final.Response.StatusCode)
	if x.ending.status < http.StatusInternalServerError { // as with forward_auth, what the routes go on to do is not this pool's
		return handler.Routes.Compile(next).ServeHTTP(x.w, r)
	}
	w := caddyhttp.NewResponseRecorder(x.w, nil, nil)
	err := handler.Routes.Compile(next).ServeHTTP(w, r)
	if refusal, ok := errors.AsType[caddyhttp.HandlerError](err); ok {
		x.ending.status = cmp.Or(refusal.StatusCode, http.StatusInternalServerError)
	} else if err == nil {
		x.ending.status = cmp.Or(w.Status(), http.StatusOK)
	}
	return err
}

// deliverAs delivers the response with another status, or with its own for "" and 0.
func (x *exchange) deliverAs(w http.ResponseWriter, status caddyhttp.WeakString) error {
	code := 0
	if status != "" {
		var err error
		code, err = strconv.Atoi(x.repl.ReplaceAll(status.String(), ""))
		if err != nil {
			return caddyhttp.Error(http.StatusInternalServerError, err)
		}
	}
	if code == 0 {
		code = x.final.Response.StatusCode
	}
	return x.deliver(w, code)
}

func (p *Proxy) provisionResponseHandler(ctx caddy.Context, handler *caddyhttp.ResponseHandler) error {
	for _, route := range handler.Routes {
		for i, raw := range route.HandlersRaw {
			route.HandlersRaw[i] = p.swapCopyHandlers(raw)
		}
	}
	return handler.Provision(ctx)
}

// swapCopyHandlers puts our copy_response and copy_response_headers in place of stock's, which
// only work inside reverse_proxy. Those inside another proxy's routes are that proxy's.
func (p *Proxy) swapCopyHandlers(raw json.RawMessage) json.RawMessage {
	if !bytes.Contains(raw, []byte(`"copy_response`)) {
		return raw
	}
	var list []json.RawMessage
	if json.Unmarshal(raw, &list) == nil {
		for i := range list {
			list[i] = p.swapCopyHandlers(list[i])
		}
		raw, _ = json.Marshal(list) // it was JSON a moment ago
		return raw
	}
	var object map[string]json.RawMessage
	if json.Unmarshal(raw, &object) != nil {
		return raw
	}
	switch string(object["handler"]) {
	case `"reverse_proxy"`, `"resilient_proxy"`:
		return raw
	case `"copy_response"`:
		object["handler"], p.copiesResponse = json.RawMessage(`"resilient_copy_response"`), true
	case `"copy_response_headers"`:
		object["handler"] = json.RawMessage(`"resilient_copy_response_headers"`)
	default:
		for name := range object {
			object[name] = p.swapCopyHandlers(object[name])
		}
	}
	raw, _ = json.Marshal(object)
	return raw
}

var errOutsideProxy = caddyhttp.HandlerError{
	StatusCode: http.StatusInternalServerError,
	Err:        errors.New("a response can only be copied inside resilient_proxy's handle_response"),
}

// copyResponse is copy_response for resilient_proxy, which swaps it in. Configs do not name it.
type copyResponse struct {
	reverseproxy.CopyResponseHandler
}

// CaddyModule returns the Caddy module information.
func (copyResponse) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.resilient_copy_response", New: func() caddy.Module { return new(copyResponse) }}
}

func (c *copyResponse) ServeHTTP(w http.ResponseWriter, r *http.Request, _ caddyhttp.Handler) error {
	x, ok := r.Context().Value(exchangeKey{}).(*exchange)
	if !ok {
		return errOutsideProxy
	}
	return x.deliverAs(w, c.StatusCode)
}

// copyResponseHeaders is copy_response_headers for resilient_proxy, which swaps it in. Configs do not name it.
type copyResponseHeaders struct {
	reverseproxy.CopyResponseHeadersHandler
}

// CaddyModule returns the Caddy module information.
func (copyResponseHeaders) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.resilient_copy_response_headers", New: func() caddy.Module { return new(copyResponseHeaders) }}
}

func (c *copyResponseHeaders) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	x, ok := r.Context().Value(exchangeKey{}).(*exchange)
	if !ok {
		return errOutsideProxy
	}
	header := make(http.Header)
	copyEndToEnd(header, x.final.Response.Header.Clone())
	for name, values := range header {
		isName := func(field string) bool { return http.CanonicalHeaderKey(field) == name }
		if (len(c.Include) == 0 || slices.ContainsFunc(c.Include, isName)) && !slices.ContainsFunc(c.Exclude, isName) {
			addValues(w.Header(), name, values)
		}
	}
	return next.ServeHTTP(w, r)
}

var (
	_ caddyhttp.MiddlewareHandler = (*copyResponse)(nil)
	_ caddyhttp.MiddlewareHandler = (*copyResponseHeaders)(nil)
)
