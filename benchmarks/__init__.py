"""Measurements: speed against peers, scaling, the engine's numerical noise, and the time of `specparity acceptance`."""
