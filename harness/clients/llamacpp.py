"""llama.cpp's server, through its native `/completion`, tokenizer and chat template."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from specparity.engine.errors import InputError
from specparity.engine.requests import Acceptance, FinishReason, Output, Request, Tokens
from specparity.harness.clients.calls import LOOKAHEAD, Call, Refused, Row, Stalled, score_by_continuing
from specparity.harness.clients.client import Client, Connection
from specparity.harness.clients.openai import routes
from specparity.harness.clients.parameters import passed_on
from specparity.harness.clients.queries import Answer, Query
from specparity.harness.clients.web import Web
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.verdicts import EngineError, Unsupported
from specparity.harness.prompts import Chat

FEATURES = frozenset(
    Feature(name)
    for name in ("acceptance", "prefix_cache", "abort", "stop_strings", "logprobs", "sampling", "seed", "penalties")
)
HINTS = {
    Feature.LORA: "--lora FILE on both servers",
    Feature.UPKEEP: "--allow-flush, and a server with --slot-save-path",
}
_BOUNDARIES = {"micro-batch": 512, "shortest hit": 64}
"""The default of --ubatch-size, which the server does not show, and the shortest prompt whose state a hybrid saves."""
# The server parses its output as a chat message, and answers HTTP 500 unless it is UTF-8. This parser reads nothing.
_NO_PARSER = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}
_FORCING_BIAS = 50.0
"""A logit bias that makes a token all but certain, and keeps the others' probabilities within float32's range."""
_SHARED_TOKENS = 4
"""The shortest common prefix that is worth waiting for a slot. A shorter one is chance, such as a BOS."""
_FINISH_REASONS: dict[str, FinishReason] = {"eos": "stop", "word": "stop", "limit": "length"}


class ServerTokenizer:
    def __init__(self, web: Web) -> None:
        self._web = web
        self._special: dict[int, bool] = {}

    def encode(self, text: str) -> Tokens:
        return self.pieces(text, add_special=True)

    def encode_chat(self, chat: Chat) -> Tokens:
        tools = {"tools": chat.tools} if chat.tools else {}
        try:
            text = self._web.post("/apply-template", {"messages": chat.as_json(), **tools})["prompt"]
        except Refused as error:
            raise InputError(f"the chat template refuses this chat: {str(error).splitlines()[0]}") from error
        return self.encode(text)

    def decode(self, tokens: Tokens) -> str:
        return self._text(tuple(token for token in tokens if not self._is_special(token)))

    def pieces(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> Tokens:
        body = {"content": text, "add_special": add_special, "parse_special": parse_special}
        return tuple(self._web.post("/tokenize", body)["tokens"])

    def _text(self, tokens: Tokens) -> str:
        return str(self._web.post("/detokenize", {"tokens": tokens})["content"])

    def _is_special(self, token: int) -> bool:
        """Whether a token is special. The server has no list, but tokenizes its text back only with `parse_special`."""
        if token not in self._special:
            text = self._text((token,))
            read_back = token in self.pieces(text)
            self._special[token] = read_back and token not in self.pieces(text, parse_special=False)
        return self._special[token]


def precision_of(meta: dict[str, Any]) -> str:
    """The precision, from the bits per weight. 16 bits count as bfloat16, which is noisier than float16."""
    bits = 8 * meta["size"] / meta["n_params"]
    return "float32" if bits > 28 else "bfloat16" if bits > 15 else "8bit" if bits > 7.9 else "4bit"


def identity_of(meta: dict[str, Any]) -> dict[str, str]:
    return {name: str(meta[name]) for name in ("n_params", "n_vocab", "n_embd", "size")}


class LlamaCppClient(Client):
    depth = 100
    bans_eos = True
    option_names = ("dry_multiplier", "logit_bias")

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._web = Web(connection)
        self._tokenizer = ServerTokenizer(self._web)
        self._loras: dict[str, int] = {}
        self._extras: dict[str, Any] = dict(connection.args)
        self._fillers: Tokens = ()
        self._slot_count = 0
        self._drafters: list[str] = []
        self._slots: dict[int, tuple[str | None, Tokens]] = {}
        """The cache key and the tokens of the last request in each slot."""

    def describe(self) -> EngineInfo:
        try:
            props = self._web.get("/props")
        except Refused as error:
            raise EngineError(f"{error}; a server that is not llama.cpp's needs --engine openai") from None
        model = self._web.get("/v1/models")["data"][0]
        for lora in self._web.get("/lora-adapters"):
            name = PurePath(lora["path"]).name
            self._loras[f"{name}#{lora['id']}" if name in self._loras else name] = lora["id"]
        self._fillers = tuple(self._tokenizer.pieces(mark)[-1] for mark in "~^`|@%&$")
        word = self._tokenizer.pieces(" four")[-1]
        self._slot_count, defaults = props.get("total_slots", 0), props["default_generation_settings"]
        offered = {Feature.LORA: self._loras, Feature.UPKEEP: self.connection.may_flush and self._slot_count}
        return EngineInfo(
            "llamacpp",
            str(props.get("build_info", "unknown")),
            PurePath(model["id"]).name,
            FEATURES | {Feature.ROUTES} | {feature for feature, there in offered.items() if there},
            precision_of(model["meta"]),
            self._probe(word),
            HINTS,
            tuple(self._loras),
            {"dry_multiplier": "1.5", "logit_bias": json.dumps([[word, -20]])},
            identity_of(model["meta"]),
            model["meta"]["n_vocab"],
            defaults["n_ctx"],
            boundaries=_BOUNDARIES,
            batch_sizes=(self._slot_count,) if self._slot_count else (),
            parameters=(*defaults["params"], "logit_bias", "stop") if "params" in defaults else (),
            upkeep=("flush",) if offered[Feature.UPKEEP] else (),
        )

    def tokenizer(self) -> ServerTokenizer:
        return self._tokenizer

    def generate(self, call: Call) -> Output:
        body = self._body(call)
        with self._completion(call, body) as reply:
            return _output(call.request, reply, self._web.curl("/completion", body))

    def abandon(self, call: Call, after: int) -> Output:
        body = self._body(call) | {"stream": True, "timings_per_token": True}
        reproduce = self._web.curl("/completion", body)
        tokens: list[int] = []
        whole = True
        with self._web.events("/completion", body) as events:
            for count, event in enumerate(events, 1):
                # A stream leaves out the tokens of unfinished characters, so only those before the first are known.
                whole = whole and event["content"].isascii()
                tokens += event["tokens"] if whole else []
                if event["stop"] and whole:
                    return replace(_output(call.request, event | {"tokens": tokens}, reproduce), text=None)
                if count >= after or event["stop"]:
                    acceptance = _acceptance(event.get("timings", {}))
                    return Output(tuple(tokens), "abort", acceptance=acceptance, reproduce=reproduce)
        raise EngineError(f"the stream ended without a last event\n  request:  {reproduce}")

    def answer(self, query: Query) -> Answer:
        return routes.answer(self._web, query, "llamacpp", self.connection.args)

    def upkeep(self, kind: str) -> None:
        try:
            for slot in range(self._slot_count):
                self._web.tell(f"/slots/{slot}?action=erase", {})
        except Refused:
            raise Unsupported("llama.cpp erases a slot only if it was started with --slot-save-path") from None

    def score(self, call: Call, tokens: Sequence[int], positions: Sequence[int], info: EngineInfo) -> list[Row]:
        """Sends one request for each position, which finds all but its last token in the slot's cache.

        A baseline generates through a long output instead. A candidate may not, as it would speculate.
        """

        def row(position: int) -> Row:
            step = call.asking(prompt=(*call.request.prompt, *tokens[:position]), max_new_tokens=1)
            return self._shaped(step) if call.shaped else self._top(step.unshaped(), {})[1]

        if self.connection.role == "baseline" and not call.shaped and len(positions) > LOOKAHEAD:
            return score_by_continuing(self.generate, call, tokens, positions, self.depth, row)
        return list(map(row, positions))

    def acceptance_settings(self) -> Mapping[str, Any]:
        """`ngram-mod` has one table for all requests, so it drafts an answer better the second time."""
        return {"spec_type": "ngram-mod"} if "ngram-mod" in self._drafters else {}

    def close(self) -> None:
        self._web.close()

    def _probe(self, word: int) -> Tokens:
        """Learn the drafters, whether our parser is taken, and which tokens end generation: those banned on request."""
        body = self._body(Call(Request("probe", (word,), 1, ignore_eos=True)))
        try:
            reply = self._web.post("/completion", body | _NO_PARSER)
            self._extras = _NO_PARSER | self._extras
        except Stalled:
            raise
        except EngineError:
            reply = self._web.post("/completion", body)
        settings = reply["generation_settings"]
        self._drafters = str(settings.get("speculative.types", "")).split(",")
        return tuple(entry["token"] for entry in settings["logit_bias"] if entry["bias"] is None)

    def _body(self, call: Call) -> dict[str, Any]:
        body = _completion(call.request) | self._extras | {"cache_prompt": False}
        # The server has no salt, so a request reads the cache only in a slot that a call with its key has filled.
        shared, slot = max(((self._shared(call, slot), slot) for slot in list(self._slots)), default=(0, 0))
        if shared >= min(_SHARED_TOKENS, len(call.request.prompt)):
            body |= {"cache_prompt": True, "id_slot": slot}
        if self._loras:  # an adapter that is left out stays on
            body["lora"] = [{"id": id_, "scale": float(name == call.adapter)} for name, id_ in self._loras.items()]
        return body

    def _shared(self, call: Call, slot: int) -> int:
        key, held = self._slots[slot]
        if key is None or key != call.cache:
            return 0
        pairs = list(zip(held, call.request.prompt, strict=False))
        return next((n for n, (theirs, ours) in enumerate(pairs) if theirs != ours), len(pairs))

    @contextmanager
    def _completion(self, call: Call, body: dict[str, Any]) -> Iterator[Any]:
        with self._web.answer("/completion", body) as reply:
            self._slots[reply["id_slot"]] = (call.cache, (*call.request.prompt, *reply["tokens"][:-1]))
            yield reply

    def _shaped(self, call: Call) -> Row:
        sampling = replace(call.request.sampling, temperature=1.0, top_k=None, top_p=1.0, seed=0)
        filler, top = self._top(call.asking(sampling=sampling), {"post_sampling_probs": True})
        scores = [(token, score - _FORCING_BIAS * (token == filler)) for token, score in top]
        total = math.log(sum(math.exp(score) for _, score in scores))
        return tuple((token, score - total) for token, score in scores)

    def _top(self, call: Call, extras: dict[str, Any]) -> tuple[int, Row]:
        """A filler token and the next token's row. The filler is forced, as a partial character would get no row."""
        call = call.asking(logprobs=self.depth, stop_strings=(), ignore_eos=False)
        filler = min(self._fillers, key=call.request.prompt.count)
        body = self._body(call) | extras
        # A slot that holds just this prompt must step back a token, which ends build 9222 if the model is a hybrid.
        if body["cache_prompt"] and self._slots[body["id_slot"]][1] == call.request.prompt:
            body["cache_prompt"] = False
        body["logit_bias"] = [*body.get("logit_bias", ()), [filler, _FORCING_BIAS]]
        with self._completion(call, body) as reply:
            return filler, _top(reply["completion_probabilities"][0])


def _completion(request: Request) -> dict[str, Any]:
    """The body of a request. It names every sampler that runs, so that the server's defaults play no part."""
    sampling = request.sampling
    body: dict[str, Any] = {
        "prompt": request.prompt,
        "n_predict": request.max_new_tokens,
        "return_tokens": True,
        "samplers": ["temperature"],
        "temperature": sampling.temperature,
        "mirostat": 0,
        "dynatemp_range": 0,
        "ignore_eos": request.ignore_eos,
        "n_cache_reuse": 0,  # --cache-reuse moves KV that was computed after other tokens, which changes the answer
    }
    if not sampling.greedy:
        body["samplers"] += ["top_k", "top_p"]
        body |= {"top_k": sampling.top_k or 0, "top_p": sampling.top_p}
    if sampling.seed is not None:
        body["seed"] = sampling.seed % (2**32 - 1)  # the largest value asks for a random seed
    if any(name.startswith("dry_") for name, _ in request.options):
        body["samplers"].insert(0, "dry")
    if sampling.penalized:
        body["samplers"].insert(0, "penalties")
        body |= {"repeat_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
        body["repeat_last_n"] = len(request.prompt) + request.max_new_tokens  # newer builds refuse -1
    if request.logprobs is not None:
        body["n_probs"] = max(request.logprobs, 1)
    return body | passed_on(request, "llamacpp")


def _output(request: Request, reply: dict[str, Any], reproduce: str) -> Output:
    tokens, timings = tuple(reply["tokens"]), reply["timings"]
    rows = _rows(reply, tokens) if request.logprobs is not None else None
    return Output(
        tokens,
        _FINISH_REASONS[reply["stop_type"]],
        reply["content"],
        logprobs=None if rows is None else tuple(row.get("logprob") for row in rows),
        top_logprobs=None if rows is None else tuple(_top(row)[: request.logprobs] for row in rows),
        cached_tokens=timings.get("cache_n"),
        acceptance=_acceptance(timings),
        reproduce=reproduce,
    )


def _acceptance(timings: dict[str, Any]) -> Acceptance:
    return Acceptance(timings.get("draft_n_accepted", 0), timings.get("draft_n", 0))


def _top(row: dict[str, Any]) -> Row:
    """The logprobs of a row, which holds probabilities when they were asked for after sampling."""
    logprobs = [(entry["id"], entry["logprob"]) for entry in row.get("top_logprobs", ())]
    return (*logprobs, *((e["id"], math.log(e["prob"])) for e in row.get("top_probs", ()) if e["prob"] > 0))


def _rows(reply: dict[str, Any], tokens: tuple[int, ...]) -> list[dict[str, Any]]:
    """One row a token, empty where the server shows nothing.

    It leaves out the rows of unfinished characters, and under speculation sends placeholders with no top list.
    """
    rows = []
    for token, row in zip(tokens, reply.get("completion_probabilities", ()), strict=False):
        if row["id"] != token:
            break
        rows.append(row if row["top_logprobs"] else {})
    return rows + [{}] * (len(tokens) - len(rows))
