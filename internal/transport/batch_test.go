package transport

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"
)

func TestBatchedWritesAllArriveInOrder(t *testing.T) {
	for seed := range uint64(50) {
		synctest.Test(t, func(t *testing.T) {
			ours, theirs := net.Pipe()
			socket, random := &tracedSocket{Conn: ours}, rand.NewChaCha8([32]byte{byte(seed)})
			var sent, got bytes.Buffer
			go func() { _, _ = io.Copy(&got, theirs) }()
			for range 100 {
				piece := make([]byte, random.Uint64()%(1<<(random.Uint64()%17)))
				_, _ = random.Read(piece)
				sent.Write(piece)
				if n, err := socket.writeBatched(piece, random.Uint64()%8 > 0); n != len(piece) || err != nil {
					t.Fatal(n, err)
				}
				clear(piece) // it is the caller's again
			}
			synctest.Wait()
			if !bytes.Equal(got.Bytes(), sent.Bytes()) {
				t.Errorf("seed %d: %d bytes arrived of %d, or in another order", seed, got.Len(), sent.Len())
			}
			_ = socket.Close()
		})
	}
}

func TestBatchThatCannotBeWrittenClosesItsSocket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ours, theirs := net.Pipe()
		socket := &tracedSocket{Conn: ours}
		_ = ours.SetWriteDeadline(time.Now().Add(time.Second))
		if _, err := socket.writeBatched([]byte("first"), true); err != nil {
			t.Fatal(err)
		}
		time.Sleep(2 * time.Second)
		_, readErr := theirs.Read(make([]byte, 1))
		_, writeErr := socket.writeBatched([]byte("second"), true)
		if !errors.Is(readErr, io.EOF) || !os.IsTimeout(writeErr) || !os.IsTimeout(*socket.readErr.Load()) {
			t.Errorf("the peer read %v, and the next write gave %v", readErr, writeErr)
		}
	})
}
