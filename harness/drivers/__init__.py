"""Playing a scenario on an engine."""
