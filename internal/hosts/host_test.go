package hosts

import (
	"fmt"
	"testing"
	"time"
)

func TestSlowStartRisesFromATenth(t *testing.T) {
	start := time.Now()
	h := Host{warmingSince: start}
	if got := fmt.Sprintf("%.2f %.2f %.2f", h.Warmth(time.Minute, start), h.Warmth(time.Minute, start.Add(30*time.Second)), h.Warmth(time.Minute, start.Add(time.Hour))); got != "0.10 0.55 1.00" {
		t.Error(got)
	}
}
