"""Real engines, started on loopback, with the verdict that each set-up must get."""
