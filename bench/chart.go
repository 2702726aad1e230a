package main

import (
	"fmt"
	"html"
	"os"
	"path/filepath"
	"strings"
)

type bar struct {
	label string
	value float64
}

// barGroup is one panel, with a scale of its own.
type barGroup struct {
	title string
	bars  []bar
}

func drawChart(file, title string, groups []barGroup) {
	if *charts == "" {
		return
	}
	const panelWidth, labelWidth, barWidth, rowHeight = 420, 165, 195, 20
	var body strings.Builder
	top, bottom := 40, 40
	for i, group := range groups {
		if i%2 == 0 {
			top = bottom
		}
		x, y, largest := 16+i%2*panelWidth, top+18, 1e-9
		fmt.Fprintf(&body, `<text x="%d" y="%d" font-weight="600">%s</text>`+"\n", x, y, html.EscapeString(group.title))
		for _, b := range group.bars {
			largest = max(largest, b.value)
		}
		for _, b := range group.bars {
			y += rowHeight
			colour, width := "#a9b1bd", b.value/largest*barWidth
			if strings.HasPrefix(b.label, ours) {
				colour = "#1f7ae0"
			}
			fmt.Fprintf(&body, `<text x="%d" y="%d">%s</text><rect x="%d" y="%d" width="%.1f" height="14" fill="%s"/><text x="%.1f" y="%d">%g</text>`+"\n",
				x, y, html.EscapeString(b.label), x+labelWidth, y-12, width, colour, float64(x+labelWidth+5)+width, y, float64(int(b.value*10+0.5))/10)
		}
		bottom = max(bottom, y+16)
	}
	svg := fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13" fill="#1b2029">
<rect width="100%%" height="100%%" fill="#fff"/><text x="16" y="26" font-size="16" font-weight="600">%s</text>
%s</svg>
`, 2*panelWidth+24, bottom, html.EscapeString(title), body.String())
	check(os.WriteFile(filepath.Join(*charts, file), []byte(svg), 0o644))
}
