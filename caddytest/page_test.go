package caddytest

import (
	"bufio"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
)

// servePage runs the page command.
func (c *instance) servePage() (url string, stop func()) {
	var output lockedBuffer
	relay := command(c.t, "caddy", "resilient-proxy", "page", "--address", c.admin)
	relay.Stdout = &output
	check(relay.Start())
	stop = sync.OnceFunc(func() {
		check(relay.Process.Kill())
		_ = relay.Wait()
	})
	c.t.Cleanup(stop)
	eventually(c.t, "the page is served", func() bool {
		url = regexp.MustCompile(`http://\S+/`).FindString(output.String())
		return url != ""
	})
	return url, stop
}

// The tests of the page share one browser, which is slow to start.
func TestStatusPage(t *testing.T) {
	t.Parallel()
	b := startBrowser(t)
	for name, test := range map[string]func(*testing.T, *browser){
		"text stays text": testPageShowsTextAsText, "changes": testPageWhileItsDataChanges, "long lists": testPageWithLongLists,
		"layout": testPageIsReadable, "stale": testPageSaysWhenItIsStale,
	} {
		t.Run(name, func(t *testing.T) {
			b.t = t
			b.resize(1400, 700)
			b.call("Page.navigate", `{"url": "about:blank"}`)
			test(t, b)
		})
	}
}

func testPageShowsTextAsText(t *testing.T, b *browser) {
	// A forward proxy's refusal is among the few errors that repeat a peer's own words.
	hostile, proxy := inline.dead(t, "A"), rawUpstream(t, func(conn net.Conn, in *bufio.Reader) {
		_, _ = http.ReadRequest(in)
		says("HTTP/1.1 502 <img/src=x/onerror=document.title='run'><b>bold</b>\r\n\r\n")(conn)
	})
	c := startCaddy(t, "resilient_proxy https://%s {\nname <i>api\n%s\n}", hostile, inline.with("network_proxy url http://"+proxy.address))
	c.get("/bad").expect(t, 502)
	contains(t, c.api("GET", "/").expect(t, 200).header.Get("Content-Security-Policy"), "default-src 'none'")
	url, _ := c.servePage()
	c.fetch("GET", url+"pools", "", "Host: elsewhere.test").expect(t, 404)
	c.fetch("POST", url+"drain?upstream="+hostile.address, "").expect(t, 404)
	b.open(url)
	contains(t, b.texts("main"), hostile.address, "<i>api", "<b>bold</b>", "1 failed", c.address)
	equal(t, "markup from the upstream", b.eval(`document.querySelector("img, h2 i") + document.title`), "null(1) resilient_proxy")
}

func testPageWhileItsDataChanges(t *testing.T, b *browser) {
	first, second, green := newUpstreams(t)
	const probed = "health_check connect\nhealth_interval 50ms"
	c := startCaddy(t, "resilient_proxy /a %s {\nname a\n%s\n}\nresilient_proxy /also %[1]s {\nname also\n}\n%[3]s", first, probed, fmt.Sprintf(blueGreen, second, green, probed))
	url, _ := c.servePage()
	b.open(url)
	contains(t, b.texts("#summary"), "3 pools", "3 healthy")
	b.eval(`window.rewrites = 0; new MutationObserver(() => rewrites++).observe($("summary"), {subtree: true, childList: true, characterData: true, attributes: true})`)
	b.awaitPoll()
	equal(t, "changes to the live region", b.eval("rewrites"), "0")

	// Its clock is an hour out, and its text is selected, when the last pool's upstream stops.
	b.eval(`const real = Date.now; Date.now = () => real() + 3600e3;
		window.row = document.querySelector("section:last-of-type tr:has(.address)"); window.place = row.getBoundingClientRect().top;
		getSelection().setBaseAndExtent(row.cells[0].firstChild, 0, row.cells[1].firstChild.firstChild, 7)`)
	second.stop()
	b.await("connection refused")
	equal(t, "the selection", strings.Join(strings.Fields(b.eval("getSelection()")), " "), second.address+" unhealthy")
	equal(t, "the order", b.texts("h2"), "a also shop")
	equal(t, "the row has stayed", b.eval("row.isConnected && row.getBoundingClientRect().top === place"), "true")
	equal(t, "its age", regexp.MustCompile(`\d:\d\d:\d\d.* \d+s$`).MatchString(b.eval("row.cells[3].textContent")), true)
	b.eval(`$("sort").click()`)
	equal(t, "the order", b.texts("h2"), "shop a also")

	b.filter("unhealthy")
	b.eval(`window.summary = document.querySelector("summary"); summary.click(); summary.focus()`)
	second.start()
	b.await("3 healthy")
	equal(t, "it is open, and has the focus", b.eval("summary.parentNode.open && document.activeElement === summary"), "true")

	go c.fetch("POST", "http://"+c.admin+"/resilient_proxy/pools/shop/switch?backend=green&over=1h", "")
	b.await("switching to green: 5%")
	c.succeeds("switch shop --reset")
	c.succeeds("drain " + second.address)
	go c.post()
	b.await("1 request waiting")
	second.stop()
	b.await("drain requested, and it fails its check")
}

func testPageWithLongLists(t *testing.T, b *browser) {
	broken, ready := newUpstream(t, "A").does(answers(500, "")), newUpstream(t, "B").on("/ready", answers(503, ""))
	c := startCaddy(t, "resilient_proxy {\nname many\nlb_policy first\nbackend wide %s 127.0.0.1:1-1000\nbackend spare %s {\npriority 1\nready_uri /ready\n}\n}", broken, ready)
	for port := range 20 {
		c.api("POST", fmt.Sprint("/drain?upstream=127.0.0.1:", port+1)).expect(t, 200)
	}
	c.tally(10)
	c.awaitState(ready, "not_ready")
	url, _ := c.servePage()
	b.open(url)
	contains(t, b.texts("body"), "980 healthy", "20 drained", "1 failing", "Show 986 more upstreams")
	equal(t, "the first row", strings.Fields(b.texts(".address"))[0], broken.address)
	b.eval(`window.more = document.querySelector("main button")`)
	b.awaitPoll()
	b.eval("more.click()")
	equal(t, "rows", len(strings.Fields(b.texts(".address"))), 1002)
	for text, want := range map[string]string{"not_ready": ready.address, "not ready": ready.address, "SPARE": ready.address, "status 500": broken.address, "nothing": ""} {
		b.filter(text)
		equal(t, "rows for "+text, b.texts(".address"), want)
	}
	b.filter("127")
	equal(t, "rows that a key draws", len(strings.Fields(b.texts(".address"))), 16)
}

// leastContrast is among the badges and the faint text. A canvas turns any colour into sRGB.
const leastContrast = `const canvas = new OffscreenCanvas(1, 1).getContext("2d");
	const light = color => {
		canvas.fillStyle = color;
		canvas.fillRect(0, 0, 1, 1);
		const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(c => c / 255).map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
		return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
	};
	Math.min(...["healthy", "bad", "warn", "calm", "faint"].map(name => {
		const style = getComputedStyle($("summary").appendChild(Object.assign(document.createElement("span"), {className: "badge " + name})));
		const ratio = light(style.color) / light(style.backgroundColor);
		return Math.max(ratio, 1 / ratio);
	}))`

func testPageIsReadable(t *testing.T, b *browser) {
	c := startCaddy(t, "resilient_proxy unix/%s {\nhealth_check connect\n}", "/nowhere/"+strings.Repeat("long", 20))
	eventually(t, "it is unhealthy", func() bool { return c.pools()[0].Backends[0].Upstreams[0].State == "unhealthy" })
	url, _ := c.servePage()
	b.open(url)
	for _, width := range []int{320, 390, 861, 1000, 1121, 1361} {
		b.resize(width, 700)
		equal(t, fmt.Sprint("what is off screen or squeezed at ", width), b.eval(`[...document.querySelectorAll("body *")].filter(e =>
			e.getBoundingClientRect().right > innerWidth || e.matches(".reason") && e.offsetWidth < 180).map(e => e.className)`), "")
	}
	for _, scheme := range []string{"dark", "light"} {
		b.setScheme(scheme)
		between(t, "contrast when "+scheme, must(strconv.ParseFloat(b.eval(leastContrast), 64)), 4.5, 21)
	}
}

func testPageSaysWhenItIsStale(t *testing.T, b *browser) {
	c := startCaddy(t, "resilient_proxy 127.0.0.1:1-30")
	url, stop := c.servePage()
	b.open(url)
	const color = `getComputedStyle(document.querySelector(".badge.healthy")).color`
	green := b.eval(color)
	c.kill()
	b.await("Caddy does not answer")
	b.eval("scrollTo(0, 300)")
	equal(t, "the warning is in sight", b.eval(`const box = $("stale").getBoundingClientRect(); scrollY > 0 && box.top > 0 && box.bottom <= innerHeight`), "true")
	contains(t, b.texts("#stale"), "s old")
	equal(t, "a badge is still green", b.eval(color) == green, false)
	c.restart()
	b.awaitPoll()
	equal(t, "it is hidden again", b.eval(`$("stale").hidden`)+b.eval(color), "true"+green)
	stop()
	b.await("The page command has ended")
}
