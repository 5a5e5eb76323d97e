"""vLLM: its client, and the configuration that judges it on the bundled models."""
