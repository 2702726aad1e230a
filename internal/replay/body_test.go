package replay

import (
	"io"
	"net/http"
	"strings"
	"testing"
)

func TestBodyPastTheProcessCapStreamsAndIsNotReplayed(t *testing.T) {
	const size = 500 << 10
	if !Reserve(MaxRecorded - size - 100) {
		t.Fatal("the cap is already in use")
	}
	defer recorded.Add(size + 100 - MaxRecorded)
	content := strings.Repeat("x", size)
	for _, wantReplayable := range []bool{true, false} {
		b := NewBody(&http.Request{Body: io.NopCloser(strings.NewReader(content))}, size, 1<<20, new([]byte))
		defer b.Release(0)
		b.Record()
		source, _ := b.Open(nil)
		if got, err := io.ReadAll(source); string(got) != content || b.State().Replayable != wantReplayable || Recorded() > MaxRecorded {
			t.Errorf("read %d bytes (%v), replayable %v, %d recorded", len(got), err, b.State().Replayable, Recorded())
		}
	}
}
