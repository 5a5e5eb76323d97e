"""llama.cpp's server, through its native interface."""

from specparity.harness.adapters.llamacpp.client import LlamaCppClient

__all__ = ["LlamaCppClient"]
