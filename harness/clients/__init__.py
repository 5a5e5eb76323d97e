"""Talking to other projects' engines: one `Client` for each wire format."""
