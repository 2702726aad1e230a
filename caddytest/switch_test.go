package caddytest

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const blueGreen = "resilient_proxy {\nname shop\nbackend blue %s\nbackend green %s {\nweight 0\n}\n%s\n}"

func startBlueGreen(t *testing.T, options string) (c *instance, blue, green *upstream) {
	blue, green = newUpstream(t, "blue").echoing(), newUpstream(t, "green")
	return startCaddy(t, blueGreen, blue, green, options), blue, green
}

func (c *instance) getOrPost(n int) reply { return c.do([]string{"GET", "POST"}[n%2], "/", "") }

// serves checks that some requests all get one answer.
func (c *instance) serves(want string) {
	c.t.Helper()
	equal(c.t, "answers", fmt.Sprint(c.tally(30)), fmt.Sprint(map[string]int{want: 30}))
}

func (c *instance) awaitSwitch(state string) {
	c.t.Helper()
	eventually(c.t, "the switch's state is "+state, func() bool { return c.pools()[0].Switch.State == state })
}

func TestDrainedBackendsShareGoesToItsPeersAndThenToTheNextPriority(t *testing.T) {
	t.Parallel()
	stable, canary, standby := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy {\nname shop\nbackend stable %s\nbackend canary %s\nbackend idle %[2]s {\nweight 0\n}\nbackup %s\n}", stable, canary, standby)
	for _, target := range []string{canary.address, "--pool shop --backend canary"} {
		contains(t, c.succeeds("drain --wait 5s "+target), "drained", "traffic goes to backend stable")
		c.serves("A")
		contains(t, c.succeeds("resume --wait 5s "+target), "traffic goes to backends stable, canary")
		between(t, "the canary's requests", c.tally(40)["B"], 5, 35)
	}
	c.succeeds("drain --pool shop --backend canary")
	contains(t, c.succeeds("drain --pool shop --backend stable"), "traffic goes to backend backup")
	c.serves("C")
	contains(t, c.exits(1, "resume "+stable.address), "still drained")
	contains(t, c.succeeds("drain "+standby.address), "nowhere to go", "10s")
	served := c.holds(3)
	c.succeeds("resume --pool shop --backend stable")
	served("A")
}

func TestRequestThatFailsDoesNotWaitForADrainedCanary(t *testing.T) {
	t.Parallel()
	stable, canary := newUpstream(t, "A").does(answers(502, "broken")), newUpstream(t, "B")
	c := startCaddy(t, "resilient_proxy {\nhold 1m\nbackend stable %s\nbackend canary %s\n}", stable, canary)
	c.succeeds("drain " + canary.address)
	c.serves("502")
}

func TestRestartOfTheOnlyUpstreamFailsNoRequest(t *testing.T) {
	t.Parallel()
	app := startApp(t, "v1")
	c := startCaddy(t, "resilient_proxy %s {\nhold 1m\n}", app.address)
	underLoad(t, c.getOrPost, func() {
		c.succeeds("drain --wait 10s " + app.address)
		app.restart("v2")
		c.succeeds("resume --wait 10s " + app.address)
	})
	c.serves("v2")
}

func TestDrainBeforeAnyRequestStillHoldsThem(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := startCaddy(t, "resilient_proxy %s", a)
	c.api("POST", "/drain?upstream="+a.address).expect(t, 200)
	served := c.holds(1)
	c.api("POST", "/resume?upstream="+a.address).expect(t, 200)
	served("A")
}

func TestSwitchBetweenRealProcessesFailsNoRequest(t *testing.T) {
	t.Parallel()
	blue, green := startApp(t, "v1"), startApp(t, "v2")
	c := startCaddy(t, blueGreen, blue.address, green.address, "")
	underLoad(t, c.getOrPost, func() {
		contains(t, c.succeeds("switch shop green"), "is switched to backend green")
		blue.restart("v3")
		contains(t, c.succeeds("switch shop blue --over 2s"), "which has 50%", "blue failed 0 of")
		green.stop()
		c.serves("v3")
	})
}

func TestSwitchWaitsForChecksAndThenForTheOldBackend(t *testing.T) {
	t.Parallel()
	released := make(chan struct{})
	blue, green := newUpstream(t, "blue").echoing().on("/work", until(released)), newUpstream(t, "green")
	c := startCaddy(t, blueGreen, blue, green, "health_uri /health\nhealth_interval 1h")
	eventually(t, "green is probed", func() bool { return green.probes.Load() > 0 })
	green.on("/health", answers(500, "")) // the last regular probe passed
	underLoad(t, c.getOrPost, func() {
		contains(t, c.exits(2, "switch shop green --wait 500ms"), "not switched", green.address, "status 500")
	})
	equal(t, "requests at the build that fails its probe", green.count(), 0)

	c = c.restart()
	c.awaitState(green, "unhealthy")
	before := blue.count()
	s, working := c.socket(), later(func() reply { return c.get("/work") })
	eventually(t, "blue has both", func() bool { return blue.count() == before+2 })
	switching := later(func() reply { return c.api("POST", "/pools/shop/switch?backend=green") })
	green.on("/health", answers(200, ""))
	s.expectGoingAway(t)
	c.serves("green")
	c.api("POST", "/pools/shop/switch?backend=green&wait=1s").expect(t, 504, "switched, but", "1 in flight")
	receive(t, switching).expect(t, 409, "overtaken")
	close(released)
	receive(t, working).expect(t, 200)
	contains(t, c.succeeds("switch shop green"), "traffic goes to backend green")
	contains(t, c.succeeds("status"), "is switched to backend green")
	contains(t, c.succeeds("switch shop --reset"), "traffic goes to backend blue")
	c.serves("blue")
}

func TestSwitchIsRefusedWhereItCouldMoveNothing(t *testing.T) {
	t.Parallel()
	c, _, green := startBlueGreen(t, "backend spare 127.0.0.1:1 {\nweight 0\npriority 1\n}\nbackend tenant {header.X-To} {\nweight 0\n}")
	contains(t, c.exits(1, "switch shop spare"), "no traffic to move")
	contains(t, c.exits(2, "switch shop tenant --wait 200ms"), "no upstream to check")
	green.stop()
	contains(t, c.exits(2, "switch shop green --wait 500ms"), "refused")
	c.succeeds("drain --pool shop --backend green")
	contains(t, c.exits(1, "switch shop green"), "is drained")
	c.serves("blue")
}

// steadily sends 50 requests a second, GETs and POSTs in turn, until action returns. It counts those that fail.
func (c *instance) steadily(action func()) (gets, posts int) {
	var failed [2]atomic.Int64
	var requests sync.WaitGroup
	done, ticks := make(chan struct{}), time.Tick(time.Second/50)
	requests.Go(func() {
		for n := range 50 * 120 {
			select {
			case <-done:
				return
			case <-ticks:
			}
			requests.Go(func() {
				if r := c.getOrPost(n); r.status != 200 || r.err != nil {
					failed[n%2].Add(1)
				}
			})
		}
	})
	action()
	close(done)
	requests.Wait()
	return int(failed[0].Load()), int(failed[1].Load())
}

func TestBadBuildIsRolledBack(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]http.HandlerFunc{"500": answers(500, "broken"), "resets": resets, "cuts": cutsShort} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, _, green := startBlueGreen(t, "health_uri /health\nretry_budget 0 0\nretry_on 503")
			var postsAtGreen atomic.Int64
			green.does(func(w http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodPost {
					postsAtGreen.Add(1)
				}
				fault(w, r)
			})
			gets, posts := c.steadily(func() {
				contains(t, c.exits(1, "switch shop green --over 20s"), "rolled back", "green failed")
			})
			if name != "cuts" { // without cut_response in retry_on, a response is not kept back
				equal(t, "GETs that failed", gets, 0)
			}
			between(t, "POSTs that failed", posts, 0, 9)
			equal(t, "POSTs that were repeated", int(postsAtGreen.Load())-posts, 0)
			c.serves("blue")
			c.awaitLog("rolled_back")
		})
	}
}

func cutsShort(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Length", "10")
	_, _ = io.WriteString(w, "half")
}

func TestRealProcessThatAnswers500IsRolledBackToTheEarlierSwitch(t *testing.T) {
	t.Parallel()
	blue, green := startApp(t, "v1"), startApp(t, "v2")
	c := startCaddy(t, blueGreen, blue.address, green.address, "health_uri /health")
	c.succeeds("switch shop green")
	blue.restart("broken")
	gets, posts := c.steadily(func() { contains(t, c.exits(1, "switch shop blue --over 10s"), "rolled back") })
	equal(t, "GETs that failed", gets, 0)
	between(t, "POSTs that failed", posts, 0, 9)
	c.serves("v2")
}

func TestBuildThatDiesOrIsFarSlowerIsRolledBack(t *testing.T) {
	t.Parallel()
	c, _, green := startBlueGreen(t, "")
	underLoad(t, func(int) reply { return c.get("/") }, func() {
		green.does(after(time.Second/2, answers(200, "green")))
		c.api("POST", "/pools/shop/switch?backend=green&over=8s").expect(t, 409, "rolled back", "was slow on")
		green.does(nil)
		switching := later(func() reply { return c.api("POST", "/pools/shop/switch?backend=green&over=1h") })
		c.awaitSwitch("switching")
		green.stop()
		receive(t, switching).expect(t, 409, "rolled back")
	})
}

func TestFaultThatBothHaveIsNoReasonToRollBack(t *testing.T) {
	t.Parallel()
	c, blue, green := startBlueGreen(t, "lb_policy header X-User")
	for _, u := range []*upstream{blue, green} {
		u.on("/bad", answers(500, "bad"))
	}
	switching := later(func() reply { return c.api("POST", "/pools/shop/switch?backend=green&over=6s") })
	c.awaitSwitch("switching")
	var user string // one on the new backend, who alone meets the fault
	for n := 0; user == "" || c.get("/", user).body != "green"; n++ {
		user = fmt.Sprint("X-User: ", n)
	}
	for range 30 {
		c.get("/bad", user).expect(t, 500)
		c.tally(5, "X-User: someone else")
	}
	receive(t, switching).expect(t, 200, `"state":"switched"`)
}

func TestSwitchDoesNotFinishWhileItsBackendIsSuspect(t *testing.T) {
	t.Parallel()
	const over = 12 * time.Second
	c, _, green := startBlueGreen(t, "")
	switching := later(func() reply { return c.api("POST", "/pools/shop/switch?backend=green&over="+over.String()) })
	c.awaitSwitch("switching")
	began := time.Now()
	c.tally(200) // so that chance cannot make its share look large
	green.does(answers(500, ""))
	for c.post().status == 200 && time.Since(began) < over {
		equal(t, "its state", c.pools()[0].Switch.State, "switching")
	}
	eventually(t, "its time is up", func() bool { return time.Since(began) > over+time.Second/2 })
	equal(t, "its state", c.pools()[0].Switch.State, "switching")
	c.tally(100)
	receive(t, switching).expect(t, 409, "rolled back")
}

func TestSwitchWithNoTrafficFinishesAndSaysSo(t *testing.T) {
	t.Parallel()
	c, _, _ := startBlueGreen(t, "")
	contains(t, c.succeeds("switch shop green --over 300ms"), "too few to judge")
	c.serves("green")
}

func TestStickyClientsMoveOnce(t *testing.T) {
	t.Parallel()
	for _, policy := range []string{"header X-Forwarded-For", "cookie"} {
		t.Run(policy, func(t *testing.T) {
			t.Parallel()
			c := newCaddy(t)
			c.globals = "servers {\ntrusted_proxies static 127.0.0.1\n}"
			c.start(blueGreen, newUpstream(t, "blue"), newUpstream(t, "green"), "lb_policy "+policy)
			var on, cookies [100]string
			round := func() (moved int) {
				for i := range on {
					r := c.get("/", fmt.Sprint("X-Forwarded-For: 192.0.2.", i), "Cookie: "+cookies[i])
					cookies[i] = cmp.Or(strings.Split(r.header.Get("Set-Cookie"), ";")[0], cookies[i])
					if on[i] == "green" && r.body != "green" {
						t.Fatal("a client moved back")
					}
					if on[i] = r.body; r.body == "green" {
						moved++
					}
				}
				return moved
			}
			round()
			go c.api("POST", "/pools/shop/switch?backend=green&over=1h")
			c.awaitSwitch("switching")
			first := round()
			between(t, "clients that move at the first step", first, 0, 20)
			equal(t, "those that have after more requests", max(round(), round(), round()), first)
			c.succeeds("switch shop green")
			equal(t, "those that have in the end", round(), len(on))
		})
	}
}

func TestSwitchOutlivesItsCommandAndAReloadButNotNewWeights(t *testing.T) {
	t.Parallel()
	c, blue, green := startBlueGreen(t, "")
	green.stop()
	conn, _ := dial(t, c.admin, "POST /resilient_proxy/pools/shop/switch?backend=green&over=3s HTTP/1.1\r\nHost: "+c.admin+"\r\n\r\n")
	eventually(t, "green is being checked", func() bool { return strings.Contains(c.debug("goroutine?debug=2"), "deploy.Command.Await") })
	check(conn.Close())
	green.start()
	c.awaitSwitch("switching")
	c.reload(blueGreen, blue, green, "header_up X-New 1")
	c.awaitSwitch("switched")
	c.reload(strings.Replace(blueGreen, "name shop", "name store", 1), blue, green, "")
	c.serves("green")
	awaitSaved(t, c.home+"/caddy", `"store"`)
	c = c.restart()
	c.serves("green")
	c.reload(blueGreen, blue, green, "backup 127.0.0.1:1")
	c.serves("blue")
	c.awaitLog("switch_ended")
	c.reload(blueGreen, blue, green, "")
	c.serves("blue")
}

func TestRequestsHeldForADrainedBackendOutlastAReload(t *testing.T) {
	t.Parallel()
	a := newUpstream(t, "A")
	c := startCaddy(t, "resilient_proxy %s {\nhold 1m\n}", a)
	c.succeeds("drain --backend default --pool " + a.address)
	served := c.holds(2)
	c.reload("resilient_proxy %s {\nhold 2m\n}", a)
	equal(t, "requests at A", a.count(), 0)
	c.succeeds("resume --backend default --pool " + a.address)
	served("A")
}
