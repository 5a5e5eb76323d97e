"""The claims that specparity makes about an engine."""
