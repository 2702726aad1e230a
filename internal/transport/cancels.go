package transport

import "sync"

// cancels is a set of dials that can be ended together.
type cancels struct {
	clients sync.Map // *Client, by the *func() that ends its dial
}

func (s *cancels) add(c *Client, cancel func()) (remove func()) {
	s.clients.Store(&cancel, c)
	return func() { s.clients.Delete(&cancel) }
}

func (s *cancels) cancelAll(c *Client) {
	for cancel, client := range s.clients.Range {
		if client == c {
			(*cancel.(*func()))()
		}
	}
}
