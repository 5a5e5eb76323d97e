"""The things that must have happened for a case to have tested its claim."""

from __future__ import annotations

from enum import StrEnum

from specparity.engine.settings import TARGET_TRAITS, Settings


class Evidence(StrEnum):
    """An event that a run counts. A case that must see one, and does not, is `not_exercised`."""

    ACCEPTED_DRAFTS = "accepted drafts"
    REJECTED_DRAFTS = "rejected drafts"
    EMPTY_DRAFTS = "steps with no draft"
    OFF_FIRST_BRANCH = "paths off the first branch"
    """Steps in which the tree mattered: the engine accepted a draft that a chain would not have held."""
    OFF_FIRST_BRANCH_IN_BATCH = "paths off the first branch, in a batch, with more nodes than a chain"
    """Such steps with several requests in the batch, and `num_draft_tokens` above `num_steps + 1`."""
    COUNTED_REQUESTS = "requests whose acceptance equals the oracle's"
    COUNTED_STEPS = "steps counted by the oracle"
    """Steps whose reported number of accepted drafts was compared with the oracle's."""
    GOLDEN_TOKENS = "tokens held to a golden"
    """Output tokens that were compared with a stored golden."""

    REPLAYS = "graph replays"
    PADDED_DECODE = "padded decode replays"
    """Replays of a plain decode graph that was captured for a larger batch."""
    PADDED_DRAFT = "padded draft replays"
    """The same for the drafter's graph."""
    PADDED_VERIFY = "padded verify replays"
    """The same for the target's pass over the drafts."""
    PADDED_DRAFT_EXTEND = "padded draft-extend replays"
    """The same for the pass in which the drafter reads the accepted tokens."""
    BATCH_GREW = "batches that grew"
    BATCH_SHRANK = "batches that shrank"
    GRAPHED_STEPS = "steps that the server ran under graphs"
    """From `Passes.graphed`."""
    SHARED_STEPS = "steps that a request shared with another"
    """The steps of all requests, minus `Passes.total`. Above zero, some requests were batched."""
    EVERY_GRAPH_REPLAYED = "runs that replayed every kind of graph under every LoRA key"
    """Runs that replayed each kind of graph that they had captured, with and without LoRA adapters."""

    ADAPTER_CHANGED_OUTPUT = "outputs that an adapter changed"
    """Outputs with a LoRA adapter that differ from the base model's for the same prompt in the same run."""
    REPLAYS_WITH_ADAPTERS = "replays with adapters"
    REPLAYS_WITHOUT_ADAPTERS = "replays without adapters"
    MIXED_ADAPTERS = "batches that mixed adapters"

    CACHE_HITS = "cache hits"
    UNEQUAL_MATCHES = "prompts that the caches backed to different lengths"
    """Prompts whose cached prefix had different lengths in the target's and the drafter's cache."""
    SAVED_STATE_HITS = "hits that resumed a saved state"
    """Cache hits on a hybrid target, which restore a saved recurrent state."""
    EVICTIONS = "evictions under pressure"
    """Blocks that left a prefix cache because the pool was full."""
    SUPERSEDED = "blocks superseded by a later turn"
    """Cached blocks that a conversation's next turn dropped, under the `per_conversation` commit policy."""

    OVERLAPPED = "steps launched before the last was settled"
    """Steps that were launched before the host had read the results of the one before."""
    CHUNKED = "prompts read in chunks"
    MIXED_STEPS = "steps that mixed prefill and decoding"
    PREEMPTIONS = "preemptions"
    ABORTS = "aborts"
    RELEASED_IN_FLIGHT = "aborts and preemptions with a step in flight"
    AT_LENGTH_LIMIT = "requests that reached the model's length limit"
    WARMED_UP = "warm-up passes"
    FULL_BATCHES = "steps that used the whole token budget"

    COLLECTIVES = "collectives compared between ranks"
    REPLAYED_COLLECTIVES = "collectives replayed by a graph"
    IDLE_STEPS = "steps in which a replica had nothing to do"
    UNEQUAL_PHASES = "steps in which replicas had different passes to run"
    """Steps in which a busy data-parallel replica also ran a dummy pass, to match another's prefill or decode."""

    STOPS_INSIDE_RUNS = "stops inside an accepted run"
    """Outputs that ended in the middle of a step's accepted tokens, so that the rest had to be dropped."""
    LOGPROBS = "logprobs compared"
    PROMPT_LOGPROBS = "prompt logprobs compared"
    ROUTING = "routing choices compared"
    """Positions whose experts and sparse-attention choices were compared with the oracle's."""
    SAMPLED = "sampled tokens"
    SAMPLED_DRAFTS_ACCEPTED = "drafts accepted under sampling"
    PENALTY_CHANGED_TOKEN = "tokens that a penalty changed"
    OPTION_CHANGED_TOKEN = "tokens that an option changed"
    CONSTRAINT_CHANGED_TOKEN = "tokens that a constraint changed"

    REFUSALS = "refusals that named their cause"
    """Blocks under the `refused` fixture that were refused as expected."""

    ATTENTION_ROWS = "attention rows compared"
    IDENTICAL_ROWS = "attention rows identical to the same token decoded alone"
    FIRM_STEPS = "steps that no near-tie excuses"
    """Steps compared with the oracle in which no two drafts scored so close that rounding could change the count."""
    CERTAIN_DRAFTS = "own drafts whose rejection no near-tie would excuse"
    """Drafts of a target that drafts for itself, whose lead is too clear for rounding to get them rejected."""
    COMPARED_DRAFTS = "accepted drafts compared between equal outputs"
    """Accepted drafts that were compared between two runs which gave the same tokens."""
    DEEP_RUNS = "steps that accepted four drafts or more"
    PADDED_STEPS = "steps that the server ran under a padded graph"
    """From `Passes.padded`. It is not required of a server that keeps no such count."""
    LONGER_THAN_A_CHUNK = "prompts longer than the server's chunk size"
    STOPS_AFTER_DRAFTS = "stops soon after an accepted draft"
    """Outputs whose last step accepted a draft, or any step if the server lists none."""
    KV_POSITIONS = "cached positions that a probe showed"
    """Positions of the target's or the drafter's KV cache that were held to the oracle's."""
    STATES = "recurrent states that a probe showed"
    """Steps after which the target's recurrent states were held to the oracle's."""
    ANSWERS = "answers that were compared with the baseline's"


_PADDED = (Evidence.PADDED_DECODE, Evidence.PADDED_DRAFT, Evidence.PADDED_VERIFY, Evidence.PADDED_DRAFT_EXTEND)
_OF_GRAPHS = (
    *(Evidence.REPLAYS, Evidence.REPLAYED_COLLECTIVES, Evidence.EVERY_GRAPH_REPLAYED),
    *(Evidence.REPLAYS_WITH_ADAPTERS, Evidence.REPLAYS_WITHOUT_ADAPTERS),
)
_OF_BATCHES = (Evidence.BATCH_GREW, Evidence.BATCH_SHRANK, Evidence.MIXED_ADAPTERS)
_UNSEEN = (
    *(Evidence.OVERLAPPED, Evidence.MIXED_STEPS, Evidence.FULL_BATCHES, Evidence.WARMED_UP, Evidence.EVICTIONS),
    *(Evidence.COLLECTIVES, Evidence.IDLE_STEPS, Evidence.UNEQUAL_PHASES, Evidence.ROUTING),
)
FROM_OUTSIDE: dict[str, tuple[Evidence, ...]] = {
    **dict.fromkeys(_PADDED, (Evidence.GRAPHED_STEPS, Evidence.PADDED_STEPS)),
    **dict.fromkeys(_OF_GRAPHS, (Evidence.GRAPHED_STEPS,)),
    **dict.fromkeys(_OF_BATCHES, (Evidence.SHARED_STEPS,)),
    **dict.fromkeys(_UNSEEN, ()),
    Evidence.OFF_FIRST_BRANCH_IN_BATCH: (Evidence.OFF_FIRST_BRANCH, Evidence.SHARED_STEPS),
    Evidence.RELEASED_IN_FLIGHT: (Evidence.ABORTS,),
    Evidence.SAVED_STATE_HITS: (Evidence.CACHE_HITS,),
    Evidence.CHUNKED: (Evidence.LONGER_THAN_A_CHUNK,),
    Evidence.STOPS_INSIDE_RUNS: (Evidence.STOPS_AFTER_DRAFTS,),
}
"""What a server may not show, and the weaker evidence that stands in for it. The report names each such use."""
COUNTED_BY_SERVERS = (Evidence.GRAPHED_STEPS, Evidence.SHARED_STEPS, Evidence.PREEMPTIONS)
"""A server shows these only if it has a counter for them."""
OF_DRAFTING = (Evidence.ACCEPTED_DRAFTS, Evidence.STOPS_INSIDE_RUNS, Evidence.SAMPLED_DRAFTS_ACCEPTED)
"""What an engine that reports no acceptance cannot show, and `--assume-speculation` takes on trust."""
NOT_SEEN, ASSUMED = "not seen from outside", "assumed (--assume-speculation)"
NOT_JUDGED = "not judged under"
"""Followed by what kept acceptance from being judged, such as a setting of the engine's."""


def evidence_implied(settings: Settings) -> list[Evidence]:
    """The evidence that these settings require by themselves: a feature that is switched on must take effect."""
    implied = {
        Evidence.REPLAYS: settings.graphs,
        Evidence.OVERLAPPED: settings.overlap,
        Evidence.CHUNKED: settings.chunk_size,
        Evidence.WARMED_UP: settings.warmup,
        Evidence.COLLECTIVES: settings.num_ranks > 1,
        Evidence.ROUTING: TARGET_TRAITS[settings.target].routed,
    }
    return [evidence for evidence, configured in implied.items() if configured]
