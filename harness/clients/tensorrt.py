"""The client for TensorRT-LLM's `trtllm-serve`. It follows that server's source, and has met only a mock of it."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from specparity.engine.errors import insist
from specparity.harness.clients.boundaries import stated_boundaries
from specparity.harness.clients.calls import Refused, fresh_cache
from specparity.harness.clients.client import Connection
from specparity.harness.clients.openai import routes
from specparity.harness.clients.openai.client import OpenAIClient
from specparity.harness.clients.openai.dialect import Dialect
from specparity.harness.clients.queries import Answer, Query
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.prompts import Tokenizer

WIRE = "tensorrt_llm"
SIZES = ("max_seq_len", "max_num_tokens", "max_batch_size", "tokens_per_block")
"""Settings that the server does not tell, so the user may give them among the arguments. No request holds them."""
TOKENS_PER_BLOCK = 32
HINTS = {
    Feature.LOGPROBS: "logprobs, which TensorRT-LLM refuses under speculation",
    Feature.PREFIX_CACHE: "a release whose /v1/completions takes cache_salt",
    Feature.STOP_STRINGS: "text and token ids in one answer; the cases of routes judge stop strings",
    Feature.LORA: "a client that sends lora_request",
    **dict.fromkeys((Feature.SAMPLING, Feature.SEED), "a baseline that lists its top logprobs by id"),
}


class TensorRTClient(OpenAIClient):
    def __init__(self, connection: Connection) -> None:
        self._sizes = {name: connection.args[name] for name in SIZES if name in connection.args}
        for name, size in self._sizes.items():
            insist(type(size) is int and size > 0, f"{name} must be a positive whole number, not {size!r}")
        fields = {name: value for name, value in connection.args.items() if name not in SIZES}
        super().__init__(replace(connection, args=fields))
        self._salts_chats = False

    def describe(self) -> EngineInfo:
        info, sizes = super().describe(), self._sizes
        self._salts_chats = "cache_salt" in info.parameters
        block, chunk = sizes.get("tokens_per_block", TOKENS_PER_BLOCK), sizes.get("max_num_tokens")
        return replace(
            info,
            name="TensorRT-LLM",
            version=self._version(),
            hints={**info.hints, **HINTS},
            context=sizes.get("max_seq_len") or info.context or self._context_of_model(),
            boundaries={**info.boundaries, **stated_boundaries(block=block, chunk=chunk)},
            batch_sizes=(sizes["max_batch_size"],) if "max_batch_size" in sizes else (),
        )

    def answer(self, query: Query) -> Answer:
        if self.connection.role == "candidate" and (query.logprobs or query.fields.get("logprobs")):
            raise Unsupported("TensorRT-LLM gives no logprobs under speculation, and some releases die of the request")
        own: dict[str, Any] = {}
        if query.n > 1 and not query.random:
            own |= {"top_k": None, "top_p": 1e-6}  # It takes top_k=1 for greedy, and refuses several greedy choices.
        if query.schema is not None:
            own["response_format"] = {"type": "json", "schema": query.schema}  # Older releases lack `json_schema`.
        if self._salts_chats and not isinstance(query.prompt, str):
            own["cache_salt"] = fresh_cache()
        always = {"model": self._card["id"], **self.connection.args}
        return routes.answer(self._web, replace(query, fields={**own, **query.fields}), WIRE, always)

    def _discover(self, card: dict[str, Any], tokenizer: Tokenizer | None, hit_length: int) -> Dialect:
        """A proxy may list the model under another owner, and the candidate must still get no request for logprobs."""
        return super()._discover(card | {"owned_by": WIRE}, tokenizer, hit_length)

    def _version(self) -> str:
        with suppress(Refused):
            return str(self._web.get("/version")["version"])
        return "(unknown release)"

    def _context_of_model(self) -> int | None:
        """The server's default for `max_seq_len`."""
        folder = self._tokenizer_folder(self._card, required=False)
        if folder is None or not (folder / "config.json").is_file():
            return None
        with suppress(ValueError, AttributeError):
            config = json.loads((folder / "config.json").read_bytes())
            context = (config.get("text_config") or config).get("max_position_embeddings")
            return context if type(context) is int else None
        return None
