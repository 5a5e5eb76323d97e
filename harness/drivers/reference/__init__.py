"""The reference engine's driver. Only this package and `faults` import the engine's code."""
