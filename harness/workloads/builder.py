"""The pieces that workloads are made of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from specparity.engine.constraints import Automaton
from specparity.engine.requests import Request, Tokens
from specparity.engine.scenario import LoadAdapter, Scenario, ScenarioEvent, Submit
from specparity.harness.core.features import EngineInfo, Feature
from specparity.harness.prompts.records import Prompts

REPEATING_ADAPTER = "lora_repeat"
LONGEST_SHARE = 2
USUAL_BLOCK = 16


@dataclass(frozen=True)
class Builder:
    prompts: Prompts
    """The prompts to build requests from."""
    info: EngineInfo
    """What the engine offers."""
    decode: Callable[[Tokens], str]
    """Turns token ids into text."""
    drafter: str | None
    """The case's `Settings.drafter`."""

    @property
    def default_adapter(self) -> str | None:
        """For `ngram` on the bundled models, a LoRA adapter that makes the output repeat, so that lookups succeed."""
        return REPEATING_ADAPTER if self.drafter == "ngram" and REPEATING_ADAPTER in self.info.adapters else None

    @property
    def logprobs(self) -> int | None:
        """A value for `Request.logprobs`: 0 if the engine returns logprobs, and None otherwise."""
        return 0 if Feature.LOGPROBS in self.info.features else None

    def request(self, id: str, prompt: Tokens, share: float = 1.0, **fields: Any) -> Request:
        """A `Request` with these `fields`, whose `max_new_tokens` is this `share` of `prompts.new_tokens`."""
        tokens = max(2, round(share * self.prompts.new_tokens))
        return Request(id, prompt, **{"max_new_tokens": tokens, "adapter": self.default_adapter, **fields})

    def requests(self, name: str, prompts: Iterable[Tokens], share: float = 1.0, **fields: Any) -> list[Request]:
        """One `request` for each prompt. Their ids are `name` with 0, 1, 2 and so on appended."""
        return [self.request(f"{name}{n}", prompt, share, **fields) for n, prompt in enumerate(prompts)]

    def ample(self, share: float) -> float:
        """`share`, or 2 without the oracle: a wrong step then shows only if it changes a token, which takes longer."""
        return share if Feature.ORACLE in self.info.features else LONGEST_SHARE

    def witness(self, name: str, share: float) -> list[Request]:
        """One request on a repetitive prompt, so that even an n-gram drafter is accepted. Empty with the oracle."""
        return [] if Feature.ORACLE in self.info.features else [self.request(name, self.prompts.repetitive[0], share)]

    @property
    def swayable(self) -> tuple[Tokens, ...]:
        """Two prompts on which a mild penalty changes the greedy output."""
        loops = self.prompts.repetitive
        return loops[:2] if Feature.ORACLE in self.info.features else (loops[0], self.prompts.short[0])

    @property
    def revealing(self) -> tuple[Tokens, ...]:
        """Eight prompts on which a wrong draft is the likeliest to change the accepted counts."""
        return self.prompts.revealing or tuple(self.some(8))

    @property
    def lead(self) -> Tokens:
        """Put this before a prompt that must hit the cache: two blocks on a server whose blocks outgrow the prompts."""
        block = self.info.boundaries.get("block", 0)
        return tuple(islice(cycle(self.prompts.long[-1]), 2 * block if block > USUAL_BLOCK else 0))

    def some(self, count: int) -> list[Tokens]:
        """That many short and repetitive prompts. They repeat if there are too few."""
        return list(islice(cycle((*self.prompts.short, *self.prompts.repetitive)), count))

    def scenario(self, *parts: ScenarioEvent | Request | Iterable[ScenarioEvent | Request]) -> Scenario:
        """A `Scenario` of events, requests and lists of them. It submits each request, and loads its adapter first."""
        flat = [one for part in parts for one in (part if isinstance(part, Iterable) else [part])]
        events = [Submit(one) if isinstance(one, Request) else one for one in flat]
        named = {event.request.adapter for event in events if isinstance(event, Submit)}
        return Scenario((*(LoadAdapter(name, name) for name in self.info.adapters if name in named), *events))

    def grammar(self, free_tokens: int = 0, recurring: bool = False) -> Automaton:
        """Each token's residue picks the next state, and each state forbids another third of the vocabulary.

        With `free_tokens`, anything goes until that many multiples of 3 have come, as when a grammar starts after
        a model's reasoning. A `recurring` grammar goes back to that start after each token of its first state.
        """
        tokens = range(min(self.info.vocab_size or 256, 4096))
        free = [tuple((t, state + (t % 3 == 0)) for t in tokens) for state in range(free_tokens)]
        bound = [
            tuple((t, free_tokens + (state + 1 + t // 3 % 2) % 3) for t in tokens if t % 3 != state)
            for state in range(3)
        ]
        if recurring:
            bound[0] = tuple((t, 0) for t, _ in bound[0])
        return Automaton((*free, *bound))
