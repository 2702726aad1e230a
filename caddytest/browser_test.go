package caddytest

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"
)

// browser is one tab of a headless Chromium, driven through its debugging protocol.
type browser struct {
	t      *testing.T
	conn   *websocket.Conn
	lastID int
}

func startBrowser(t *testing.T) *browser {
	profile := t.TempDir()
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--remote-debugging-port=0", "--user-data-dir=" + profile, "about:blank",
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // it will not start as root otherwise
	}
	var output lockedBuffer
	cmd := exec.Command(needs(t, "chromium", "chromium-browser", "google-chrome"), args...)
	cmd.Stderr, cmd.SysProcAttr = &output, &syscall.SysProcAttr{Setpgid: true}
	check(cmd.Start())
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) // with its helpers
		_ = cmd.Wait()
		eventually(t, "they have let go of the profile", func() bool { return os.RemoveAll(profile) == nil })
	})
	var tabs []struct{ Type, WebSocketDebuggerURL string }
	for deadline := time.Now().Add(4 * patience); len(tabs) == 0 && time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if address := regexp.MustCompile(`ws://(127.0.0.1:\d+)/`).FindStringSubmatch(output.String()); address != nil {
			check(json.Unmarshal([]byte(replyOf(must(http.Get("http://"+address[1]+"/json"))).body), &tabs))
			tabs = slices.DeleteFunc(tabs, func(tab struct{ Type, WebSocketDebuggerURL string }) bool { return tab.Type != "page" })
		}
	}
	if len(tabs) == 0 {
		t.Fatal("Chromium did not start:", output.String())
	}
	conn, _, err := websocket.Dial(t.Context(), tabs[0].WebSocketDebuggerURL, nil)
	check(err)
	conn.SetReadLimit(-1)
	return &browser{t: t, conn: conn}
}

// call takes its parameters as JSON.
func (b *browser) call(method, parameters string) json.RawMessage {
	ctx, cancel := context.WithTimeout(b.t.Context(), 4*patience)
	defer cancel()
	b.lastID++
	check(b.conn.Write(ctx, websocket.MessageText, fmt.Appendf(nil, `{"id": %d, "method": %q, "params": %s}`, b.lastID, method, parameters)))
	for {
		var answer struct {
			ID     int
			Result json.RawMessage
		}
		if err := wsjson.Read(ctx, b.conn, &answer); err != nil {
			b.t.Fatal(method, err)
		} else if answer.ID == b.lastID {
			return answer.Result
		}
	}
}

// eval returns the value of the script's last statement, or what it threw.
func (b *browser) eval(script string) string {
	var answer struct {
		Result struct{ Value, Description string }
	}
	check(json.Unmarshal(b.call("Runtime.evaluate", fmt.Sprintf(`{"expression": %s}`, must(json.Marshal("String(eval("+string(must(json.Marshal(script)))+"))")))), &answer))
	return answer.Result.Value + answer.Result.Description
}

func (b *browser) await(text string) {
	b.t.Helper()
	eventually(b.t, "the page says "+text, func() bool { return strings.Contains(b.eval("document.body?.innerText"), text) })
}

func (b *browser) open(url string) {
	b.t.Helper()
	b.call("Page.navigate", fmt.Sprintf(`{"url": %q}`, url))
	b.await("Requests in the last")
}

func (b *browser) resize(width, height int) {
	b.call("Emulation.setDeviceMetricsOverride", fmt.Sprintf(`{"width": %d, "height": %d, "deviceScaleFactor": 1, "mobile": false}`, width, height))
}

func (b *browser) setScheme(scheme string) {
	b.call("Emulation.setEmulatedMedia", fmt.Sprintf(`{"features": [{"name": "prefers-color-scheme", "value": %q}]}`, scheme))
}

func (b *browser) filter(text string) {
	b.eval(fmt.Sprintf(`$("filter").value = %q; $("filter").dispatchEvent(new Event("input"))`, text))
}

// texts joins those of the elements that a selector finds.
func (b *browser) texts(selector string) string {
	return b.eval(fmt.Sprintf(`[...document.querySelectorAll(%q)].map(e => e.textContent).join(" ")`, selector))
}

func (b *browser) awaitPoll() {
	b.t.Helper()
	before := b.eval("loadedAt")
	eventually(b.t, "the page has new data", func() bool { return b.eval("loadedAt") != before })
}
