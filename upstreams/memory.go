package upstreams

// Memory is what the running pools know about each address. It lets an
// upstream that a reload puts in another pool keep its state.
type Memory map[string][]recollection

type recollection struct {
	checks            [2]CheckConfig
	verdicts          [2]verdict
	drainedEverywhere bool
}

// Remember copies what pools know that a new host would not assume.
func Remember(pools []*Pool) Memory {
	memory := make(Memory)
	for _, p := range pools {
		p.mu.Lock()
		for _, h := range p.hosts {
			if h.drainedEverywhere || h.verdicts != [2]verdict{} {
				memory[h.Address] = append(memory[h.Address], recollection{p.Checks, h.verdicts, h.drainedEverywhere})
			}
		}
		p.mu.Unlock()
	}
	return memory
}

func (m Memory) teach(h *Host, p *Pool) {
	for _, r := range m[h.Address] {
		if r.drainedEverywhere {
			h.drained, h.drainedEverywhere = true, true
		}
		for check := range r.checks {
			if r.checks[check].Question == p.Checks[check].Question {
				h.verdicts[check] = r.verdicts[check]
			}
		}
	}
}
