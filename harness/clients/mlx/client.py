"""The client for mlx-lm. It runs the library, since its server takes no token ids and reports no accepted drafts."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Acceptance, Output, Request
from specparity.harness.clients.boundaries import model_boundaries, stated_boundaries
from specparity.harness.clients.calls import LOOKAHEAD, Call, Refused, Row
from specparity.harness.clients.child import Child, rows_of
from specparity.harness.clients.client import Client, Connection, not_neutral
from specparity.harness.clients.mlx.keywords import command, keywords_of, options_for
from specparity.harness.clients.openai.client import tokenizer_folder
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.verdicts import EngineError
from specparity.harness.prompts import FolderTokenizer, Tokenizer

FEATURES = frozenset(map(Feature, ("acceptance", "stop_tokens", "logprobs", "sampling", "seed", "penalties")))
_DRAFTING = ("draft_model", "num_draft_tokens")
_SET_BY_REQUESTS = ("max_tokens", "sampler", "logits_processors", "temp", "repetition_context_size")
"""Parameters that cases cover under other names."""
_OBJECTS = ("prompt_cache", "stream", "prompt_progress_callback", "input_embeddings")
"""Parameters that JSON cannot hold."""


class MlxClient(Client):
    concurrent = False
    depth = 100
    option_names = tuple(options_for(()))

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        insist(connection.model, "--engine mlx needs --model NAME")
        insist(connection.url is None, "--engine mlx runs the model itself; for mlx_lm.server use --engine openai")
        insist(not connection.adapters, "--engine mlx takes no LoRA adapters")
        draft_model = connection.args.get("draft_model")
        insist(draft_model is None or isinstance(draft_model, str), "draft_model must be a model's name or folder")
        self._model, self._dtype = str(connection.model), connection.dtype or "float32"
        setup = {"model": self._model, "draft_model": draft_model, "dtype": self._dtype}
        self._child = Child(Path(__file__).with_name("worker.py"), "MlxModels", setup, connection.timeout)
        self._facts: dict[str, Any] = {}

    def describe(self) -> EngineInfo:
        try:
            facts = self._facts = self._child.ask("describe")
        except Refused as error:
            advice = "; pip install mlx-lm, and on Linux 'mlx[cpu]'" if "No module named 'mlx" in str(error) else ""
            raise InputError(f"mlx-lm cannot load the model: {error}{advice}") from error
        known = {"draft_model", *self._defaults()} - {*_SET_BY_REQUESTS, *_OBJECTS}
        for name in self.connection.args:
            insist(name in known, f"mlx-lm {facts['version']} takes {', '.join(sorted(known))} here, and not {name!r}")
        settings, folder = self._settings(), tokenizer_folder(self._model)
        self._tokenizer = FolderTokenizer(folder)
        quantized_from = settings["quantized_kv_start"] if settings["kv_bits"] else None
        return EngineInfo(
            "mlx-lm",
            facts["version"],
            self._model,
            FEATURES,
            self._dtype,
            tuple(facts["eos"]),
            options=options_for(self._tokenizer.encode("one two three four")[-3:]),
            identity={"vocab_size": str(facts["vocab_size"])},
            vocab_size=facts["vocab_size"],
            context=facts["context"],
            device=facts["device"],
            logprobs_after_penalties=True,
            clips_last_step=True,
            drafts_follow_sampling=True,
            drafts_in_first_pass=True,
            boundaries=model_boundaries(folder)
            | stated_boundaries(chunk=settings["prefill_step_size"], quantized_cache=quantized_from),
            parameters=tuple(name for name in (*self._defaults(), *facts["shaping"]) if name not in _SET_BY_REQUESTS),
        )

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def generate(self, call: Call) -> Output:
        request = call.request
        keywords = self._keywords(request, self.connection.args)
        reproduce = command(self._model, self._dtype, request.prompt, keywords)
        try:
            reply = self._child.ask("generate", prompt=request.prompt, keywords=keywords, depth=request.logprobs)
        except EngineError as error:
            raise type(error)(f"{error}\n  request:  {reproduce}") from None
        output = Output(tuple(reply["tokens"]), reply["finish_reason"], reproduce=reproduce)
        if request.logprobs is not None:
            output = replace(output, logprobs=tuple(reply["logprobs"]), top_logprobs=rows_of(reply["top_logprobs"]))
        if not self._drafts:
            return replace(output, acceptance=Acceptance(sum(reply["from_draft"])))
        most = self._settings()["num_draft_tokens"]
        return replace(output, acceptance=acceptance_of(reply["from_draft"], most, request.max_new_tokens))

    def score(self, call: Call, tokens: Sequence[int], positions: Sequence[int], info: EngineInfo) -> list[Row]:
        if not (call.shaped or self._plain_args().keys() - {"prefill_step_size"}):  # The others change the cache.
            read = (*call.request.prompt, *tokens[: max(positions)])
            last = [len(call.request.prompt) + position - 1 for position in positions]
            return list(rows_of(self._child.ask("read", tokens=read, rows=last, depth=self.depth)))
        first, keywords = min(positions), self._keywords(call.request, self._plain_args())
        prompt, led = (*call.request.prompt, *tokens[:first]), (*tokens[first : max(positions)], 0)
        weight = 1 + len(led) // LOOKAHEAD
        rows = rows_of(self._child.ask("force", weight, prompt=prompt, tokens=led, keywords=keywords, depth=self.depth))
        return [rows[position - first] for position in positions]

    def without_speculation(self) -> Client:
        baseline = copy.copy(self)
        baseline.connection = replace(self.connection, role="baseline", args=self._plain_args())
        return baseline

    def stated(self) -> Mapping[str, Any]:
        if not self._drafts:
            return {}
        return {"drafter": "draft_model", "num_steps": self._settings()["num_draft_tokens"], "topk": 1}

    def acceptance_settings(self) -> Mapping[str, Any]:
        return not_neutral(self.connection.args, {"kv_bits": ()})

    def close(self) -> None:
        self._child.close()

    @property
    def _drafts(self) -> bool:
        return bool(self.connection.args.get("draft_model"))

    def _defaults(self) -> dict[str, Any]:
        """Those of the generator that serves this side. The two differ in the size of a prefill's chunks."""
        return dict(self._facts["speculative" if self._drafts else "plain"])

    def _settings(self) -> dict[str, Any]:
        return self._defaults() | dict(self.connection.args)

    def _plain_args(self) -> dict[str, Any]:
        return {name: value for name, value in self.connection.args.items() if name not in _DRAFTING}

    def _keywords(self, request: Request, args: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in args.items() if value is not None}
        return keywords_of(request, given, tuple(self._facts["eos"]), self._facts["vocab_size"])


def acceptance_of(from_draft: Sequence[bool], num_draft_tokens: int, max_new_tokens: int) -> Acceptance:
    """A step is a run of accepted drafts and the target's own token. It drafts no further than the limit."""
    starts = [n for n in range(len(from_draft)) if n == 0 or not from_draft[n - 1]]
    per_step = tuple(sum(from_draft[start:end]) for start, end in zip(starts, [*starts[1:], None], strict=False))
    drafted = sum(min(num_draft_tokens, max_new_tokens - start) for start in starts)
    return Acceptance(sum(per_step), drafted, per_step)
