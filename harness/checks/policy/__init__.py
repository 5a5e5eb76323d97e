"""Checks on the reference engine's own scheduling, paging and reuse. Other engines may decide these otherwise."""
