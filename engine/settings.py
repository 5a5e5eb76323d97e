"""How an engine is set up. Every field can be an axis of a suite's matrix."""

import math
from dataclasses import dataclass, fields, replace

from specparity.engine.errors import insist


@dataclass(frozen=True)
class TargetTraits:
    recurrent: bool = False
    """It has recurrent layers, so a prefix can be reused only up to a saved state."""
    routed: bool = False
    """It chooses experts, or positions to attend to, for each token."""


@dataclass(frozen=True)
class DrafterTraits:
    trees: bool = False
    """It can draft with topk > 1."""
    parallel: bool = False
    """It drafts all steps in one pass."""
    checkpoint: bool = True
    """It is a model, with weights and a KV cache."""
    bundled: bool = True
    """The reference engine runs it on the bundled models. Otherwise only the oracle knows it, to judge others."""

    def extra_rows(self, num_steps: int) -> int:
        """The most rows that it may add to a request's share of a batch."""
        return num_steps if self.parallel else int(self.checkpoint)


OWN_DRAFTER = "target"
"""The target as its own draft model."""
TARGET_TRAITS = {
    "dense": TargetTraits(),
    "window": TargetTraits(),
    "moe": TargetTraits(routed=True),
    "hybrid": TargetTraits(recurrent=True),
}
DRAFTER_TRAITS = {
    "eagle": DrafterTraits(trees=True),
    "eagle3": DrafterTraits(trees=True),
    "mtp": DrafterTraits(trees=True),
    "draft_model": DrafterTraits(trees=True),
    "pard": DrafterTraits(parallel=True),
    "dflash": DrafterTraits(parallel=True),
    "dspark": DrafterTraits(parallel=True, bundled=False),
    "ngram": DrafterTraits(checkpoint=False),
    OWN_DRAFTER: DrafterTraits(trees=True),
}
"""A new drafter is a row here, and a file in the `drafters/` of `engine`, `harness/oracle` and `golden/recipe`."""
PARALLEL_DRAFTERS = tuple(name for name, traits in DRAFTER_TRAITS.items() if traits.parallel and traits.bundled)

# Those of release 0.1.0. Suites combine them into cases, so a longer tuple would rename cases: add to the tables only.
TARGETS = ("dense", "window", "moe", "hybrid")
"""The bundled targets: a plain Llama, one with a sliding window, one with experts, and one with recurrent layers."""
DRAFTERS = ("eagle", "eagle3", "mtp", "draft_model", "pard", "dflash", "ngram")
"""The kinds of drafter that the bundled suites cover. Each but `ngram` has a bundled checkpoint."""

COMMIT_POLICIES = ("all_reusable", "per_request", "per_conversation")
BACKENDS = ("torch", "triton", "fused")
DTYPES = ("float64", "float32", "bfloat16", "float16")
DEVICES = ("cpu", "cuda")
MOST_RANKS = 16
DRAFT_CONFIG_KEYS: dict[str, type] = {
    "rope_theta": float,
    "rope_interleave": bool,
    "rms_norm_eps": float,
    "max_position_embeddings": int,
    "eos_token_id": int,
}

_CHOICES = {
    "commit_policy": COMMIT_POLICIES,
    "backend": BACKENDS,
    "dtype": DTYPES,
    "device": DEVICES,
}
_LIMITS = {
    "num_steps": 32,
    "topk": 32,
    "num_draft_tokens": 256,
    "page_size": 4096,
    "chunk_size": 1 << 20,
    "max_num_seqs": 4096,
    "max_model_len": 1 << 20,
    "max_num_batched_tokens": 1 << 22,
    "max_total_tokens": 1 << 26,
    "max_loras": 64,
    "max_lora_rank": 512,
    "tp": MOST_RANKS,
    "pp": MOST_RANKS,
    "dp": MOST_RANKS,
}


@dataclass(frozen=True)
class TreeShape:
    """`num_draft_tokens` counts the root, which is the last committed token."""

    num_steps: int
    topk: int
    num_draft_tokens: int

    def __post_init__(self) -> None:
        steps, topk, nodes = self.num_steps, self.topk, self.num_draft_tokens
        insist(steps >= 0 and topk >= 1, f"num_steps={steps} and topk={topk} do not describe a tree")
        insist(nodes > steps, f"num_draft_tokens={nodes} cannot hold the root and num_steps={steps} levels")
        most = self.most_nodes(steps, topk)
        insist(nodes <= most, f"num_draft_tokens={nodes}, but num_steps={steps} and topk={topk} give only {most} nodes")

    @staticmethod
    def most_nodes(num_steps: int, topk: int) -> int:
        return 1 + topk + (num_steps - 1) * topk * topk if num_steps else 1

    @classmethod
    def of(cls, num_steps: int, topk: int, num_draft_tokens: int | None = None) -> "TreeShape":
        """Without `num_draft_tokens`, a tree gets twice the nodes of a chain of its depth."""
        if num_draft_tokens is None:
            num_draft_tokens = min(2 * (num_steps + 1), cls.most_nodes(num_steps, topk))
        return cls(num_steps, topk, num_draft_tokens)


@dataclass(frozen=True)
class Settings:
    """How an engine is set up for one run. Any field can be an axis of `matrix`.

    A server takes a field only where its configuration file has flags for it. Impossible values raise a `ValueError`.
    """

    target: str = "dense"
    """The bundled target, one of `TARGETS`. `--model` takes its place."""
    drafter: str | None = "eagle"
    """One of `DRAFTERS`, `target` for the target as its own draft model, or on a server `dspark`. None is off."""
    num_steps: int = 3
    """The depth of the drafts: vLLM's `num_speculative_tokens`, and SGLang's `--speculative-num-steps`."""
    topk: int = 1
    """Children of each draft node, as SGLang's `--speculative-eagle-topk`. 1 is a chain, and more is a tree."""
    num_draft_tokens: int | None = None
    """Nodes that are verified, with the root. None is `num_steps + 1` for a chain, and twice that for a tree."""
    page_size: int = 1
    """Tokens in a block of the KV cache."""
    graphs: bool = False
    """Capture and replay CUDA graphs. On a CPU, the reference engine records and replays its calls instead."""
    graph_sizes: tuple[int, ...] | None = None
    """Batch sizes to capture. None is the powers of two below `max_num_seqs`, and `max_num_seqs` itself."""
    lora_specialization: bool = True
    """Capture separate graphs for batches with and without LoRA adapters."""
    overlap: bool = False
    """Launch a step before the last one's results are read: SGLang's overlap, and vLLM's async scheduling."""
    chunk_size: int | None = None
    """Chunked prefill: the most prompt tokens of one request in one step. None keeps prompts whole."""
    commit_policy: str = "all_reusable"
    """When blocks enter the prefix cache: `all_reusable`, `per_request` or `per_conversation`."""
    prefix_cache: bool = True
    """Reuse the KV of prompt prefixes between requests."""
    strict: bool = True
    """Fill KV memory that no request owns with NaN, so that a stray read shows. Otherwise it holds stale values."""
    warmup: bool = False
    """Run warm-up passes at start-up, up to the largest batch that can occur."""
    max_num_seqs: int = 8
    """The most requests that run at once."""
    max_model_len: int | None = None
    """The most tokens of a request, prompt and output together. None lets the driver fit it to the scenario."""
    max_num_batched_tokens: int | None = None
    """The token budget of one step. None sets no limit."""
    max_total_tokens: int | None = None
    """Tokens in each KV pool. A small pool forces preemptions. With None, every running request fits."""
    max_loras: int | None = None
    """The most LoRA adapters in one batch. None lets the driver fit it to the scenario."""
    max_lora_rank: int = 8
    """The largest rank of a LoRA adapter."""
    tp: int = 1
    """Tensor parallelism: the ranks that share each layer."""
    pp: int = 1
    """Pipeline parallelism: the stages that the target's layers are divided into."""
    dp: int = 1
    """Data parallelism: the replicas, each with requests of its own."""
    device: str = "cpu"
    """`cpu` or `cuda`."""
    dtype: str = "float64"
    """`float64`, `float32`, `bfloat16` or `float16`."""
    backend: str = "torch"
    """The kernels: `torch` (plain PyTorch), `triton` (ours) or `fused` (PyTorch's fused attention)."""
    attention: str | None = None
    """`module:function` of an attention kernel that replaces the backend's."""

    draft_config: tuple[tuple[str, float], ...] = ()
    """Entries that replace those of the drafter's config.json, such as `(("rope_theta", 5e5),)`."""
    rank_noise: bool = False
    """Round the logits differently on each rank, as other kernels would, to test that ranks still agree."""

    def __post_init__(self) -> None:
        for name, choices in ({"target": (*TARGET_TRAITS,), "drafter": (*DRAFTER_TRAITS, None)} | _CHOICES).items():
            value = getattr(self, name)
            insist(value in choices, f"{name}={value!r} is not one of {', '.join(map(str, choices))}")
        for name in (field.name for field in fields(self) if field.type is bool):
            insist(type(getattr(self, name)) is bool, f"{name}={getattr(self, name)!r} is not true or false")
        for name, limit in _LIMITS.items():
            value = getattr(self, name)
            fits = value is None or (type(value) is int and 1 <= value <= limit)
            insist(fits, f"{name}={value!r} is not a whole number from 1 to {limit}")
        insist(
            self.topk == 1 or self.drafter is None or DRAFTER_TRAITS[self.drafter].trees,
            f"drafter={self.drafter} proposes chains only, so topk={self.topk} is impossible",
        )
        insist(self.backend != "triton" or self.dtype != "float64", "backend=triton has no float64 kernels")
        insist(
            self.graph_sizes is None or (min(self.graph_sizes, default=0) >= 1),
            f"graph_sizes={self.graph_sizes} must hold positive batch sizes",
        )
        for name, value in self.draft_config:
            insist(name in DRAFT_CONFIG_KEYS, f"draft_config sets {name!r}, not one of {', '.join(DRAFT_CONFIG_KEYS)}")
            insist(0 <= value < 1 << 32, f"draft_config sets {name}={value}, which is not from 0 to {(1 << 32) - 1}")
        insist(self.num_ranks <= MOST_RANKS, f"tp x pp x dp = {self.num_ranks} is more than {MOST_RANKS} ranks")
        decode_rows = self.max_num_seqs * max(self.shape.num_draft_tokens, self.shape.topk)
        insist(
            (self.max_num_batched_tokens or decode_rows) >= decode_rows,
            f"max_num_batched_tokens={self.max_num_batched_tokens} is below the {decode_rows} rows of a full step",
        )

    @property
    def shape(self) -> TreeShape:
        """The tree's `num_steps`, `topk` and `num_draft_tokens`, filled in. Without a drafter it is a root alone."""
        if self.drafter is None:
            return TreeShape(0, 1, 1)
        return TreeShape.of(self.num_steps, self.topk, self.num_draft_tokens)

    @property
    def num_ranks(self) -> int:
        """`tp * pp * dp`."""
        return self.tp * self.pp * self.dp

    @property
    def capture_sizes(self) -> tuple[int, ...]:
        """The batch sizes that get a graph. Under a token budget, none is above `max_num_seqs`."""
        if self.graph_sizes is not None:
            most = self.max_num_seqs if self.max_num_batched_tokens else max(self.graph_sizes)
            return tuple(sorted({min(size, most) for size in self.graph_sizes}))
        return (*(1 << n for n in range((self.max_num_seqs - 1).bit_length())), self.max_num_seqs)

    @property
    def state_interval(self) -> int:
        """Tokens between two saved recurrent states of a hybrid target."""
        return math.lcm(self.page_size, 8)

    def as_chain(self) -> "Settings":
        """The same settings with a chain in place of a tree."""
        return replace(self, topk=1, num_draft_tokens=None)

    def as_bare(self) -> "Settings":
        """The same models, tree and numerics, without graphs, overlap, chunks, prefix cache or several ranks."""
        kept = ("target", "drafter", "num_steps", "topk", "num_draft_tokens", "max_model_len", "max_lora_rank")
        numerics = ("device", "dtype", "backend", "attention", "draft_config")
        return Settings(prefix_cache=False, **{name: getattr(self, name) for name in kept + numerics})

    def as_plain(self) -> "Settings":
        """`as_bare` without speculation: the plain decoding that a speculative run is compared with."""
        return replace(self.as_bare().as_chain(), drafter=None, num_steps=Settings.num_steps, draft_config=())
