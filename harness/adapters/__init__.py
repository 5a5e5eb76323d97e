"""Adapters: one call to any engine."""
