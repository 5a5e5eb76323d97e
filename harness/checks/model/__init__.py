"""Checks on what a trace shows of the models: trees, logits, KV and graphs. They bind any engine that has a trace."""
