package hosts

// Snapshot is what the running pools know about each address. It lets an
// upstream that a reload puts in another pool keep its state.
type Snapshot map[string][]savedHost

type savedHost struct {
	checks            [2]CheckConfig
	verdicts          [2]verdict
	drainedEverywhere bool
}

// Add copies what a registry knows that a new host would not assume. It takes the lock.
func (s Snapshot) Add(r *Registry) {
	r.Lock()
	defer r.Unlock()
	for _, h := range r.hosts {
		if h.drainedEverywhere || h.verdicts != [2]verdict{} {
			s[h.Address] = append(s[h.Address], savedHost{r.rules.Checks, h.verdicts, h.drainedEverywhere})
		}
	}
}

func (s Snapshot) restore(h *Host, checks [2]CheckConfig) {
	for _, saved := range s[h.Address] {
		if saved.drainedEverywhere {
			h.drained, h.drainedEverywhere = true, true
		}
		for check := range checks {
			if saved.checks[check].Fingerprint == checks[check].Fingerprint {
				h.verdicts[check] = saved.verdicts[check]
			}
		}
	}
}
