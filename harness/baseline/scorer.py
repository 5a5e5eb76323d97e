"""The baseline as a scorer. Every request is run once and every position scored once, however many cases ask."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from specparity.engine.requests import Output, Request, Tokens, prefix_keys
from specparity.harness.clients.calls import Call, Row, fresh_cache, only_choice, rows_along
from specparity.harness.clients.checked import CheckedClient
from specparity.harness.core.features import Feature
from specparity.harness.core.protocol import Scores
from specparity.harness.core.verdicts import NotExercised, Unsupported

_UNSTEADY = "the baseline is too noisy to judge"


class BaselineScorer:
    def __init__(self, baseline: Callable[[], CheckedClient]) -> None:
        self._baseline = baseline
        checked = baseline()
        self._logprobs = Feature.LOGPROBS in checked.info.features
        self._depth = checked.client.depth
        self._banned = frozenset(checked.info.eos_tokens if checked.client.bans_eos else ())
        self._rows: dict[Hashable, Row] = {}
        self._cold_rows: dict[Hashable, Row] = {}
        self._outputs: dict[Call, Output] = {}
        self._cache = fresh_cache()
        self.regret_limit = math.inf
        """A greedy token with more regret than this is scored a second time, from a cold cache."""

    def score(self, request: Request, tokens: Tokens, adapter: str | None) -> Scores:
        sampling, call = request.sampling, Call(request, adapter)
        if not sampling.greedy and (sampling.top_k or self._depth + 1) > self._depth:
            raise Unsupported(f"the baseline lists {self._depth} tokens, too few for top_k={sampling.top_k}")
        rows = self.rows(call, tokens)
        banned = self._banned if request.ignore_eos else frozenset()
        if sampling.greedy and self._logprobs and not call.shaped:
            self._read_doubtful_again(call, tokens, rows, banned)
        elif sampling.greedy and not self._logprobs and any(map(_regret, rows, tokens)):
            self._refuse_if_it_does_not_repeat(call)
        shaped = [_without(row, banned) for row in rows]
        if not call.shaped:
            return _as_scores(shaped, rows)
        if request.logprobs is None or not self._logprobs:
            return _as_scores(shaped, self._raw(call, tokens))
        # Engines differ on whether penalties come before the logprobs, and the baseline shows this one's way.
        returned = rows_along(self.generate(call.asking(logprobs=self._depth)), tokens)
        return _as_scores(shaped, self._raw(call, tokens), returned + [()] * (len(tokens) - len(returned)))

    def rows(self, call: Call, tokens: Tokens) -> list[Row]:
        keys = self._keys(call, tokens)
        if missing := [position for position, key in enumerate(keys) if key not in self._rows]:
            for position, row in zip(missing, self._baseline().score(self._warm(call), tokens, missing), strict=True):
                self._rows[keys[position]] = row
        return [self._rows[key] for key in keys]

    def cold_row(self, call: Call, tokens: Tokens, position: int) -> Row:
        """Scores one position again in one pass from a cold cache. A rare position magnifies rounding many times."""
        key = self._keys(call, tokens)[position]
        if key not in self._cold_rows:
            (self._cold_rows[key],) = self._baseline().score(replace(call, cache=fresh_cache()), tokens, [position])
        return self._cold_rows[key]

    def generate(self, call: Call) -> Output:
        """The baseline's output for this request alone. The scores that come with its tokens are kept."""
        request, key = call.request, _anonymous(call)
        if not request.sampling.greedy and request.sampling.seed is None:
            return self._baseline().generate(self._warm(call))
        if key not in self._outputs:
            with_rows = self._logprobs and not call.shaped and request.logprobs is None
            output = self._baseline().generate(self._warm(call.asking(logprobs=self._depth) if with_rows else call))
            if with_rows:
                self.remember(call, output.tokens, rows_along(output, output.tokens))
                output = replace(output, logprobs=None, top_logprobs=None)
            self._outputs[key] = replace(output, cached_tokens=None)
        return self._outputs[key]

    def remember(self, call: Call, tokens: Tokens, rows: Sequence[Row], cold_rows: Sequence[Row] = ()) -> None:
        for known, given in ((self._rows, rows), (self._cold_rows, cold_rows)):
            for key, row in zip(self._keys(call, tokens), given, strict=False):
                known.setdefault(key, row)

    def _read_doubtful_again(self, call: Call, tokens: Tokens, rows: list[Row], banned: frozenset[int]) -> None:
        """Rescores cold where a token's regret is too high. It is right if either row allows it; else this stops."""
        for position, token in enumerate(tokens):
            if _regret(_without(rows[position], banned), token) > self.regret_limit:
                cold = self.cold_row(call, tokens, position)
                if (regret := _regret(_without(cold, banned), token)) > self.regret_limit:
                    moved = max(map(abs, score_changes(rows[position], cold, 2)))
                    if moved > 2 * self.regret_limit and regret < 3 * moved:
                        raise NotExercised(f"{_UNSTEADY}: two readings of one position differ by {moved:.2g}")
                    return
                rows[position] = cold

    def _refuse_if_it_does_not_repeat(self, call: Call) -> None:
        """Refuses a baseline without logprobs whose greedy output varies, since outputs must then be equal."""
        if self._baseline().generate(replace(call, cache=fresh_cache())).tokens != self.generate(call).tokens:
            raise NotExercised(f"{_UNSTEADY}: it answers one greedy request in two ways, and lists no logprobs")

    def _raw(self, call: Call, tokens: Tokens) -> list[Row]:
        if self._logprobs:
            return self.rows(call.unshaped(), tokens)
        plain = self.generate(call.unshaped())
        return [only_choice(plain, position) for position in range(len(tokens))]

    def _warm(self, call: Call) -> Call:
        """The call with this scorer's cache key. Each LoRA adapter gets its own, in case the engine mixes them up."""
        return replace(call, cache=f"{self._cache}{hash(call.adapter):x}")

    def _keys(self, call: Call, tokens: Tokens) -> list[Hashable]:
        """The memo key of each position. Unpenalized scores depend on the tokens alone, wherever the prompt ends."""
        if self._logprobs and not call.shaped:
            return [(call.adapter, before) for before in prefix_keys(call.request.prompt, tokens)]
        asked = hash(_anonymous(call))
        return [(asked, before) for before in prefix_keys((), tokens)]


def ranked(row: Row) -> Row:
    return tuple(sorted(row, key=lambda entry: (-entry[1], entry[0])))


def _regret(row: Row, token: int) -> float:
    scores = dict(row)
    return max(scores.values()) - scores.get(token, -math.inf)


def score_changes(first: Row, second: Row, count: int) -> list[float]:
    """How far the `count` best logprobs of `first` moved in `second`. An unlisted token gets its lowest value."""
    other = dict(second)
    return [score - other.get(token, min(other.values())) for token, score in ranked(first)[:count]]


def _anonymous(call: Call) -> Call:
    return call.asking(id="", conversation=None)


def _without(row: Row, banned: frozenset[int]) -> Row:
    kept = [(token, score) for token, score in row if token not in banned]
    if len(kept) in (0, len(row)):
        return row
    # The listed tokens give the remaining mass more exactly than one minus an EOS that is all but certain.
    unlisted = max(1 - np.exp([score for _, score in row]).sum(), 0)
    total = np.log(np.exp([score for _, score in kept]).sum() + unlisted)
    return tuple((token, score - total) for token, score in kept)


def _as_scores(shaped: Sequence[Row], raw: Sequence[Row], returned: Sequence[Row] | None = None) -> Scores:
    """Rows as arrays. A token that `shaped` lacks is forbidden, and one that another list lacks is NaN there."""
    lists = [[dict(row) for row in rows] for rows in (raw, returned) if rows is not None]
    entries = [
        ranked(tuple((dict.fromkeys(chain(*others), -np.inf) | dict(row)).items()))
        for row, *others in zip(shaped, *lists, strict=True)
    ]
    shape = (len(entries), max(map(len, entries), default=1))
    ids, logprobs, tables = np.full(shape, -1), np.full(shape, -np.inf), [np.full(shape, -np.inf) for _ in lists]
    for position, row in enumerate(entries):
        ids[position, : len(row)], logprobs[position, : len(row)] = zip(*row, strict=True)
        for table, rows in zip(tables, lists, strict=True):
            table[position, : len(row)] = [rows[position].get(token, np.nan) for token, _ in row]
    return Scores(ids, logprobs, *tables)
