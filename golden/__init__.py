"""The tiny models and the oracle's snapshots of them."""
