"""The worker process: a model and its draft model in mlx-lm. It imports nothing from specparity."""

from importlib import import_module
from inspect import signature
from itertools import chain, repeat
from typing import Any

Json = dict[str, Any]
CHUNK = 256
"""The tokens of one scoring pass, which bounds the memory for its logits."""


class MlxModels:
    def load(self, model: str, draft_model: str | None, dtype: str) -> None:
        self.mx, self.library = import_module("mlx.core"), import_module("mlx_lm")
        # `mlx_lm.generate` is also the name of a function.
        self.steps, self.sampling = import_module("mlx_lm.generate"), import_module("mlx_lm.sample_utils")
        self.model, self.tokenizer, self.config = self.library.load(model, return_config=True)
        self.draft_model = None if draft_model is None else self.library.load(draft_model)[0]
        self.eos = sorted(self.tokenizer.eos_token_ids)
        self.vocab_size = self._width(self.model)
        if self.draft_model is not None and self._width(self.draft_model) > self.vocab_size:
            raise ValueError("the draft model has tokens that the model lacks")
        caches = import_module("mlx_lm.models.cache")
        if self.draft_model is not None and not caches.can_trim_prompt_cache(caches.make_prompt_cache(self.model)):
            raise ValueError("its cache cannot be trimmed, as in a hybrid, so it takes no draft model")
        for one in (self.model, self.draft_model):
            if one is not None:
                one.set_dtype(getattr(self.mx, dtype))

    def describe(self) -> Json:
        return {
            "version": self.library.__version__,
            "device": self.mx.default_device().type.name,
            "eos": self.eos,
            "vocab_size": self.vocab_size,
            "context": (self.config.get("text_config") or self.config).get("max_position_embeddings"),
            "plain": _defaults(self.steps.generate_step),
            "speculative": _defaults(self.steps.speculative_generate_step),
            "shaping": [*_defaults(self.sampling.make_sampler), *_defaults(self.sampling.make_logits_processors)],
        }

    def generate(self, prompt: list[int], keywords: Json, depth: int | None) -> Json:
        """`keywords` are those of `keywords_of`. Without a `depth` it gives no logprobs."""
        self.tokenizer.eos_token_ids = keywords["stops"]
        if keywords["seed"] is not None:
            self.mx.random.seed(keywords["seed"])
        given = keywords["generate"] | {
            "sampler": self._sampler(**keywords["sampler"]),
            "logits_processors": self._processors(keywords["processors"]),
            "draft_model": self.draft_model if keywords["generate"].get("draft_model") else None,
        }
        reply: Json = {"tokens": [], "from_draft": [], "logprobs": [], "top_logprobs": []}
        for response in self.library.stream_generate(self.model, self.tokenizer, prompt, **given):
            reply["tokens"].append(response.token)
            reply["from_draft"].append(response.from_draft)
            reply["finish_reason"] = response.finish_reason
            if depth is not None:
                reply["logprobs"].append(response.logprobs[response.token].item())
                reply["top_logprobs"].append(self._top(response.logprobs, depth))
        return reply

    def read(self, tokens: list[int], rows: list[int], depth: int) -> Any:
        """The logprobs after each of `rows`, from prefill passes. Beside decoding, these show the engine's noise."""
        cache, found = import_module("mlx_lm.models.cache").make_prompt_cache(self.model), {}
        for start in range(0, max(rows) + 1, CHUNK):
            logits = self.model(self.mx.array([tokens[start : start + CHUNK]]), cache=cache)[0]
            self.mx.eval([layer.state for layer in cache])
            for row in (row for row in rows if start <= row < start + CHUNK):
                scores = logits[row - start].astype(self.mx.float32)
                found[row] = self._top(scores - self.mx.logsumexp(scores), depth)
        return [found[row] for row in rows]

    def force(self, prompt: list[int], tokens: list[int], keywords: Json, depth: int) -> Any:
        """The logprobs before each of `tokens`, as decoding without a draft model is led along them."""
        led = chain(tokens, repeat(0))  # It computes one step ahead.
        given = keywords["generate"] | {
            "max_tokens": len(tokens),
            "sampler": lambda _: self.mx.array([next(led)]),
            "logits_processors": self._processors(keywords["processors"]),
        }
        steps = self.steps.generate_step(self.mx.array(prompt), self.model, **given)
        return [self._top(logprobs, depth) for _, logprobs in steps]

    def _sampler(self, temperature: float, top_k: int | None, top_p: float) -> Any:
        """mlx-lm's own filters, in a request's order. `make_sampler` alone applies top-p first and temperature last."""
        if not temperature:
            return None
        draw, log_softmax = self.sampling.make_sampler(1.0, top_p), import_module("mlx.nn").log_softmax
        return lambda row: draw(log_softmax((self.sampling.apply_top_k(row, top_k) if top_k else row) / temperature))

    def _processors(self, given: Json) -> Any:
        return self.sampling.make_logits_processors(**given | {"logit_bias": dict(given.get("logit_bias", ()))})

    def _width(self, model: Any) -> int:
        """The number of its logits. mlx is lazy, so this computes nothing."""
        return int(model(self.mx.array([[0]])).shape[-1])

    def _top(self, logprobs: Any, depth: int) -> list[tuple[int, float]]:
        ids = self.mx.argsort(-logprobs)[:depth]
        return list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))


def _defaults(function: Any) -> Json:
    """Its optional parameters, each with its default if that is a whole number."""
    optional = (one for one in signature(function).parameters.values() if one.default is not one.empty)
    return {one.name: one.default if type(one.default) is int else None for one in optional}
