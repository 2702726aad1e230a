package hosts

// Snapshot is what the running pools' checks have found at each address. It lets an
// upstream that a reload puts in another pool keep its state.
type Snapshot map[string][]savedHost

type savedHost struct {
	checks   [2]CheckConfig
	verdicts [2]verdict
}

// Add copies what a registry knows that a new host would not assume. It takes the lock.
func (s Snapshot) Add(r *Registry) {
	r.Lock()
	defer r.Unlock()
	for _, h := range r.hosts {
		if h.verdicts != [2]verdict{} {
			s[h.Address] = append(s[h.Address], savedHost{h.Probing.Checks, h.verdicts})
		}
	}
}

func (s Snapshot) restore(h *Host) {
	for _, saved := range s[h.Address] {
		for check, config := range h.Probing.Checks {
			if saved.checks[check].Fingerprint == config.Fingerprint {
				h.verdicts[check] = saved.verdicts[check]
			}
		}
	}
}
