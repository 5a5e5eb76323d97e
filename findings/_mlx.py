"""What the scripts for mlx-lm share."""

from itertools import islice
from typing import Any

import mlx.core as mx
import mlx_lm

PROMPT = list(range(10, 30))


class Model:
    """A model in float32 that stops at no token. The keywords replace entries of its config.json."""

    def __init__(self, name: str, **config: Any) -> None:
        self.network, self.tokenizer = mlx_lm.load(name, model_config=config)
        self.network.set_dtype(mx.float32)
        self.tokenizer.eos_token_ids = []

    def responses(self, prompt: list[int] = PROMPT, count: int = 12, **keywords: Any) -> list[Any]:
        stream = mlx_lm.stream_generate(self.network, self.tokenizer, prompt, **{"max_tokens": count} | keywords)
        try:
            return list(islice(stream, count))
        finally:
            stream.close()

    def tokens(self, prompt: list[int] = PROMPT, count: int = 12, **keywords: Any) -> list[int]:
        return [response.token for response in self.responses(prompt, count, **keywords)]

    def outcome(self, prompt: list[int] = PROMPT, count: int = 12, **keywords: Any) -> list[int] | str:
        """The new tokens, or the exception."""
        try:
            return self.tokens(prompt, count, **keywords)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
