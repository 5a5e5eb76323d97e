"""Scripts that measure the project itself. They are not installed."""
