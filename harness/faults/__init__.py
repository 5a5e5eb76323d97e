"""Bugs planted in the reference engine from outside, to measure what the suites catch."""
