"""The baseline as a reference. Every position is scored once, however many cases reach it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from specparity.engine.requests import Output, Request, Tokens
from specparity.harness.adapters.calls import Call, Row, Top, fresh_cache
from specparity.harness.adapters.protocol import Feature
from specparity.harness.adapters.scoring import rows_along
from specparity.harness.outside.guard import Guard
from specparity.harness.reference import Scores
from specparity.harness.verdicts import Unsupported


class BaselineReference:
    def __init__(self, baseline: Callable[[], Guard]) -> None:
        self._baseline = baseline
        guard = baseline()
        self._logprobs = Feature.LOGPROBS in guard.info.features
        self._depth = guard.client.depth
        self._banned = frozenset(guard.info.eos_tokens if guard.client.bans_eos else ())
        self._rows: dict[tuple[Hashable, Tokens], Row] = {}
        self._cache = fresh_cache()

    def score(self, request: Request, tokens: Tokens, adapter: str | None) -> Scores:
        if (request.sampling.top_k or 0) > self._depth and not request.sampling.greedy:
            raise Unsupported(f"the baseline lists {self._depth} tokens, too few for top_k={request.sampling.top_k}")
        banned = self._banned if request.ignore_eos else frozenset()
        return _as_scores([_without(row, banned) for row in self.rows(Call(request, adapter), tokens)])

    def rows(self, call: Call, tokens: Tokens) -> list[Row]:
        keys = [self._key(call, tokens[:position]) for position in range(len(tokens))]
        if missing := [position for position, key in enumerate(keys) if key not in self._rows]:
            # A key for each adapter, so that no score rests on the engine keeping their caches apart.
            call = replace(call, cache=f"{self._cache}{hash(call.adapter):x}")
            for position, row in zip(missing, self._baseline().score(call, tokens, missing), strict=True):
                self._rows[keys[position]] = row
        return [self._rows[key] for key in keys]

    def generate(self, call: Call) -> Output:
        """Run the baseline, and keep the scores that come with its tokens."""
        request = call.request
        if call.shaped or not self._logprobs or request.logprobs is not None or not request.sampling.greedy:
            return self._baseline().generate(call)
        output = self._baseline().generate(call.asking(logprobs=self._depth))
        self.remember(call, output.tokens, rows_along(output, output.tokens))
        return replace(output, logprobs=None, top_logprobs=None)

    def remember(self, call: Call, tokens: Tokens, rows: Sequence[Row]) -> None:
        for position, row in enumerate(rows):
            self._rows.setdefault(self._key(call, tokens[:position]), row)

    def _key(self, call: Call, before: Tokens) -> tuple[Hashable, Tokens]:
        """The model's own scores depend on the tokens alone, wherever the prompt ends."""
        if self._logprobs and not call.shaped:
            return call.adapter, call.request.prompt + before
        return (call.adapter, replace(call.request, id="", conversation=None)), before


def _without(row: Row, banned: frozenset[int]) -> Row:
    kept = [(token, score) for token, score in row.shaped if token not in banned]
    if len(kept) in (0, len(row.shaped)):
        return row
    # The listed tokens give the remaining mass more exactly than one minus an EOS that is all but certain.
    listed = np.exp([score for _, score in row.shaped]).sum()
    total = np.log(np.exp([score for _, score in kept]).sum() + max(1 - listed, 0))
    return replace(row, shaped=tuple((token, score - total) for token, score in kept))


def _as_scores(rows: Sequence[Row]) -> Scores:
    shape = (len(rows), max((len(row.shaped) for row in rows), default=1))
    ids, logprobs, raw = np.full(shape, -1), np.full(shape, -np.inf), np.full(shape, -np.inf)
    for position, row in enumerate(rows):
        top, own = ranked(row.shaped), dict(row.raw)
        ids[position, : len(top)] = [token for token, _ in top]
        logprobs[position, : len(top)] = [score for _, score in top]
        raw[position, : len(top)] = [own.get(token, np.nan) for token, _ in top]
    return Scores(ids, logprobs, raw)


def ranked(top: Top) -> Top:
    return tuple(sorted(top, key=lambda entry: (-entry[1], entry[0])))
