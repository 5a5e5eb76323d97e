"""The one driver for every other engine, whose servers it starts or connects to."""
