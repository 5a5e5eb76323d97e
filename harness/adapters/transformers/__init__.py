"""transformers' `generate`, in a child process that imports whichever release it finds."""

from specparity.harness.adapters.transformers.client import TransformersClient

__all__ = ["TransformersClient"]
