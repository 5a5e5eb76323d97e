"""Any server with OpenAI's completions interface, with as much as it shows."""

from specparity.harness.clients.openai.client import OpenAIClient

__all__ = ["OpenAIClient"]
