package caddytest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/certmagic"
)

func init() {
	caddy.RegisterModule(new(faultyStorage))
	caddy.RegisterModule(earlyClient{})
	httpcaddyfile.RegisterGlobalOption("early_client", func(d *caddyfile.Dispenser, _ any) (any, error) {
		d.Next()
		return httpcaddyfile.App{Name: "early_client", Value: caddyconfig.JSON(earlyClient{d.RemainingArgs()[0]}, nil)}, nil
	})
}

// earlyClient makes a request while Caddy is starting. Apps start in no fixed order, so the site may not be listening yet.
type earlyClient struct{ URL string }

func (earlyClient) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "early_client", New: func() caddy.Module { return new(earlyClient) }}
}

func (e earlyClient) Start() error {
	if res, err := http.Get(e.URL); err == nil {
		fmt.Println("early answer:", replyOf(res).body)
	}
	return nil
}

func (earlyClient) Stop() error { return nil }

// faultyStorage is a directory, with the fault that its file "fault" names.
type faultyStorage struct{ certmagic.FileStorage }

func (*faultyStorage) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "caddy.storage.faulty", New: func() caddy.Module { return new(faultyStorage) }}
}

func (s *faultyStorage) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	d.Args(&s.Path)
	return nil
}

func (s *faultyStorage) CertMagicStorage() (certmagic.Storage, error) { return s, nil }

func (s *faultyStorage) fault(key string, writes bool) error {
	for strings.HasPrefix(key, "resilient_proxy") {
		switch fault, _ := os.ReadFile(filepath.Join(s.Path, "fault")); {
		case string(fault) == "slow", string(fault) == "slow to write" && writes: // and deaf to its context, as a network file system is
			time.Sleep(10 * time.Millisecond)
		case string(fault) == "down", string(fault) == "read-only" && writes:
			return errors.New("it is " + string(fault))
		default:
			return nil
		}
	}
	return nil
}

func (s *faultyStorage) Load(ctx context.Context, key string) ([]byte, error) {
	if err := s.fault(key, false); err != nil {
		return nil, err
	}
	return s.FileStorage.Load(ctx, key)
}

func (s *faultyStorage) Store(ctx context.Context, key string, value []byte) error {
	if err := s.fault(key, true); err != nil {
		return err
	}
	return s.FileStorage.Store(ctx, key, value)
}

func setFault(directory, fault string) {
	check(os.WriteFile(filepath.Join(directory, "fault"), []byte(fault), 0o600))
}

func filesIn(directory string) (files []string) {
	check(filepath.WalkDir(directory, func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			files = append(files, path)
		}
		return nil
	}))
	return files
}

func TestDrainsAndSwitchesSurviveAKill(t *testing.T) {
	t.Parallel()
	blue, green, spare := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy /other %s %s {\nlb_policy first\n}\n"+blueGreen, spare, blue, blue, green.address+" "+spare.address, "")
	c.succeeds("drain " + spare.address)
	c.succeeds("switch shop green")
	c = c.restart()
	c.serves("B")
	c.get("/other").expect(t, 200, "A")
	c.awaitLog("a saved drain applies")
	c.awaitLog("a saved switch applies")

	c.succeeds("resume --pool " + spare.address + " " + spare.address)
	c = c.restart()
	c.serves("B")
	c.get("/other").expect(t, 200, "C")

	go c.fetch("POST", "http://"+c.admin+"/resilient_proxy/pools/shop/switch?backend=blue&over=1h", "")
	awaitSaved(t, c.home+"/caddy", "switching")
	c = c.restart()
	c.serves("B")
	contains(t, c.succeeds("status"), "rolled back from backend blue: a restart interrupted it")
}

func TestSavedSwitchAppliesBeforeCaddyHasStarted(t *testing.T) {
	t.Parallel()
	blue, green, _ := newUpstreams(t)
	c := newCaddy(t)
	c.globals = "early_client " + c.url("/")
	c.start(blueGreen, blue, green, "").succeeds("switch shop green")
	eventually(t, "the site listens first", func() bool {
		c = c.restart()
		return strings.Contains(c.log.String(), "early answer")
	})
	contains(t, c.log.String(), "early answer: B")
}

func TestSavedDrainFollowsItsPoolAndEndsWithItsAddress(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s", a, b)
	c.succeeds("drain --pool " + a.address + " " + a.address)
	c.reload("resilient_proxy %s %s", b, a) // a restart will name it after B
	c.succeeds("drain 127.0.0.1:" + portOf(a.address) + " --pool " + a.address)
	c = c.restart()
	c.serves("B")
	c.reload("resilient_proxy %s", b)
	c.reload("resilient_proxy %s %s {\nlb_policy first\n}", a, b)
	c.serves("A")

	c.succeeds("drain " + a.address)
	c.config = c.caddyfile("resilient_proxy %s", b)
	c = c.restart()
	c.reload("resilient_proxy %s %s {\nlb_policy first\n}", a, b)
	c.serves("B") // since it started with only part of its config

	c.config = c.caddyfile("resilient_proxy %s", b)
	c = c.restart()
	c.succeeds("resume " + a.address)
	c.reload("resilient_proxy %s %s {\nlb_policy first\n}", a, b)
	c.serves("A")
}

func TestInstancesThatOnlyShareStorageKeepTheirOwnDrains(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	one, other := newCaddy(t), newCaddy(t)
	one.globals = "storage file_system " + t.TempDir()
	other.globals = one.globals
	one.start("resilient_proxy %s %s {\nlb_policy first\n}", a, b).succeeds("drain " + a.address)
	other.start("resilient_proxy %s %s {\nlb_policy first\n}", a, b).serves("A")
	other.succeeds("drain " + b.address)
	one.restart().serves("B")
}

func TestFaultyStorageFailsNoRequestAndIsCaughtUpWith(t *testing.T) {
	t.Parallel()
	for fault, reason := range map[string]string{"slow": "slow to answer", "down": "it is down", "read-only": "it is read-only"} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			a, b, d := newUpstreams(t)
			c, directory := newCaddy(t), t.TempDir()
			c.globals = "storage faulty " + directory
			c.start("resilient_proxy %s %s %s {\nlb_policy first\n}", a, b, d).succeeds("drain " + a.address)
			setFault(directory, fault)
			c = c.restart()
			underLoad(t, c.getOrPost, func() { contains(t, c.succeeds("drain "+b.address), "not saved", reason) })
			equal(t, "state", c.state(b).State, "drained")
			setFault(directory, "")
			c.awaitState(a, "drained")
			awaitSaved(t, directory, b.address)
			c.restart().serves("C")
		})
	}
}

func TestDamagedRecordIsReplacedAndALaterReleasesIsNot(t *testing.T) {
	t.Parallel()
	a, b, _ := newUpstreams(t)
	c := startCaddy(t, "resilient_proxy %s %s {\nlb_policy first\n}", a, b)
	c.succeeds("drain " + a.address)
	record := must(filepath.Glob(c.home + "/caddy/resilient_proxy/instances/*.json"))[0]
	for _, damage := range []string{"", `{"version": 1, "entr`, "[]", "null"} {
		check(os.WriteFile(record, []byte(damage), 0o600))
		c = c.restart()
		c.serves("A")
		c.awaitLog("damaged")
	}
	c.succeeds("drain " + a.address)
	c = c.restart()
	c.serves("B")

	const later = `{"version": 2, "entries": {}}`
	check(os.WriteFile(record, []byte(later), 0o600))
	c = c.restart()
	contains(t, c.succeeds("drain "+a.address), "not saved", "later release")
	equal(t, "the record", string(must(os.ReadFile(record))), later)
}

func TestValidateWritesNothing(t *testing.T) {
	t.Parallel()
	c, storage := newCaddy(t), t.TempDir()
	c.globals = "storage file_system " + storage + "\nresilient_proxy {\nfleet web\n}"
	cmd := command(t, "caddy", "validate", "--config", writeFile(t, "Caddyfile", c.caddyfile("resilient_proxy 127.0.0.1:1")))
	cmd.Env = append(cmd.Env, "XDG_DATA_HOME="+c.home)
	equal(t, "error", cmd.Run(), nil)
	equal(t, "files", fmt.Sprint(filesIn(storage), filesIn(c.home)), "[] []")
}

func TestVersion1RecordOpens(t *testing.T) {
	t.Parallel()
	c, storage := newCaddy(t), t.TempDir()
	c.globals = "storage file_system " + storage + "\nresilient_proxy {\nfleet web\n}"
	check(os.CopyFS(filepath.Join(storage, "resilient_proxy/fleets/web"), os.DirFS("testdata/fleet_v1")))
	c.start("resilient_proxy /a 127.0.0.1:1 127.0.0.1:2 {\nname api\n}\n"+blueGreen, "127.0.0.1:1", "127.0.0.1:3", "backup 127.0.0.1:4")
	pools := c.pools()
	equal(t, "states", fmt.Sprint(pools[0].upstream("127.0.0.1:1").State, " ", pools[1].upstream("127.0.0.1:1").State, " ", pools[1].upstream("127.0.0.1:4").State), "healthy drained drained")
	equal(t, "the switch", pools[1].Switch.State+" "+pools[1].Switch.Backend, "switched green")

	// A heartbeat counts only while it is fresh.
	beat := filepath.Join(storage, "resilient_proxy/fleets/web/instances/peer.json")
	fresh := regexp.MustCompile(`"at": *"[^"]*"`).ReplaceAll(must(os.ReadFile("testdata/fleet_v1/instances/peer.json")), []byte(`"at": "`+time.Now().Add(time.Minute).Format(time.RFC3339)+`"`))
	check(os.WriteFile(beat, fresh, 0o600))
	eventually(t, "the peer is named", func() bool {
		return strings.Contains(c.api("POST", "/drain?upstream=127.0.0.1:2&wait=1s").body, "web-2 (pid 7) does not have the command")
	})
}

func TestDrainsAndSwitchesSurviveAGracefulStop(t *testing.T) {
	t.Parallel()
	for name, stop := range map[string]func(*instance){"SIGTERM": (*instance).terminate, "caddy stop": func(c *instance) { c.fetch("POST", "http://"+c.admin+"/stop", "") }} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			blue, green, spare := newUpstreams(t)
			c := startCaddy(t, blueGreen, blue, spare.address+" "+green.address, "lb_policy first")
			c.succeeds("drain " + spare.address)
			c.succeeds("switch shop green")
			stop(c)
			receive(t, c.exited)
			c.restart().serves("B")
		})
	}
}

// awaitSaved is for a change that no command has waited for.
func awaitSaved(t *testing.T, storage, text string) {
	t.Helper()
	eventually(t, "the saved record has "+text, func() bool {
		records := must(filepath.Glob(storage + "/resilient_proxy/instances/*.json"))
		return len(records) > 0 && bytes.Contains(must(os.ReadFile(records[0])), []byte(text))
	})
}
