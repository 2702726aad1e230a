package deploy

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/certmagic"
	"go.uber.org/zap"

	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/outcome"
	"github.com/caddyresilientproxy/caddy-resilient-proxy/internal/wake"
)

const (
	// A file lock that a killed instance held is taken over after 10 s.
	storageTimeout = 15 * time.Second
	retryInterval  = time.Second
)

// store is one record. Edits take effect at once in memory, and are saved when storage allows.
type store struct {
	fleet  string // "" for the instance's own
	opened time.Time
	wake   chan struct{}
	stop   context.CancelFunc // nil until it is started

	mu      sync.Mutex
	storage certmagic.Storage
	saved   record
	loaded  bool
	pending []edit
	current []Entry         // saved, with pending made. It is only ever replaced
	edits   int             // that have been saved
	failure error           // of the latest try to save, if it failed
	logged  map[string]bool // what has been said to be failing

	inherited []Entry // what was there when it was first loaded
}

func newStore(storage certmagic.Storage, fleet string) *store {
	return &store{fleet: fleet, storage: storage, opened: time.Now(), wake: make(chan struct{}, 1), logged: make(map[string]bool)}
}

func logger() *zap.Logger { return caddy.Log().Named("resilient_proxy") }

func (s *store) directory() string { return path.Join("resilient_proxy", "fleets", s.fleet) }

// key for an instance has the host's name beside Caddy's own id, since instances that share a data directory share that.
func (s *store) key(toWrite bool) string {
	if s.fleet != "" {
		return path.Join(s.directory(), "record.json")
	}
	if toWrite {
		_, _ = caddy.InstanceID() // it makes the file, if it can
	}
	id, _ := os.ReadFile(filepath.Join(caddy.AppDataDir(), "instance.uuid"))
	host, _ := os.Hostname()
	return path.Join("resilient_proxy", "instances", certmagic.StorageKeys.Safe(host+"-"+string(id))+".json")
}

// use calls do on the storage, within a time and without the lock. It logs a failure that is news.
func (s *store) use(ctx context.Context, what string, do func(context.Context, certmagic.Storage) error) (err error) {
	s.mu.Lock()
	storage := s.storage
	s.mu.Unlock()
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the storage module panicked: %v", p)
		}
		if ctx.Err() == nil {
			s.log(what, err)
		}
	}()
	bounded, cancel := context.WithTimeout(ctx, storageTimeout)
	defer cancel()
	return do(bounded, storage)
}

func (s *store) log(what string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err != nil && !s.logged[what] {
		s.logged[what] = true
		logger().Warn("cannot "+what, zap.String("error", outcome.Printable(err.Error())))
	} else if err == nil {
		delete(s.logged, what)
	}
}

// load returns nil if there is no record.
func (s *store) load(ctx context.Context, storage certmagic.Storage) ([]byte, error) {
	encoded, err := storage.Load(ctx, s.key(false))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return append([]byte{}, encoded...), err
}

// decode gives the last known record in place of one that is missing or damaged.
func (s *store) decode(encoded []byte, known record) (record, error) {
	if encoded == nil {
		return known, nil
	}
	stored, err := decodeRecord(encoded)
	if errors.Is(err, errNewerFormat) {
		return known, err
	}
	s.log("use the saved drains and switches, which are damaged", err)
	if err != nil {
		return known, nil
	}
	return stored, nil
}

// lock returns the fleet's record, which no other instance will change until unlock.
//
// The lock is named after the content that it guards. In file storage, a process goes on
// refreshing a name that it has lately held, so a killed instance's lock of that name would never expire.
func (s *store) lock(ctx context.Context, storage certmagic.Storage) (encoded []byte, unlock func(), err error) {
	encoded, err = s.load(ctx, storage)
	for err == nil {
		before, name := encoded, fmt.Sprintf("resilient_proxy_%s_%.8x", s.fleet, sha256.Sum256(encoded))
		if err = storage.Lock(ctx, name); err != nil {
			break
		}
		unlock = func() { _ = storage.Unlock(context.WithoutCancel(ctx), name) } // one that is left expires
		if encoded, err = s.load(ctx, storage); err == nil && bytes.Equal(encoded, before) {
			return encoded, unlock, nil
		}
		unlock()
	}
	return nil, nil, err
}

// refresh takes in the stored record.
func (s *store) refresh(ctx context.Context) error {
	return s.use(ctx, "load drains and switches", func(ctx context.Context, storage certmagic.Storage) error {
		s.mu.Lock()
		known := s.saved
		s.mu.Unlock()
		encoded, err := s.load(ctx, storage)
		if err != nil {
			return err
		}
		stored, err := s.decode(encoded, known)
		s.mu.Lock()
		defer s.mu.Unlock()
		if err == nil && s.saved.Revision == known.Revision { // or a save has overtaken it
			s.take(stored)
		}
		if encoded == nil {
			s.saveAgain()
		}
		return err
	})
}

func (s *store) take(stored record) {
	if !s.loaded {
		s.loaded, s.inherited = true, stored.Entries
	}
	s.saved, s.current = stored, edited(stored.Entries, s.pending...)
}

func edited(entries []Entry, edits ...edit) []Entry {
	entries = slices.Clone(entries)
	for _, e := range edits {
		entries = e(entries)
	}
	return entries
}

// save makes the pending edits on the stored record. In a fleet it does so under the storage's lock.
func (s *store) save(ctx context.Context, storage certmagic.Storage) (err error) {
	var stored []byte // an instance's own record has no other writer
	if s.fleet != "" {
		var unlock func()
		if stored, unlock, err = s.lock(ctx, storage); err != nil {
			return err
		}
		defer unlock()
	}
	s.mu.Lock()
	next, edits := s.saved, s.pending
	s.mu.Unlock()
	if next, err = s.decode(stored, next); err != nil {
		return err
	}
	next = record{formatVersion, max(next.Revision+1, time.Now().UnixMilli()), edited(next.Entries, edits...)}
	encoded, _ := json.MarshalIndent(next, "", "\t") // plain data
	if err := storage.Store(ctx, s.key(true), encoded); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pending, s.edits = s.pending[len(edits):], s.edits+len(edits)
	s.take(next)
	return nil
}

// sync loads the record if that has yet to succeed, and saves what is pending.
func (s *store) sync(ctx context.Context) (err error) {
	s.mu.Lock()
	loaded, pending := s.loaded, len(s.pending) > 0
	s.mu.Unlock()
	if !loaded {
		err = s.refresh(ctx)
	}
	if err == nil && pending {
		err = s.use(ctx, "save drains and switches", s.save)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failure = err
	return err
}

// run keeps trying to, and calls changed after each try.
func (s *store) run(ctx context.Context, changed func()) {
	for ctx.Err() == nil {
		var retry <-chan time.Time
		if s.sync(ctx) != nil {
			retry = time.After(retryInterval)
		}
		changed()
		select {
		case <-ctx.Done():
		case <-s.wake:
		case <-retry:
		}
	}
}

// Receipt follows one edit to storage.
type Receipt struct {
	store    *store
	edits    int
	revision *atomic.Int64 // the first that was seen to have it
}

// edit saves nothing for an instance's own record that it leaves as it is.
func (s *store) edit(e edit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if next := edited(s.current, e); s.fleet != "" || !s.loaded || len(next)+len(s.current) > 0 && !reflect.DeepEqual(next, s.current) {
		s.current = next
		s.queue(e)
	}
}

// receipt is for every edit so far.
func (s *store) receipt() Receipt {
	s.mu.Lock()
	defer s.mu.Unlock()
	return Receipt{s, s.edits + len(s.pending), new(atomic.Int64)}
}

func (s *store) queue(e edit) {
	s.pending, s.failure = append(s.pending, e), nil
	wake.Up(s.wake)
}

// setStorage follows a reload, which may have moved it.
func (s *store) setStorage(storage certmagic.Storage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.storage = storage
	if s.stop != nil && s.fleet == "" { // a fleet's is found to be missing
		s.saveAgain()
	}
}

func (s *store) saveAgain() {
	if s.saved.Revision > 0 && len(s.pending) == 0 {
		s.queue(func(entries []Entry) []Entry { return entries })
	}
}

func (s *store) entries() (entries []Entry, revision int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current, s.saved.Revision
}

// inherits reports whether the entry is from before the store was opened.
func (s *store) inherits(e Entry) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.inherited, byID(e.ID))
}

// state gives a revision that has the edit, or else the failure that has kept it back, if any.
func (r Receipt) state() (revision int64, saved bool, err error) {
	s := r.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.edits >= r.edits {
		r.revision.CompareAndSwap(0, s.saved.Revision)
		return r.revision.Load(), true, nil
	}
	return 0, false, s.failure
}
