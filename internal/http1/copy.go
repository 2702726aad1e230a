package http1

import (
	"io"
	"slices"
	"sync"
)

// maxWrite fits one of the kernel's 64 KiB packets, headers included.
// A write of 64 KiB would be followed by a second, tiny packet.
const maxWrite = 62 << 10

var (
	bufferSizes = [...]int{1 << 10, 4 << 10, 32 << 10, 2 * maxWrite}
	buffers     [len(bufferSizes)]sync.Pool
)

func takeBuffer(tier int) *[]byte {
	if buf, ok := buffers[tier].Get().(*[]byte); ok {
		return buf
	}
	return new(make([]byte, bufferSizes[tier]))
}

// Copy writes src to dst piece by piece, and says which side failed. Its pooled
// buffer follows the flow: small for an idle stream, large for a bulk transfer.
// size is src's length, or -1 if that is unknown.
func Copy(dst io.Writer, src io.Reader, size int64) (readErr, writeErr error) {
	if size > int64(bufferSizes[1]) {
		return copyFrom(2, dst, src)
	}
	return copyFrom(1, dst, src)
}

// CopyMessages is Copy for a connection that is mostly idle.
func CopyMessages(dst io.Writer, src io.Reader) (readErr, writeErr error) {
	return copyFrom(0, dst, src)
}

func copyFrom(smallest int, dst io.Writer, src io.Reader) (readErr, writeErr error) {
	tier := smallest
	buf := takeBuffer(tier)
	defer func() { buffers[tier].Put(buf) }()
	for {
		n, err := src.Read(*buf)
		for piece := range slices.Chunk((*buf)[:n], maxWrite) {
			if _, err := dst.Write(piece); err != nil {
				return nil, err
			}
		}
		if err == io.EOF {
			return nil, nil
		} else if err != nil {
			return err, nil
		}
		next := tier
		if n > len(*buf)/2 {
			next = min(tier+1, len(buffers)-1)
		} else if tier > smallest && n <= bufferSizes[tier-1]/2 {
			next--
		}
		if next != tier {
			buffers[tier].Put(buf)
			tier, buf = next, takeBuffer(next)
		}
	}
}
