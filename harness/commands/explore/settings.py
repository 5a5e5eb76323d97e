"""The seeded random source of `explore`, and the engine settings that it draws, over every target and drafter."""

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import TypeVar

from specparity.engine.scenario import Scenario
from specparity.engine.settings import COMMIT_POLICIES, DRAFTER_TRAITS, OWN_DRAFTER, TARGET_TRAITS, Settings, TreeShape

T = TypeVar("T")
_MOST_NODES = 20
_DRAFT_CONFIGS = (
    ("rope_theta", 40_000.0),
    ("rms_norm_eps", 0.02),
    ("max_position_embeddings", 12.0),
    ("eos_token_id", 77.0),
)
"""Changes to a drafter's config. Each disagrees with every bundled target, and still gets drafts accepted."""
_VARIED_TOGETHER = (
    ("drafter", "num_steps", "topk", "num_draft_tokens", "draft_config"),
    ("graphs", "graph_sizes", "lora_specialization"),
    ("tp", "pp", "dp", "rank_noise"),
    *((name,) for name in ("target", "page_size", "overlap", "chunk_size", "commit_policy", "strict", "backend")),
)


class SeededRandom:
    def __init__(self, seed: int) -> None:
        self._random = Random(seed)

    def among(self, values: Sequence[T]) -> T:
        """One of the values. A value that is listed twice comes twice as often."""
        return values[self.between(0, len(values) - 1)]

    def between(self, least: int, most: int) -> int:
        """A whole number, from `Random.random`: the one method whose stream Python promises to keep."""
        return least + int(self._random.random() * (most - least + 1))

    def one_in(self, count: int) -> bool:
        return self.between(1, count) == count


def _speculation(choose: SeededRandom, base: Settings) -> Settings:
    drafter = choose.among((*(name for name, traits in DRAFTER_TRAITS.items() if traits.bundled), None))
    if drafter is None:
        return replace(base, drafter=None)
    traits, steps = DRAFTER_TRAITS[drafter], choose.among((3, 2, 1, 2, 3, 4, 5))
    topk = choose.among((1, 2, 2, 3, 4, 4, 8)) if traits.trees else 1
    most = min(TreeShape.most_nodes(steps, topk), _MOST_NODES)
    nodes = choose.between(steps + 1, most) if topk > 1 and choose.one_in(2) else None
    config = (choose.among(_DRAFT_CONFIGS),) if traits.checkpoint and choose.one_in(4) else ()
    return replace(base, drafter=drafter, num_steps=steps, topk=topk, num_draft_tokens=nodes, draft_config=config)


def _runnable(settings: Settings) -> Settings:
    """Mends what cannot run: a recurrent or routed target as its own drafter, or graphs on several GPU ranks."""
    target = TARGET_TRAITS[settings.target]
    if settings.drafter == OWN_DRAFTER and (target.recurrent or target.routed):
        settings = replace(settings, target="dense")
    return replace(settings, graphs=False) if settings.num_ranks > 1 and settings.device != "cpu" else settings


def features(choose: SeededRandom, base: Settings, backends: tuple[str, ...], several_ranks: bool) -> Settings:
    """Random settings. Graphs are few and warm-up is rare, since both take longer than a small scenario."""
    graphs = choose.one_in(3)
    sizes = choose.among(((2,), (3,), (4,), (5,), (1,), (1, 3), (2, 4), None)) if graphs else None
    split = choose.among(("tp", "pp", "dp", "dp")) if several_ranks else None
    settings = replace(
        _speculation(choose, base),
        tp=1 + (split == "tp"),
        pp=1 + (split == "pp"),
        dp=1 + (split == "dp"),
        rank_noise=split == "tp" and not choose.one_in(4),
        target=choose.among(tuple(TARGET_TRAITS)),
        page_size=choose.among((1, 1, 2, 3, 4, 4, 8, 16)),
        graphs=graphs,
        graph_sizes=sizes,
        lora_specialization=not (graphs and choose.one_in(3)),
        overlap=choose.one_in(2),
        chunk_size=choose.among((None, None, None, None, 4, 5, 8, 13, 16, 3, 2, 1)),
        commit_policy=choose.among(COMMIT_POLICIES),
        prefix_cache=not choose.one_in(8),
        strict=not choose.one_in(3),
        warmup=choose.one_in(8),
        max_num_seqs=choose.among((4, 3, 2, 8, 1, 3, 5)),
        max_loras=choose.among((None, None, None, None, 1, 2)),
        max_lora_rank=choose.among((8, 8, 11)),
        backend=choose.among(backends),
    )
    return _runnable(settings)


def varied(choose: SeededRandom, parent: Settings, fresh: Settings) -> Settings:
    """The parent's features with some of the fresh ones, and no capacities yet."""
    taken = {name: getattr(fresh, name) for names in _VARIED_TOGETHER if choose.one_in(3) for name in names}
    return _runnable(replace(parent, max_model_len=None, max_total_tokens=None, max_num_batched_tokens=None, **taken))


def block_size(settings: Settings) -> int:
    """The unit in which a prefix is reused."""
    return settings.state_interval if TARGET_TRAITS[settings.target].recurrent else settings.page_size


def least_pool(settings: Settings, longest: int) -> int:
    """The smallest pool that must work: the longest request and the steps in flight, in whole blocks."""
    shape = settings.shape
    step = max(shape.num_draft_tokens + max(shape.num_steps, 1), 1 + max(shape.num_steps - 1, 1) * shape.topk)
    block = block_size(settings)
    return math.ceil((longest + step + (shape.num_steps + 1) * settings.overlap) / block) * block


def capacities(choose: SeededRandom, settings: Settings, scenario: Scenario, like: Settings | None = None) -> Settings:
    """Sometimes tightens the length, the pool and the token budget. With `like`, the first two as in those settings."""
    longest = max(len(request.prompt) + request.max_new_tokens for request in scenario.requests)
    if like.max_model_len if like else choose.one_in(4):
        longest = choose.between(max(len(request.prompt) for request in scenario.requests) + 1, longest + 1)
        settings = replace(settings, max_model_len=longest)
    if like.max_total_tokens if like else choose.one_in(2):
        spare = choose.among((0, 1, settings.page_size, 4, 8, 16))
        settings = replace(settings, max_total_tokens=least_pool(settings, longest) + spare)
    if choose.one_in(3) or settings.warmup:
        settings = replace(settings, max_num_seqs=min(settings.max_num_seqs, len(scenario.requests)))
        decode_rows = settings.max_num_seqs * max(settings.shape.num_draft_tokens, settings.shape.topk)
        least = decode_rows if settings.chunk_size else max(decode_rows, longest)
        settings = replace(settings, max_num_batched_tokens=least + choose.among((0, 0, 1, 2, 5)))
    return settings
