package healthcheck

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"

	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/proto"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/transport"
)

const (
	grpcPrefixSize = 5 // a flag for compression, then the length
	maxGRPCAnswer  = 4 << 10
)

// askGRPC makes the call by hand, so that it goes through the pool's own transport.
func (p *Probe) askGRPC(ctx context.Context, endpoint *transport.Endpoint) error {
	message, err := proto.Marshal(&grpc_health_v1.HealthCheckRequest{Service: p.service})
	if err != nil {
		return err
	}
	frame := append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), message...)
	req, err := p.newRequest(ctx, endpoint, http.MethodPost, &url.URL{Path: grpc_health_v1.Health_Check_FullMethodName}, frame)
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/grpc")
	req.Header.Set("Te", "trailers")
	res, err := sender{p.client, endpoint}.RoundTrip(req)
	if err != nil {
		return err
	}
	defer res.Body.Close()
	if res.StatusCode != http.StatusOK {
		return fmt.Errorf("HTTP status %d", res.StatusCode)
	}
	frame, err = readBody(res, maxGRPCAnswer)
	if err != nil {
		return err
	}
	if status := cmp.Or(res.Trailer.Get("Grpc-Status"), res.Header.Get("Grpc-Status")); status != "0" {
		code, err := strconv.ParseUint(status, 10, 8)
		if err != nil {
			return errors.New("no valid gRPC status")
		}
		return fmt.Errorf("gRPC status %d", code)
	}
	var answer grpc_health_v1.HealthCheckResponse
	if len(frame) < grpcPrefixSize || proto.Unmarshal(frame[grpcPrefixSize:], &answer) != nil {
		return errors.New("malformed answer")
	}
	if answer.GetStatus() != grpc_health_v1.HealthCheckResponse_SERVING {
		return errors.New(answer.GetStatus().String())
	}
	return nil
}
