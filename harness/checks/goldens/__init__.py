"""Goldens: snapshots of the oracle's tokens, accepted drafts and KV on the bundled models. No engine writes them."""
