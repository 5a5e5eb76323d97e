"""Properties of a correct engine. Every run of every suite is held to all that it shows enough for.

A check takes a `JudgedRun`, yields a `Finding` for each broken property, and counts what it saw exercised.
"""
