"""The public Python interface: what suites and adapters import."""
