"""Holding an attention kernel to float64 answers as the reference engine calls it: eagerly, and inside a graph."""

from dataclasses import dataclass, replace
from random import Random

import torch
from torch import Tensor

from specparity.engine.errors import InputError
from specparity.engine.graphs.cuda import CudaCapture
from specparity.engine.graphs.recorded import RecordedGraph
from specparity.engine.runtime import Runtime
from specparity.engine.settings import Settings
from specparity.harness.checks.numbers import difference
from specparity.harness.core.evidence import Evidence
from specparity.harness.core.verdicts import EngineError, Failure, Finding, Ledger, Phase
from specparity.kernels.interface import Layout

HEADS, KV_HEADS, HEAD_DIM = 4, 2, 64
_PREFIXES = (1, 5, 15, 16, 17, 61, 64, 130, 255, 600)
"""Prefix lengths: short ones, and some on both sides of the usual block sizes."""
_TABLE = 640

_QueryRow = tuple[int, tuple[int, ...]]
"""A query's prefix length, and the further positions that it attends to, such as its ancestors in a tree."""
_ATTENTION_ERRORS = {"float64": 1e-12, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
"""The error allowed for inputs of unit variance: a few roundings of the largest outputs."""
_UNTOUCHED = 7.0


def _tree(generator: Random, prefix: int, nodes: int) -> list[_QueryRow]:
    tails: list[tuple[int, ...]] = [(prefix,)]
    for node in range(1, nodes):
        tails.append((*generator.choice([tail for tail in tails if len(tail) < 6]), prefix + node))
    return [(prefix, tail) for tail in tails]


def _rows(kind: str, generator: Random, prefix: int) -> list[_QueryRow]:
    match kind:
        case "decode":
            return [(prefix, ())]
        case "chain":
            return [(prefix, tuple(range(prefix, prefix + depth + 1))) for depth in range(4)]
        case "tree":
            return _tree(generator, prefix, 16)
        case "prefill":
            return [(prefix + offset, ()) for offset in range(generator.randint(1, 24))]
        case "block":
            return [(prefix + 4, ())] * 4
    return [(0, tuple(sorted(generator.sample(range(prefix), min(prefix, 8))))) for _ in range(8)]


@dataclass(frozen=True)
class Problem:
    q: Tensor
    keys: Tensor
    values: Tensor
    layout: Layout
    lists: list[list[int]]
    """The slots that each live row sees, in order. Padding rows follow those, and then one that no request owns."""

    def answer(self) -> Tensor:
        """The right attention output, computed one row at a time in float64."""
        q, keys, values = (x.cpu().double() for x in (self.q, self.keys, self.values))
        rows = []
        for query, slots in zip(q, self.lists, strict=False):
            k, v = (x[slots].repeat_interleave(HEADS // KV_HEADS, 1) for x in (keys, values))
            weights = (torch.einsum("hd,khd->hk", query, k) / HEAD_DIM**0.5).softmax(-1)
            rows.append(torch.einsum("hk,khd->hd", weights, v))
        return torch.stack(rows)

    def decoded_alone(self, runtime: Runtime, row: int) -> "Problem":
        """A batch of one request, which decodes that row's token after the same keys."""
        slots = runtime.upload([self.lists[row]])
        layout = Layout(slots, runtime.arange(2), 1, runtime.upload([slots.shape[1]]))
        return Problem(self.q[row : row + 1], self.keys, self.values, layout, [self.lists[row]])


def problem(kind: str, page_size: int, window: int | None, padding: int, like: Tensor, seed: int) -> Problem:
    """A batch with scattered pages and NaN in every slot that no live row sees. The seed changes no shape."""
    shapes, placing = Random(kind), Random(seed)
    requests = [_rows(kind, shapes, prefix) for prefix in _PREFIXES]
    pages_each = -(-_TABLE // page_size)
    pages = placing.sample(range(1, len(requests) * pages_each + 1), len(requests) * pages_each)
    table = (torch.tensor(pages).view(len(requests), -1, 1) * page_size + torch.arange(page_size)).flatten(1)
    lists = [
        table[request, [*range(prefix), *tail][-(window or _TABLE) :]].tolist()
        for request, rows in enumerate(requests)
        for prefix, tail in rows
    ]
    requests += [[(1, ())] * len(requests[0])] * padding
    rows = [*(row for request in requests for row in request), (1, ())]
    width = max(len(tail) for _, tail in rows)

    noise = torch.Generator().manual_seed(seed)
    q = torch.randn(len(rows), HEADS, HEAD_DIM, generator=noise)
    q[len(lists) :] = torch.nan
    kv = torch.full((2, (len(pages) + 1) * page_size, KV_HEADS, HEAD_DIM), torch.nan)
    seen = sorted({slot for slots in lists for slot in slots})
    kv[:, seen] = torch.randn(2, len(seen), KV_HEADS, HEAD_DIM, generator=noise)
    layout = Layout(
        slots=torch.cat([table, table.new_zeros(padding, table.shape[1])]).to(like.device),
        qo_indptr=torch.tensor([0, *map(len, requests)], device=like.device).cumsum(0),
        max_query_len=max(map(len, requests)),
        prefix_lens=torch.tensor([prefix for prefix, _ in rows], device=like.device),
        tail=torch.tensor([tail + (-1,) * (width - len(tail)) for _, tail in rows], device=like.device)
        if width
        else None,
        window=window,
    )
    return Problem(q.to(like), kv[0].to(like), kv[1].to(like), layout, lists)


def claims_bit_identity(settings: Settings) -> bool:
    if settings.attention is None:
        return settings.backend == "triton"
    return bool(getattr(Runtime.of(settings).kernels.attention, "bit_identical", False))


def _attend(runtime: Runtime, task: Problem, earlier: Problem | None) -> Tensor:
    """Runs the kernel. With `earlier`, it captures a graph on that problem's tensors, overwrites them and replays."""
    out, given = torch.empty_like(task.q), earlier or task

    def call() -> None:
        runtime.kernels.attention(given.q, given.keys, given.values, replace(given.layout), out.fill_(_UNTOUCHED))

    try:
        if earlier is None:
            call()
            return out
        graph = (CudaCapture() if runtime.device.type == "cuda" else RecordedGraph)(call)
        for name in ("q", "keys", "values"):
            getattr(earlier, name).copy_(getattr(task, name))
        earlier.layout.slots.copy_(task.layout.slots)
        graph.replay()
    except InputError:
        raise
    except Exception as error:
        raise EngineError(f"the attention kernel crashed: {type(error).__name__}: {error}") from error
    return out


@torch.inference_mode()
def assert_attention(ledger: Ledger, settings: Settings, kind: str, window: int | None, padding: int) -> None:
    runtime = Runtime.of(settings)
    like = runtime.zeros(0, dtype=runtime.dtype)
    task = problem(kind, settings.page_size, window, padding, like, seed=0)
    earlier = problem(kind, settings.page_size, window, padding, like, seed=1) if settings.graphs else None
    out, live = _attend(runtime, task, earlier), len(task.lists)
    if wrong := difference(task.answer().numpy(), out[:live].double().cpu().numpy(), _ATTENTION_ERRORS[settings.dtype]):
        raise Failure(Finding(Phase.VERIFY, "a row of attention is not the oracle's", position=wrong[0], **wrong[1]))
    if not (out[-1] == _UNTOUCHED).all():
        raise Failure(Finding(Phase.VERIFY, "attention wrote a row that no request owns", position=len(out) - 1))

    alone = torch.cat([_attend(runtime, task.decoded_alone(runtime, row), None) for row in range(live)])
    identical = int((alone == out[:live]).flatten(1).all(1).sum())
    ledger.evidence.update({Evidence.ATTENTION_ROWS: live, Evidence.IDENTICAL_ROWS: identical})
    if identical < live and claims_bit_identity(settings):
        claim = "attention claims to be bit-identical, but a row differs from the same token decoded alone"
        raise Failure(Finding(Phase.VERIFY, claim, expected=f"{live} identical rows", actual=str(identical)))
