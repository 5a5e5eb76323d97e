"""transformers' `generate`, in a child process that imports whichever release it finds."""

from specparity.harness.clients.transformers.client import TransformersClient

__all__ = ["TransformersClient"]
