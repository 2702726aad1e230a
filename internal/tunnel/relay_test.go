package tunnel

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
)

func frame(size int, masked bool) []byte {
	header := []byte{0x82, byte(size)}
	if size > 0xffff {
		header = binary.BigEndian.AppendUint64([]byte{0x82, 127}, uint64(size))
	} else if size > 125 {
		header = binary.BigEndian.AppendUint16([]byte{0x82, 126}, uint16(size))
	}
	if masked {
		header[1] |= 0x80
		size += 4
	}
	return append(header, bytes.Repeat([]byte{0x7e}, size)...)
}

// However the stream is cut up, a close frame goes out between frames and nowhere else.
func FuzzCloseFrameNeverSplitsAFrame(f *testing.F) {
	for _, size := range []uint32{0, 125, 126, 0xffff, 0x10000} {
		for _, cut := range []uint32{0, 1, 2, 3, size + 2, size + 4, size + 8, size + 14} {
			f.Add(size, cut, uint8(size), size%2 == 0)
		}
	}
	f.Fuzz(func(t *testing.T, size, cut uint32, step uint8, masked bool) {
		first := frame(int(size%200_000), masked)
		stream := slices.Concat(first, frame(3, !masked))
		sent := stream[:int(cut)%(len(stream)+1)]
		var out bytes.Buffer
		r := relay{dst: &out, tracksFrames: true}
		for piece := range slices.Chunk(sent, int(step)+1) {
			_, _ = r.Write(piece)
		}
		r.goAway()
		between := len(sent) == 0 || len(sent) == len(first) || len(sent) == len(stream)
		if added := out.String()[len(sent):]; between != (added == "\x88\x02\x03\xe9") || !between && added != "" {
			t.Errorf("after %d of %d bytes, added %q", len(sent), len(first), added)
		}
	})
}
