package outcome

import (
	"errors"
	"net/url"
	"regexp"
	"strings"
	"unicode"
)

// quotation finds where Go's errors start to repeat the message that they could not parse.
var quotation = regexp.MustCompile(`(:? *\[?"| line:).*`)

// Brief is err's text, made safe to keep and show. It leaves out whatever
// the error quotes, since that may be a URL's query or a header's value.
func Brief(err error) string {
	const limit = 300
	if wrapper, ok := errors.AsType[*url.Error](err); ok {
		err = wrapper.Err
	}
	text := err.Error()
	if len(text) > limit {
		text = text[:limit] + "…"
	}
	return quotation.ReplaceAllString(Printable(text), "")
}

// Printable keeps text from breaking a line or steering a terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}
