"""Bugs planted in the reference engine from outside, to measure what the suites catch.

Every `@fault` and `@harmless` in a module of this folder is found by itself. Such a module imports no torch at its top.
"""
