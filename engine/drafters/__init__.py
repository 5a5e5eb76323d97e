"""Drafters. Each is a module named as in `Settings.drafter`, with a function `load(DraftContext) -> Drafter`."""
