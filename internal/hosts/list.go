package hosts

// attempts is a list, oldest first. It is linked through its members, so that joining it allocates nothing.
type attempts struct{ oldest, newest *Attempt }

func (l *attempts) add(a *Attempt) {
	a.list, a.older = l, l.newest
	if a.older == nil {
		l.oldest = a
	} else {
		a.older.newer = a
	}
	l.newest = a
}

// unlist takes the attempt out of its list, if it is in one.
func (a *Attempt) unlist() {
	switch {
	case a.list == nil:
		return
	case a.older == nil:
		a.list.oldest = a.newer
	default:
		a.older.newer = a.newer
	}
	if a.newer == nil {
		a.list.newest = a.older
	} else {
		a.newer.older = a.older
	}
	a.list, a.older, a.newer = nil, nil, nil
}
