package main

import (
	"net"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/protobuf/types/known/emptypb"
)

// With this as its only argument, the program is the gRPC app server.
const grpcRole = "grpc-server"

// emptyMessage is a call's body.
const emptyMessage = "\x00\x00\x00\x00\x00"

// serveGRPC reloads by starting a new server on its socket. It has no workers, so it recycles its connections.
func serveGRPC() {
	first := must(net.Listen("tcp", os.Getenv("ADDRESS")))
	socket := must(first.(*net.TCPListener).File())
	check(first.Close())
	posts := must(os.OpenFile(os.Getenv("POSTS"), os.O_APPEND|os.O_WRONLY, 0))
	limits := keepalive.ServerParameters{
		MaxConnectionIdle: idleTimeout,
		MaxConnectionAge:  time.Duration(must(strconv.Atoi(os.Getenv("MAX_REQUESTS")))) * time.Second / requestsPerSecond,
	}
	answer := func(_ any, stream grpc.ServerStream) error {
		if err := stream.RecvMsg(new(emptypb.Empty)); err != nil {
			return err
		}
		method, _ := grpc.MethodFromServerStream(stream)
		must(posts.WriteString(method + "\n"))
		time.Sleep(serviceTime)
		return stream.SendMsg(new(emptypb.Empty))
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGTERM)
	for {
		server, listener := grpc.NewServer(grpc.UnknownServiceHandler(answer), grpc.KeepaliveParams(limits)), must(net.FileListener(socket))
		go func() { _ = server.Serve(listener) }()
		if <-signals == syscall.SIGTERM {
			check(socket.Close())
			server.GracefulStop()
			return
		}
		go server.GracefulStop()
	}
}
