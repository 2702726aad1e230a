package lazy

import (
	"context"
	"errors"
	"io"
	"testing"
)

func TestEndsWithItsOwnCauseOrItsParents(t *testing.T) {
	for _, watched := range []bool{false, true} {
		for _, byParent := range []bool{false, true} {
			parent, cancelParent := context.WithCancelCause(t.Context())
			ctx, cancel := WithCancelCause(parent)
			ended := make(chan struct{})
			if watched {
				context.AfterFunc(ctx, func() { close(ended) })
			}
			if ctx.Err() != nil {
				t.Fatal("it ended at once")
			}
			map[bool]context.CancelCauseFunc{true: cancelParent, false: cancel}[byParent](io.EOF)
			if watched {
				<-ended
			}
			if ctx.Err() == nil || !errors.Is(context.Cause(ctx), io.EOF) || (parent.Err() != nil) != byParent {
				t.Errorf("watched %v, by its parent %v: got %v", watched, byParent, context.Cause(ctx))
			}
			<-ctx.Done()
			cancelParent(nil)
		}
	}
}
