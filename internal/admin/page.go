package admin

import (
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"io"
	"net/http"
	"strings"
)

var (
	//go:embed page/index.html
	pageHTML string
	//go:embed page/style.css
	pageStyle string
	//go:embed page/patch.js
	pagePatch string
	//go:embed page/script.js
	pageView string

	pageScript = pagePatch + pageView
)

// servePage sends one self-contained page, whose policy lets it run nothing else and ask only this API.
func servePage(w http.ResponseWriter, _ *http.Request) error {
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.Header().Set("Content-Security-Policy", "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; "+
		"style-src "+hashSource(pageStyle)+"; script-src "+hashSource(pageScript))
	_, _ = io.WriteString(w, strings.NewReplacer("/*style*/", pageStyle, "/*script*/", pageScript).Replace(pageHTML))
	return nil
}

func hashSource(content string) string {
	sum := sha256.Sum256([]byte(content))
	return "'sha256-" + base64.StdEncoding.EncodeToString(sum[:]) + "'"
}
