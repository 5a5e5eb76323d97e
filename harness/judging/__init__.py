"""Joins a driver and a scorer into a subject, and runs a case's scenarios on it."""
