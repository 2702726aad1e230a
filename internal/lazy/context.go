// Package lazy has a cancellable context that costs nothing until it is watched.
package lazy

import (
	"context"
	"sync"
	"sync/atomic"
)

// WithCancelCause is context's, but joins its parent only once Done is called or it is given a cause. Most attempts
// end before either, and joining is 3% of a request's CPU. Until then, a cancel with no cause does nothing.
func WithCancelCause(parent context.Context) (context.Context, context.CancelCauseFunc) {
	c := &lazyContext{Context: parent}
	return c, func(cause error) {
		if cause != nil || c.joined.Load() {
			c.join()
			c.cancel(cause)
		}
	}
}

type lazyContext struct {
	context.Context // the parent

	once   sync.Once
	joined atomic.Bool
	child  context.Context
	cancel context.CancelCauseFunc
}

func (c *lazyContext) join() {
	c.once.Do(func() {
		c.child, c.cancel = context.WithCancelCause(c.Context)
		c.joined.Store(true)
	})
}

func (c *lazyContext) current() context.Context {
	if c.joined.Load() {
		return c.child
	}
	return c.Context
}

func (c *lazyContext) Done() <-chan struct{} {
	c.join()
	return c.child.Done()
}

func (c *lazyContext) Err() error        { return c.current().Err() }
func (c *lazyContext) Value(key any) any { return c.current().Value(key) }
