"""Which cases a run takes: selectors, comments, groups, changed files and shards."""
