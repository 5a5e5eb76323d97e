"""Trials for one running server, from what it offers: its parameters, boundaries, batch sizes, upkeep and routes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice

from specparity.engine.requests import PARAMETERS, Request, Tokens, without
from specparity.engine.scenario import Abort, Scenario, ScenarioEvent, Submit, Upkeep, Wait
from specparity.engine.settings import Settings
from specparity.harness.baseline.scorer import BaselineScorer
from specparity.harness.checks.asserts.caching import surely_cached
from specparity.harness.checks.subject import HasOracle
from specparity.harness.clients.calls import Call
from specparity.harness.clients.queries import Query
from specparity.harness.commands.explore.requests import Requests
from specparity.harness.commands.explore.scenarios import Script
from specparity.harness.commands.explore.settings import SeededRandom
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.judging.server_player import ServerPlayer
from specparity.harness.judging.trial import Trial
from specparity.harness.prompts import Chat, Message
from specparity.harness.workloads import parameters
from specparity.harness.workloads.builder import Builder
from specparity.harness.workloads.sizes import Reach

_PROMPTS = (24, 24, 40, 40, 72, 72, 72, 140, 140, 300, 300, 1100)
_OUTPUTS = (11, 11, 22, 22, 22, 70)
_MOST_AT_ONCE = 48
_LISTED = 5
"""Every baseline lists this many logprobs, so a sample among them can be judged."""
_STRUCTURES = (
    {"regex": r"([a-z]{1,6} ){6}[0-9]{2}"},
    {"choice": ("yes, and no", "yes, of course", "no, of course not")},
    {"schema": {"type": "array", "items": {"enum": ["red", "green", 12, None]}, "minItems": 2, "maxItems": 5}},
)


def _offered(request: Request, info: EngineInfo) -> Request:
    request = without(request, [name for name, one in PARAMETERS.items() if one.feature not in (None, *info.features)])
    request = replace(request, ignore_eos=request.ignore_eos and not request.stop_tokens)  # Some engines tie the two.
    if (sampling := request.sampling).greedy:
        return request
    top_k = sampling.top_k if Feature.ORACLE in info.features else min(sampling.top_k or _LISTED, _LISTED)
    return replace(request, sampling=replace(sampling, top_k=top_k, seed=sampling.seed and sampling.seed % (1 << 31)))


@dataclass(frozen=True)
class _Requests(Requests):
    longest: int

    @property
    def longest_prompt(self) -> int:
        return self.longest

    def near_a_boundary(self, most: int) -> int:
        sizes = [size for size in self.make.info.boundaries.values() if 1 < size <= most]
        if not sizes or self.choose.one_in(3):
            return super().near_a_boundary(most)
        size = self.choose.among(sizes)
        return min(size * self.choose.between(1, most // size) + self.choose.between(-1, 1), most)

    def tokens(self, count: int) -> Tokens:
        prompts = self.make.prompts
        if prompts.revealing:  # The tiny models read any tokens. Others are given text.
            return super().tokens(count)
        text = chain.from_iterable(one[1:] or one for one in (*prompts.long, *prompts.repetitive, *prompts.short))
        return tuple(islice(cycle(text), start := self.choose.between(0, 1000), start + count))

    def fresh_prompt(self) -> Tokens:
        prompts, kind = self.make.prompts, self.choose.between(1, 8)
        if kind == 1:
            return self.choose.among(prompts.odd)
        end = self.choose.among(prompts.repetitive) if kind < 5 else ()
        length = self.near_a_boundary(self.longest)
        return (self.tokens(length) + end)[-length:]

    def request(self, id: str, prompt: Tokens, adapter: str | None, source: str | None, rarity: int) -> Request:
        request = super().request(id, prompt[: self.longest + self.longest_output], adapter, source, rarity)
        if (options := sorted(self.make.info.options.items())) and self.choose.one_in(2 * rarity):
            request = replace(request, options=(self.choose.among(options),))
        return _offered(request, self.make.info)


class Trials:
    def __init__(self, player: ServerPlayer, settings: Settings, choose: SeededRandom) -> None:
        self._player, self._settings, self._choose = player, settings, choose
        subject, live = player.subject, player.candidate(settings).info
        info = subject.driver.describe()
        if player.pool.config.bundled:  # Until now it was described from its flags alone.
            adapters = info.adapters if settings.max_loras else ()
            info = replace(live, features=info.features & live.features | {Feature.ORACLE}, adapters=adapters)
            info = replace(info, options={}, vocab_size=subject.driver.describe().vocab_size)
        self._make = Builder(subject.prompts, info, subject.decode, settings.drafter)
        self._drawn = 0
        self._routes = player.asker is not None and Feature.ROUTES in info.features and player.asker.has_baseline

    @property
    def canary(self) -> Trial:
        request = Request("canary", self._make.prompts.repetitive[0], 48, ignore_eos=True)
        return Trial(self._settings, Scenario.together(request))

    def draw(self) -> Trial:
        """Small trials come first, as a failure in one is quicker to narrow."""
        self._drawn += 1
        choose, info = self._choose, self._make.info
        context = info.context or 1 << 20
        if self._drawn == 1 and surely_cached(info) < context:  # Any other hit may be missed for a good reason.
            text = Reach.of(self._make, full=False).document(surely_cached(info))
            return Trial(self._settings, Scenario.in_turn(*(Request(id, text, 8) for id in ("cold", "again"))))
        if self._routes and self._choose.one_in(3):
            queries = (self._query() for _ in range(self._choose.between(1, 4)))
            return Trial(self._settings, Scenario(()), tuple(dict.fromkeys(queries)))
        room = (context - 8) // 4
        output, prompt = (
            min(choose.among(_OUTPUTS[: self._drawn]), room // 2),
            min(choose.among(_PROMPTS[: self._drawn]), 2 * room),
        )
        events = list(Script(_Requests(choose, self._settings, self._make, self._greedy, output, prompt)).events())
        for extra in (self._crowd(), self._upkeep()):
            at = choose.between(0, len(events))
            events[at:at] = extra
        kept = (one for one in events if Feature.ABORT in info.features or not isinstance(one, Abort))
        return Trial(self._settings, Scenario(tuple(kept)))

    def _crowd(self) -> Iterator[ScenarioEvent]:
        if self._drawn > len(_OUTPUTS) and self._choose.one_in(8):
            size = self._choose.among([size for size in self._make.info.batch_sizes if size < _MOST_AT_ONCE] or [8])
            crowd = Reach.of(self._make, full=False).crowd("crowd", size + self._choose.between(0, 2))
            yield from map(Submit, crowd)

    def _upkeep(self) -> Iterator[ScenarioEvent]:
        info = self._make.info
        if Feature.UPKEEP in info.features and info.upkeep and self._choose.one_in(8):
            yield from (Wait(1, seconds=0.02), Upkeep(self._choose.among(info.upkeep)))  # type: ignore[arg-type]

    def _greedy(self, request: Request, adapter: str | None) -> Tokens:
        subject, plain = self._player.subject, without(request, [name for name in PARAMETERS if name != "ignore_eos"])
        if isinstance(subject, HasOracle):
            return subject.oracle(self._settings).generate(plain, adapter)
        scorer = subject.scorer(self._settings)
        assert isinstance(scorer, BaselineScorer)
        return scorer.generate(Call(plain, adapter)).tokens

    def _query(self) -> Query:
        choose, make = self._choose, self._make
        prompt = choose.among((*make.prompts.repetitive, *make.prompts.short))
        text, count = make.decode(prompt).strip() or "one two one two", choose.among((16, 24, 48))
        query = Query(Chat((Message("user", text),)) if choose.one_in(3) else text, count, stream=choose.one_in(2))
        if choose.one_in(4):
            query = replace(query, **choose.among(_STRUCTURES))  # type: ignore[arg-type]
        listed = make.info.parameters or parameters.OF_OPENAI
        names = [name for name in parameters.TRIES if name in listed and name != "max_tokens"]
        free = parameters.Free(self._greedy(Request("free", prompt, 16), None), make.decode)
        sampled = Feature.SAMPLING in make.info.features and choose.one_in(3)
        for _ in range(choose.between(0, 2) if names else 0):
            if values := list(parameters.variants(choose.among(names), free, sampled)):
                query = replace(query, fields={**query.fields, **choose.among(values)})
        return replace(query, n=2) if sampled and not query.fields else query
