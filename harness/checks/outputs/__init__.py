"""Checks on what any engine returns: tokens, stops, logprobs and accepted counts."""
