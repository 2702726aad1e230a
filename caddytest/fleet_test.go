package caddytest

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

// startFleet starts three instances on one storage.
func startFleet(t *testing.T, storage, format string, args ...any) (fleet [3]*instance) {
	for i := range fleet {
		fleet[i] = newCaddy(t)
		fleet[i].globals = "storage " + storage + "\nresilient_proxy {\nfleet web\n}"
		fleet[i].start(format, args...)
	}
	return fleet
}

func (c *instance) pid() string { return fmt.Sprintf("(pid %d)", c.cmd.Process.Pid) }

func TestFleetSharesCommandsAndWaitsForEveryLiveInstance(t *testing.T) {
	t.Parallel()
	released := make(chan struct{})
	a, b := newUpstream(t, "A").on("/work", until(released)), newUpstream(t, "B")
	fleet := startFleet(t, "file_system "+t.TempDir(), "resilient_proxy %s %s {\nlb_policy first\n}", a, b)
	working := later(func() reply { return fleet[1].get("/work") })
	eventually(t, "A has the request", func() bool { return a.count() == 1 })
	fleet[0].succeeds("drain " + a.address)
	fleet[2].awaitState(a, "drained")
	contains(t, fleet[0].exits(2, "drain --wait 5s "+a.address), fleet[1].pid()+" has 1 in flight")
	close(released)
	receive(t, working).expect(t, 200)

	fleet[2].kill()
	contains(t, fleet[0].succeeds("drain --wait 30s "+a.address), fleet[2].pid()+", which has gone silent")
	fleet[1].serves("B")
	fleet[2] = fleet[2].restart()
	fleet[2].serves("B")
	fleet[1].succeeds("resume --wait 30s " + a.address)
	for _, c := range fleet {
		c.serves("A")
	}
}

func TestConcurrentCommandsInAFleetLoseNoUpdate(t *testing.T) {
	t.Parallel()
	var addresses []string
	for port := range 12 {
		addresses = append(addresses, fmt.Sprint("127.0.0.1:", port+1))
	}
	fleet := startFleet(t, "file_system "+t.TempDir(), "resilient_proxy %s", strings.Join(addresses, " "))
	for action, state := range [][2]string{{"drain", "drained"}, {"resume", "healthy"}} {
		var commands sync.WaitGroup
		for i, address := range addresses {
			commands.Go(func() { fleet[(i+action)%3].api("POST", "/"+state[0]+"?upstream="+address).expect(t, 200) })
		}
		commands.Wait()
		for _, c := range fleet {
			eventually(t, "all are "+state[1], func() bool {
				return !slices.ContainsFunc(c.pools()[0].Backends[0].Upstreams, func(u upstreamState) bool { return u.State != state[1] })
			})
		}
	}
}

func TestFleetSwitchesTogetherAndOneInstancesRollbackIsEveryones(t *testing.T) {
	t.Parallel()
	blue, green, _ := newUpstreams(t)
	fleet := startFleet(t, "file_system "+t.TempDir(), blueGreen, blue, green, "health_uri /health")
	green.does(answers(500, "broken"))
	gets, _ := fleet[2].steadily(func() { // only it has traffic
		contains(t, fleet[0].exits(1, "switch shop green --over 1m"), "rolled back", fleet[2].pid())
	})
	equal(t, "GETs that failed", gets, 0)
	fleet[1].awaitSwitch("rolled_back")

	green.does(nil)
	underLoad(t, fleet[1].getOrPost, func() {
		go fleet[0].fetch("POST", "http://"+fleet[0].admin+"/resilient_proxy/pools/shop/switch?backend=green&over=8s", "")
		fleet[1].awaitSwitch("switching")
		fleet[0] = fleet[0].restart() // the one that had the command
		for _, c := range fleet {
			c.awaitSwitch("switched")
			c.serves("B")
		}
		fleet[2].succeeds("switch shop --reset")
	})
	for _, c := range fleet {
		c.serves("A")
	}
}

func TestGradualSwitchThatTheWholeFleetLeftGoesBack(t *testing.T) {
	t.Parallel()
	blue, green, _ := newUpstreams(t)
	fleet := startFleet(t, "file_system "+t.TempDir(), blueGreen, blue, green, "")
	go fleet[0].fetch("POST", "http://"+fleet[0].admin+"/resilient_proxy/pools/shop/switch?backend=green&over=1h", "")
	fleet[1].awaitSwitch("switching")
	for _, c := range fleet {
		c.kill()
	}
	c := fleet[1].restart()
	c.serves("A")
	c.awaitSwitch("rolled_back")
}

func TestSwitchNeedsChecksToPassOnEveryInstance(t *testing.T) {
	t.Parallel()
	blue, green, _ := newUpstreams(t)
	green.on("/ready", answers(500, ""))
	fleet := startFleet(t, "file_system "+t.TempDir(), blueGreen, blue, green, "health_uri /health")
	fleet[1].reload(blueGreen, blue, green, "health_uri /ready")
	fleet[2].reload(blueGreen, blue, green, "backup 127.0.0.1:1")
	contains(t, fleet[0].exits(2, "switch shop green --wait 6s"), fleet[1].pid()+": "+green.address, "status 500", fleet[2].pid()+": its config has other backends")
	fleet[0].serves("A")
}

func TestDrainStandsWhileAnyInstanceHasTheUpstream(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	storage := t.TempDir()
	fleet := startFleet(t, "file_system "+storage, "resilient_proxy %s %s {\nlb_policy first\n}", a, b)
	fleet[0].succeeds("drain --wait 15s " + a.address)
	fleet[0].reload("resilient_proxy %s", b)
	fleet[1].reload("resilient_proxy %s", b)
	// By the time that a killed instance is given up on, the drain is old enough to lapse.
	fleet[1].kill()
	fleet[0].succeeds("resume --wait 30s " + b.address)
	fleet[0].succeeds("resume --wait 30s " + b.address)
	fleet[2].serves("B")
	fleet[2].reload("resilient_proxy %s", b)
	eventually(t, "the drain has lapsed", func() bool {
		return !bytes.Contains(must(os.ReadFile(storage+"/resilient_proxy/fleets/web/record.json")), []byte(a.address))
	})
}

func TestCommandThatCannotReachTheFleetSaysSo(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	storage := t.TempDir()
	fleet := startFleet(t, "faulty "+storage, "resilient_proxy %s %s {\nlb_policy first\n}", a, b)
	setFault(storage, "down")
	contains(t, fleet[0].exits(1, "drain "+a.address), "not saved", "it is down", "not on the rest of fleet web")
	fleet[0].serves("B")
	fleet[1].serves("A")
	setFault(storage, "")
	fleet[1].awaitState(a, "drained")
}

func TestJoiningOrLeavingAFleetForgetsNoDrainAndSharesNone(t *testing.T) {
	t.Parallel()
	a, b, d := newUpstreams(t)
	const site = "resilient_proxy %s %s %s {\nlb_policy first\n}"
	c, peer := newCaddy(t), newCaddy(t)
	alone := "storage file_system " + t.TempDir()
	c.globals, peer.globals = alone, alone+"\nresilient_proxy {\nfleet web\n}"
	c.start(site, a, b, d).succeeds("drain " + a.address)
	c.globals = peer.globals
	c.reload(site, a, b, d)
	peer.start(site, a, b, d).succeeds("drain --wait 15s " + b.address)
	peer.serves("A")
	c.awaitState(b, "drained")
	c.globals = alone
	c.reload(site, a, b, d)
	c.serves("C")
	c.succeeds("resume " + a.address)
	c.restart().serves("A")
}

func TestMistakesInTheGlobalOptionAreNamed(t *testing.T) {
	t.Parallel()
	for _, option := range []string{"", "web", "{\n}", "{\nfleet\n}", "{\nfleet a b\n}", "{\nfleet ../a\n}", "{\nfleet \"\"\n}", "{\nfleet a\nfleet b\n}", "{\nname a\n}"} {
		_, err := adapt("{\nresilient_proxy " + option + "\n}")
		contains(t, fmt.Sprint(err), "fleet", "expected", "Caddyfile:")
	}
}

func TestInstanceThatIsKilledHoldingTheLockDoesNotStopTheFleet(t *testing.T) {
	t.Parallel()
	storage := t.TempDir()
	fleet := startFleet(t, "faulty "+storage, "resilient_proxy 127.0.0.1:1-3")
	fleet[0].api("POST", "/drain?upstream=127.0.0.1:1").expect(t, 200) // so it has lately held a lock
	setFault(storage, "slow to write")
	go fleet[1].fetch("POST", "http://"+fleet[1].admin+"/resilient_proxy/drain?upstream=127.0.0.1:2", "")
	eventually(t, "it has the lock", func() bool { return len(must(filepath.Glob(storage+"/locks/resilient_proxy*"))) > 0 })
	fleet[1].kill()
	setFault(storage, "")
	fleet[0].succeeds("drain 127.0.0.1:3 --wait 45s")
	equal(t, "state", fleet[2].pools()[0].upstream("127.0.0.1:3").State, "drained")
}

func TestFleetsRecordIsPutBackIfItGoes(t *testing.T) {
	t.Parallel()
	storage := t.TempDir()
	fleet, record := startFleet(t, "file_system "+storage, "resilient_proxy 127.0.0.1:1"), storage+"/resilient_proxy/fleets/web/record.json"
	fleet[0].succeeds("drain 127.0.0.1:1")
	check(os.Remove(record))
	eventually(t, "it is back", func() bool {
		saved, _ := os.ReadFile(record)
		return bytes.Contains(saved, []byte("127.0.0.1:1"))
	})
}
