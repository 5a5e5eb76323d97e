"""Requests to one OpenAI-compatible server, in token ids where it shows them and in pieces of text where not."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from specparity.engine.errors import InputError, insist
from specparity.engine.requests import Output, Request, Tokens
from specparity.harness.clients import llamacpp as llamacpp
from specparity.harness.clients.boundaries import model_boundaries
from specparity.harness.clients.calls import Call, Refused, Row, fresh_cache, score_by_continuing
from specparity.harness.clients.client import Client, Connection
from specparity.harness.clients.openai import replies, routes
from specparity.harness.clients.openai.dialect import CHATS, ID_PREFIX, Dialect, discover, hits_earlier_prompt
from specparity.harness.clients.openai.text_tokens import END, Pieces, Spellings
from specparity.harness.clients.parameters import passed_on
from specparity.harness.clients.queries import Answer, Query
from specparity.harness.clients.web import Web
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.core.verdicts import Unsupported
from specparity.harness.prompts import FolderTokenizer, Tokenizer
from specparity.harness.prompts.tokenizer import TOKENIZER_FILES

NEEDS_IDS = "--model, for its tokenizer, and a server that returns token ids"
HINTS = {
    **dict.fromkeys((Feature.STOP_STRINGS, Feature.STOP_TOKENS, Feature.SAMPLING, Feature.SEED), NEEDS_IDS),
    Feature.PREFIX_CACHE: f"{NEEDS_IDS}, takes cache_salt and reports cached_tokens",
    Feature.LOGPROBS: "a server that lists top logprobs",
    Feature.LORA: "the same LoRA adapters on both servers, listed as models with a `parent`",
    Feature.ACCEPTANCE: "a server that reports accepted drafts",
}
_LLAMACPP_HINTS = dict.fromkeys((*llamacpp.FEATURES, Feature.LORA), "--engine llamacpp")


class OpenAIClient(Client):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._web = Web(connection)
        self._pieces = Pieces(connection.shared.setdefault("pieces", {}))
        self._tokenizer: Tokenizer = self._pieces
        self._dialect = Dialect()
        self._eos: Tokens = (END,)
        self._spellings: Spellings | None = None
        self._card: dict[str, Any] = {}

    def describe(self) -> EngineInfo:
        cards = self._web.get("/v1/models")["data"]
        named = [card for card in cards if card["id"] == self.connection.model]
        card = (named or [card for card in cards if not card.get("parent")] or [{"id": self.connection.model}])[0]
        self._card = card
        folder = self._tokenizer_folder(card, required=bool(cards) and not named)
        tokenizer = None if folder is None else FolderTokenizer(folder)
        meta = card.get("meta") or {}
        context = card.get("max_model_len") or meta.get("n_ctx")
        hit_length = min(self._hit_length(), context - 1) if context else self._hit_length()
        dialect = self._dialect = self._discover(card, tokenizer, hit_length)
        self.real_tokens, self.depth = dialect.ids, dialect.depth
        if folder and tokenizer and dialect.ids:
            self._tokenizer, self._eos = tokenizer, tokenizer.eos_tokens
            self._spellings = Spellings(folder) if dialect.depth and not dialect.lists_ids else None
        if not dialect.acceptance:  # with it, one server fails either as a baseline or as a candidate
            self._refuse_one_cache()
        adapters = tuple(other["id"] for other in cards if other.get("parent") == card["id"])
        is_llamacpp = "n_params" in meta
        return EngineInfo(
            "openai",
            f"({card.get('owned_by', 'unknown server')})",
            str(card["id"]),
            _features(dialect, adapters),
            llamacpp.precision_of(meta) if is_llamacpp else None,
            self._eos,
            HINTS | _LLAMACPP_HINTS if is_llamacpp else HINTS,
            adapters,
            identity=llamacpp.identity_of(meta) if is_llamacpp else _name_of(card),
            context=context,
            boundaries=model_boundaries(folder),
            parameters=routes.parameters(self._web),
        )

    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def generate(self, call: Call) -> Output:
        return self._generate(call)[0]

    def abandon(self, call: Call, after: int) -> Output:
        body = self._body(call) | {"stream": True}
        with self._web.events(self._dialect.path, body) as events:
            choices = [choice for event in islice(events, after) for choice in event["choices"]]
        tokens = [token for choice in choices for token in choice.get("token_ids") or ()] if self.real_tokens else []
        reason = choices[-1].get("finish_reason") if choices and tokens else None
        finish = replies.FINISH_REASONS[reason or "abort"]
        return Output(tuple(tokens), finish, reproduce=self._web.curl(self._dialect.path, body))

    def answer(self, query: Query) -> Answer:
        always = {"model": self._card["id"], **self.connection.args}
        return routes.answer(self._web, query, self._card.get("owned_by", ""), always)

    def score(self, call: Call, tokens: Sequence[int], positions: Sequence[int], info: EngineInfo) -> list[Row]:
        if self._spellings and not call.shaped:
            rows = super().score(call, tokens, positions, info)
            unlisted = {tokens[n] for n, row in zip(positions, rows, strict=True) if tokens[n] not in dict(row)}
            if doubtful := unlisted & self._spellings.ambiguous:
                raise Unsupported(f"the server lists logprobs by text, and token {min(doubtful)} shares its text")
            return rows
        if self.real_tokens or call.shaped or not self.depth:
            return super().score(call, tokens, positions, info)
        prompt = call.request.prompt
        prompt_size = self._generate(replace(call, request=Request("size", prompt, 1)))[1]

        def continued(step: Call) -> Output:
            output, size = self._generate(step)
            if size != prompt_size + len(step.request.prompt) - len(prompt):
                raise Unsupported(f"the server reads this output back as other tokens; it needs {NEEDS_IDS}")
            return output

        return score_by_continuing(continued, call, tokens, positions, self.depth)

    def close(self) -> None:
        self._web.close()

    def _discover(self, card: dict[str, Any], tokenizer: Tokenizer | None, hit_length: int) -> Dialect:
        """Probes the dialect. TensorRT-LLM is asked for no logprobs under speculation, as some releases then die."""
        connection, tensorrt = self.connection, card.get("owned_by") == "tensorrt_llm"
        logprobs = not tensorrt or connection.role == "baseline"
        dialect = discover(self._web, {"model": card["id"], **connection.args}, tokenizer, hit_length, logprobs)
        if connection.role == "candidate":
            connection.shared["candidate depth"] = dialect.depth
        elif not dialect.ids and (tensorrt or connection.shared.get("candidate depth") == 0):
            # Without ids, logprobs cut a text into tokens, and both servers must cut theirs alike.
            return replace(dialect, depth=0)
        return dialect

    def _refuse_one_cache(self) -> None:
        """Refuses a baseline and a candidate that are one server: the second would hit the first's probe prompt."""
        connection = self.connection
        key = f"probe for {connection.model} {sorted(connection.args.items())}"
        nonce, roles = connection.shared.setdefault(key, (fresh_cache(), set()))
        if connection.role not in roles:
            roles.add(connection.role)
            same = hits_earlier_prompt(self._web, self._dialect, nonce)
            insist(not same, "the baseline and the candidate are the same server, or share a prefix cache")

    def _hit_length(self) -> int:
        """The length of a prompt that must hit the cache when it comes again."""
        return 400

    def _tokenizer_folder(self, card: dict[str, Any], required: bool) -> Path | None:
        """The tokenizer's folder. None if `--model` is only the name under which the server lists its model."""
        name = self.connection.model
        try:
            folder = None if name is None else tokenizer_folder(name)
            insist(folder is None or (folder / "tokenizer.json").is_file(), f"{folder} has no tokenizer.json")
            return folder
        except InputError:
            if required:
                raise
            return None

    def _body(self, call: Call) -> dict[str, Any]:
        request, sampling, dialect = call.request, call.request.sampling, self._dialect
        prompt = request.prompt if dialect.ids else self._pieces.decode(request.prompt)
        body = dialect.always | {"max_tokens": request.max_new_tokens, "temperature": sampling.temperature}
        body |= {"messages": [{"role": "user", "content": prompt}]} if dialect.path == CHATS else {"prompt": prompt}
        if sampling.repetition_penalty != 1 and "repetition_penalty" not in dialect.always:
            raise Unsupported("the server takes no repetition_penalty")
        optional = {
            "model": call.adapter,
            "ignore_eos": request.ignore_eos and "ignore_eos" in dialect.honoured,
            "cache_salt": dialect.salted and (call.cache or fresh_cache()),
            # Without ids, only the logprobs show where one token ends and the next begins.
            "logprobs": (request.logprobs is not None or not dialect.ids) and min(request.logprobs or 1, self.depth),
        }
        if not sampling.greedy:
            body |= {"top_p": sampling.top_p, "top_k": sampling.top_k or dialect.no_top_k, "seed": sampling.seed}
        body |= {name: value for name, value in optional.items() if value}
        return body | passed_on(request, "openai")

    def _generate(self, call: Call) -> tuple[Output, int]:
        """The output, and how many tokens the server made of the prompt."""
        body = self._body(call)
        with self._web.answer(self._dialect.path, body) as reply:
            return self._output(call, reply, body), reply["usage"].get("prompt_tokens", 0)

    def _output(self, call: Call, reply: dict[str, Any], body: dict[str, Any]) -> Output:
        request, reproduce = call.request, self._web.curl(self._dialect.path, body)
        choice, usage = reply["choices"][0], reply["usage"]
        finish = replies.FINISH_REASONS[choice["finish_reason"]]
        if finish == "stop" and request.ignore_eos and not (request.stop_tokens or request.stop_strings):
            if "ignore_eos" not in body:
                raise Unsupported(f"an output ended at an EOS, and to ignore that it needs {NEEDS_IDS}")
            raise Refused(f"the server stopped at an EOS that it was to ignore\n  request:  {reproduce}")
        rows = replies.listings(choice) if "logprobs" in body else []
        tokens = tuple(choice["token_ids"]) if self.real_tokens else self._numbered(choice, usage, rows)
        decoded = self._tokenizer.decode(tokens)
        text = None if "detokenize" in body else comparable_text(replies.text_of(choice), request, tokens, decoded)
        cut_by_string = any(stop in decoded for stop in request.stop_strings)
        if finish == "stop" and not cut_by_string and not set(tokens[-1:]) & {*self._eos, *request.stop_tokens}:
            # Some servers leave out the token that ended the output.
            stop = choice.get("stop_reason")
            tokens += (stop,) if isinstance(stop, int) and self.real_tokens else self._eos[:1]
            rows += [("", None, [])] if rows else []
        cached = replies.cached_tokens(reply) or 0 if "cache_salt" in self._dialect.honoured else None
        output = Output(tokens, finish, text, cached_tokens=cached, reproduce=reproduce)
        if request.logprobs is not None and rows:
            tops = tuple(self._top(*pair)[: request.logprobs] for pair in zip(tokens, rows, strict=False))
            output = replace(output, logprobs=tuple(logprob for _, logprob, _ in rows), top_logprobs=tops)
        return replace(output, acceptance=replies.acceptance(reply, may_hit=call.cache is not None))

    def _numbered(self, choice: dict[str, Any], usage: dict[str, Any], rows: list[replies.Listing]) -> Tokens:
        text, count, stopped = replies.text_of(choice), usage["completion_tokens"], choice["finish_reason"] != "length"
        if not self.depth:
            return self._pieces.split(text, max(count - stopped, bool(text)))
        tokens = tuple(self._pieces.listed(piece) for piece, _, _ in rows)
        whole = self._pieces.decode(tokens) == text and "\ufffd" not in text and END not in tokens[:-1]
        if not whole or len(tokens) not in (count, count - stopped) or (END in tokens and not stopped):
            raise Unsupported(f"the output holds special tokens or pieces of characters; it needs {NEEDS_IDS}")
        return tokens

    def _top(self, chosen: int, row: replies.Listing) -> Row:
        _, own, listed = row
        entries = [(self._token(piece), logprob) for piece, logprob in listed]
        if self._spellings and own is not None:
            entries.append((chosen, own))
        best: dict[int, float] = {}
        for token, logprob in sorted(entries, key=lambda entry: -entry[1]):
            if token is not None:
                best.setdefault(token, logprob)
        return tuple(best.items())

    def _token(self, piece: str) -> int | None:
        if self._spellings:
            return self._spellings.token(piece)
        return int(piece.removeprefix(ID_PREFIX)) if self.real_tokens else self._pieces.listed(piece)


def _features(dialect: Dialect, adapters: tuple[str, ...]) -> frozenset[Feature]:
    samples = "top_k" in dialect.honoured and dialect.lists_ids
    has = {
        Feature.ABORT: True,
        Feature.ROUTES: True,
        Feature.PENALTIES: True,
        Feature.ACCEPTANCE: dialect.acceptance,
        Feature.LORA: adapters,
        Feature.LOGPROBS: dialect.depth,
        Feature.STOP_STRINGS: "return_token_ids" in dialect.always,
        Feature.STOP_TOKENS: "stop_token_ids" in dialect.honoured,
        Feature.PREFIX_CACHE: "cache_salt" in dialect.honoured,
        Feature.SAMPLING: samples,
        Feature.SEED: samples,
    }
    return frozenset(feature for feature, present in has.items() if present)


def comparable_text(text: str, request: Request, tokens: Tokens, decoded: str) -> str | None:
    """The text without a leading space that the server added. None if it has a broken character or a stop token."""
    if "\ufffd" in decoded or set(tokens[-1:]) & set(request.stop_tokens):
        return None
    return text[1:] if text.startswith(" " + decoded[: len(text) - 1]) and not decoded.startswith(text) else text


def _name_of(card: dict[str, Any]) -> dict[str, str]:
    """The last part of the checkpoint's path, since two hosts may keep it in different folders."""
    return {"model": PurePath(str(card.get("root") or card["id"])).name.lower()}


def tokenizer_folder(name: str) -> Path:
    return Path(name) if Path(name).is_dir() else _download(name)


def served_tokenizer(connection: Connection, stated: str) -> Path:
    """That of `--model`, or else the one that the server names, as seen from the folder in which it runs."""
    if connection.model is None and connection.folder and (connection.folder / stated).is_dir():
        return connection.folder / stated
    return tokenizer_folder(connection.model or stated)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(TOKENIZER_FILES)))
    except Exception as error:  # the hub's errors share no base
        raise InputError(f"--model {name} is no folder, and the hub has no tokenizer for it") from error
