"""The path under which release 0.1.0 offered `Passes`."""

from specparity.harness.clients.client import Passes

__all__ = ["Passes"]
