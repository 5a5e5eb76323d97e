"""Comparisons that a suite calls itself, mostly between two runs."""
