"""A run's results, the formats they are written in, and how reports merge and compare."""
