"""The client for transformers. It sends each call to the worker process that holds the model."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Acceptance, FinishReason, Output, Request, Tokens
from specparity.harness.clients.boundaries import model_boundaries
from specparity.harness.clients.calls import LOOKAHEAD, Call, Refused, Row
from specparity.harness.clients.child import Child, rows_of
from specparity.harness.clients.client import Client, Connection
from specparity.harness.clients.transformers.keywords import command, keywords_of, options_for
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.verdicts import EngineError, Unsupported
from specparity.harness.prompts import Chat
from specparity.harness.prompts.builtin import REPETITIVE

FEATURES = frozenset(map(Feature, ("acceptance", "stop_tokens", "logprobs", "sampling", "seed", "penalties")))
HINTS = {
    Feature.LORA: "PEFT folders under `adapters` in a --config file",
    Feature.STOP_STRINGS: "transformers 4.41 or later",
}
_WAYS_TO_DRAFT = ("use_mtp", "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


class TransformersClient(Client):
    concurrent = False
    depth = 100
    option_names = tuple(options_for(0, 0, (0,)))

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        insist(connection.model, "--engine transformers needs --model NAME")
        insist(connection.url is None, "--engine transformers runs the model itself, and takes no URL")
        assistant = connection.args.get("assistant_model")
        insist(assistant is None or isinstance(assistant, str), "assistant_model must be a model's name or folder")
        self._setup = {
            "model": connection.model,
            "assistant": assistant,
            "adapters": connection.adapters,
            "dtype": connection.dtype or "float32",
            "device": connection.device,
            "head": _head(connection.args),
        }
        self._child = Child(Path(__file__).with_name("worker.py"), "LoadedModel", self._setup, connection.timeout)
        self._facts: dict[str, Any] = {}

    def describe(self) -> EngineInfo:
        try:
            facts = self._facts = self._child.ask("describe")
        except Refused as error:
            raise InputError(f"transformers cannot load the model: {error}") from error
        known = facts["keywords"]
        for name in self.connection.args:
            valid = name in known or name in ("assistant_model", "custom_generate")
            insist(valid, f"{name!r} is no argument of generate in transformers {facts['version']}")
        has = {Feature.STOP_STRINGS: "stop_strings" in known, Feature.LORA: bool(self.connection.adapters)}
        eos = tuple(facts["eos"])
        word, next_word = self._first_tokens()
        return EngineInfo(
            "transformers",
            facts["version"],
            str(self.connection.model),
            FEATURES | {feature for feature, present in has.items() if present},
            str(self._setup["dtype"]),
            eos,
            HINTS,
            self.connection.adapters,
            {name: value for name, value in options_for(word, next_word, eos).items() if name in known},
            {"parameters": str(facts["parameters"]), "vocab_size": str(facts["vocab_size"])},
            facts["vocab_size"],
            facts["context"],
            self.connection.device,
            clips_last_step=True,
            drafts_follow_sampling=True,
            boundaries=model_boundaries(Path(facts["folder"])),
            parameters=tuple(name for name in known if not name.startswith("_")),
        )

    def tokenizer(self) -> "TransformersClient":
        return self

    def encode(self, text: str) -> Tokens:
        return tuple(self._child.ask("encode", text=text))

    def encode_chat(self, chat: Chat) -> Tokens:
        try:
            return tuple(self._child.ask("encode_chat", messages=chat.as_json(), tools=chat.tools))
        except Refused as error:
            raise InputError(str(error)) from error

    def decode(self, tokens: Tokens) -> str:
        return str(self._child.ask("decode", tokens=tokens))

    def generate(self, call: Call) -> Output:
        request = call.request
        keywords = self._keywords(request) | dict(self.connection.args)
        # The scores equal the logits unless something shapes them, so one output can vouch for both.
        chosen = "scores" if request.sampling.greedy and not call.shaped else "logits"
        if request.logprobs is not None:
            keywords |= {f"output_{chosen}": True} | ({"output_logits": True} if request.logprobs else {})
        reproduce = command(self._setup, request, call.adapter, keywords, self._facts)
        try:
            reply = self._ask("generate", call, request.logprobs or 0, keywords=keywords, seed=request.sampling.seed)
        except EngineError as error:
            raise type(error)(f"{error}\n  request:  {reproduce}") from None
        tokens = tuple(reply["tokens"])
        output = Output(tokens, self._finish_reason(request, tokens, keywords["eos_token_id"]), reproduce=reproduce)
        if request.logprobs is not None:
            tops = rows_of(reply["logits" if request.logprobs else chosen])
            output = replace(output, logprobs=tuple(reply[f"chosen_{chosen}"]), top_logprobs=tops)
        return replace(output, acceptance=_acceptance(reply["steps"], reply["drafted"]))

    def score(self, call: Call, tokens: Sequence[int], positions: Sequence[int], info: EngineInfo) -> list[Row]:
        if not call.shaped:
            return list(rows_of(self._ask("read", call, self.depth, tokens=tokens, positions=positions)))
        sampling = replace(call.request.sampling, temperature=0.0)
        keywords = self._keywords(replace(call.request, sampling=sampling, stop_strings=()))
        shaped = rows_of(self._ask("force", call, self.depth, tokens=tokens, keywords=keywords))
        # The rows end at a stop. A token that comes after one is for the checks of stops to report.
        return [shaped[n] if n < len(shaped) else ((tokens[n], 0.0),) for n in positions]

    def without_speculation(self) -> Client:
        baseline = copy.copy(self)
        baseline.connection = replace(self.connection, role="baseline", args={})
        return baseline

    def stated(self) -> Mapping[str, Any]:
        """Only a head drafts the same number of tokens at every step."""
        head = _head(self.connection.args)
        return {"drafter": head, "num_steps": self._facts["head"]["num_steps"], "topk": 1} if head else {}

    def close(self) -> None:
        self._child.close()

    def _first_tokens(self) -> Tokens:
        """How the model goes on after the first repetitive prompt. The options are aimed at these two tokens."""
        call = Call(Request("aims", self.encode(REPETITIVE[0]), 2, ignore_eos=True))
        return tuple(self._ask("generate", call, 0, keywords=self._keywords(call.request), seed=None)["tokens"])

    def _ask(self, method: str, call: Call, depth: int, **arguments: Any) -> Any:
        weight = 1 + len(arguments.get("tokens", ())) // LOOKAHEAD
        prompt = call.request.prompt
        return self._child.ask(method, weight, prompt=prompt, adapter=call.adapter, depth=depth, **arguments)

    def _keywords(self, request: Request) -> dict[str, Any]:
        return keywords_of(request, tuple(self._facts["eos"]), self._facts["vocab_size"])

    def _finish_reason(self, request: Request, tokens: Tokens, stops: list[int]) -> FinishReason:
        """The finish reason, from the tokens, since `generate` gives none."""
        text, whole = (self.decode(tokens), self.decode(request.prompt + tokens)) if request.stop_strings else ("", "")
        for stop in request.stop_strings:
            if stop not in text and stop in whole[max(len(whole) - len(text) - len(stop) + 1, 0) :]:
                raise Unsupported("transformers also stops at a stop string that begins in the prompt")
        if len(tokens) < request.max_new_tokens or tokens[-1] in stops:
            return "stop"
        return "stop" if any(stop in text for stop in request.stop_strings) else "length"


def _head(args: Mapping[str, Any]) -> str | None:
    """The kind of head that drafts. Given several ways to speculate, transformers would silently take one."""
    dflash = args.get("speculation_type") == "dflash"
    if not (dflash or args.get("use_mtp")):
        return None
    insist(not dflash or args.get("assistant_model"), 'speculation_type "dflash" needs the head as assistant_model')
    ways = [way for way in _WAYS_TO_DRAFT if args.get(way)]
    insist(len(ways) == 1, f"{' and '.join(ways)} are different ways to speculate; give one")
    return "dflash" if dflash else "mtp"


def _acceptance(steps: list[int], drafted: int) -> Acceptance:
    """Counts from the tokens of each pass. The first pass verifies drafts too, so all but its first token is a step."""
    sizes = [steps[0] - 1, *steps[1:]] if steps else []
    per_step = tuple(size - 1 for size in sizes if size > 0)
    return Acceptance(sum(per_step), max(drafted, sum(per_step)), per_step)
