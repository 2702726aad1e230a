package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"time"
)

// getClient makes GETs on keep-alive connections. With thousands of clients giving up each second,
// net/http's three goroutines for each connection would fill the core that the load shares with the app.
type getClient struct {
	address string
	from    net.Addr // or nil

	lock sync.Mutex
	idle []net.Conn
}

// served reports whether a whole 200 came by the deadline.
func (c *getClient) served(target string, deadline time.Time) bool {
	for {
		conn := c.takeIdle()
		reused := conn != nil
		if !reused {
			var err error
			if conn, err = (&net.Dialer{LocalAddr: c.from, Deadline: deadline, KeepAlive: -1}).Dial("tcp", c.address); err != nil {
				return false
			}
		}
		res, err := c.get(conn, target, deadline)
		if err != nil || res.Close {
			_ = conn.Close()
		} else {
			c.putIdle(conn)
		}
		if res != nil || !reused || errors.Is(err, os.ErrDeadlineExceeded) { // or else it was closed while idle
			return err == nil && res.StatusCode == http.StatusOK
		}
	}
}

func (c *getClient) get(conn net.Conn, target string, deadline time.Time) (*http.Response, error) {
	check(conn.SetDeadline(deadline))
	if _, err := fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: %s\r\n\r\n", target, c.address); err != nil {
		return nil, err
	}
	res, err := http.ReadResponse(bufio.NewReaderSize(conn, 512), nil)
	if err != nil {
		return nil, err
	}
	defer res.Body.Close()
	_, err = io.Copy(io.Discard, res.Body)
	return res, err
}

func (c *getClient) takeIdle() (conn net.Conn) {
	c.lock.Lock()
	defer c.lock.Unlock()
	if last := len(c.idle) - 1; last >= 0 {
		conn, c.idle = c.idle[last], c.idle[:last]
	}
	return conn
}

func (c *getClient) putIdle(conn net.Conn) {
	c.lock.Lock()
	defer c.lock.Unlock()
	c.idle = append(c.idle, conn)
}

func (c *getClient) close() {
	for _, conn := range c.idle {
		_ = conn.Close()
	}
}
