"""Probes which fields a server takes and shows. Some servers ignore unknown fields, so each is tested by its effect."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from specparity.harness.clients.calls import Refused, Stalled, fresh_cache
from specparity.harness.clients.openai import replies
from specparity.harness.clients.web import Web
from specparity.harness.core.verdicts import EngineError
from specparity.harness.prompts import Tokenizer

COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"
ID_PREFIX = "token_id:"
_COUNTING = "one two three four five six seven eight " * 2 + "one two"
_WAYS_TO_IDS: tuple[dict[str, bool], ...] = (
    {"return_token_ids": True, "return_tokens_as_token_ids": True},
    {"return_token_ids": True},
    {"detokenize": False},
)
_NEUTRAL = {"repetition_penalty": 1.0, "min_p": 0.0}
"""Values that switch these samplers off. They are always sent, as a checkpoint may have other defaults."""

Attempt = Callable[..., Any]
"""Posts a completion with these fields, and gives None if the server does not take it."""


@dataclass(frozen=True)
class Dialect:
    path: str = COMPLETIONS
    always: dict[str, Any] = field(default_factory=dict)
    """Fields of every request."""
    ids: bool = False
    depth: int = 0
    """How many top logprobs it lists."""
    honoured: frozenset[str] = frozenset()
    """The fields beyond OpenAI's own that had their effect."""
    acceptance: bool = False
    salted: bool = False
    """Whether it takes `cache_salt`, which can keep a request cold even if the reply shows no hits."""
    counts_hits: bool = False
    """Whether its replies say how many prompt tokens were cached, even if none was."""
    lists_ids: bool = False
    """Its top logprobs name tokens by id, and not by text."""
    no_top_k: int = -1
    """The `top_k` that keeps every token. TensorRT-LLM refuses -1, and SGLang 0."""


def discover(web: Web, always: dict[str, Any], tokenizer: Tokenizer | None, hit_length: int, logprobs: bool) -> Dialect:
    """Probes a server. A prompt of `hit_length` tokens can hit its cache, and `logprobs` allows asking for those."""
    base = always | {"max_tokens": 1, "temperature": 0}
    try:
        web.post(COMPLETIONS, base | {"prompt": "one"})
    except Refused as refusal:
        try:
            reply = web.post(CHATS, base | {"messages": [{"role": "user", "content": _COUNTING}], "max_tokens": 12})
        except Refused as second:
            raise Refused(f"{refusal}\n  and {second}") from None
        return Dialect(CHATS, always, acceptance=replies.acceptance(reply) is not None)

    def attempt(**fields: Any) -> Any:
        if "logprobs" in fields and not logprobs:
            return None
        try:
            return web.post(COMPLETIONS, base | {"prompt": "one"} | fields)
        except Stalled:
            raise
        except EngineError:
            return None

    always = {name: value for name, value in _NEUTRAL.items() if attempt(**{name: value})} | always
    counting = web.post(COMPLETIONS, base | {"prompt": _COUNTING, "max_tokens": 8})
    salted = bool(attempt(cache_salt=fresh_cache()))
    dialect = Dialect(always=always, acceptance=replies.acceptance(counting) is not None, salted=salted)
    dialect = replace(dialect, counts_hits=replies.cached_tokens(counting) is not None)
    if tokenizer is not None:
        prompt = tokenizer.encode(_COUNTING)
        for way in _WAYS_TO_IDS:
            if _ids(attempt(prompt=prompt, **way)):
                long = tuple(islice(cycle(prompt), hit_length))
                return _with_ids(replace(dialect, always=always | way), partial(attempt, prompt=prompt, **way), long)
    return replace(dialect, depth=_listing(attempt)[0])


def _with_ids(dialect: Dialect, attempt: Attempt, long: tuple[int, ...]) -> Dialect:
    greedy = _ids(attempt(max_tokens=8))
    effects = {
        "stop_token_ids": len(greedy) > 1 and 0 < len(_ids(attempt(max_tokens=8, stop_token_ids=greedy[1:2]))) <= 2,
        "top_k": _ids(attempt(max_tokens=8, temperature=2, top_k=1)) == greedy,
        "ignore_eos": bool(attempt(ignore_eos=True)),
        "cache_salt": _salts_work(attempt, long),
    }
    honoured = frozenset(name for name, seen in effects.items() if seen)
    depth, lists_ids = _listing(attempt)
    no_top_k = -1 if attempt(top_k=-1) else 0
    return replace(dialect, ids=True, depth=depth, honoured=honoured, lists_ids=lists_ids, no_top_k=no_top_k)


def _ids(reply: Any) -> list[int]:
    return (reply and reply["choices"][0].get("token_ids")) or []


def _listing(attempt: Attempt) -> tuple[int, bool]:
    """How many top logprobs the server lists, and whether by id."""
    for depth in (20, 5):
        reply = attempt(logprobs=depth)
        for token, _, top in replies.listings(reply["choices"][0]) if reply else ():
            if len(top) > 1:
                return depth if len(top) > 5 else 5, token.startswith(ID_PREFIX)
    return 0, False


def hits_earlier_prompt(web: Web, dialect: Dialect, nonce: str) -> bool:
    """Whether the server's cache holds the prompt that begins with `nonce`, beyond what a chat template explains."""

    def cached(start: str) -> int:
        text, body = f"{start} {_COUNTING * 4}", dialect.always | {"max_tokens": 1, "temperature": 0}
        body |= {"messages": [{"role": "user", "content": text}]} if dialect.path == CHATS else {"prompt": text}
        try:
            reply = web.post(dialect.path, body | {"cache_salt": start} if dialect.salted else body)
        except Refused:
            return 0
        return replies.cached_tokens(reply) or 0

    return cached(fresh_cache()) + len(nonce) < cached(nonce)


def _salts_work(attempt: Attempt, prompt: tuple[int, ...]) -> bool:
    first, second = fresh_cache(), fresh_cache()
    answers = [attempt(prompt=prompt, cache_salt=salt) for salt in (first, first, second)]
    return all(answers) and [bool(replies.cached_tokens(reply)) for reply in answers] == [False, True, False]
