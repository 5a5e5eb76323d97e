"""Goldens: the oracle's answers on the bundled models, kept as snapshots so that no engine can bless its own bug."""
