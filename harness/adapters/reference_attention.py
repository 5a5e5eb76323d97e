"""Holding an attention kernel to the oracle as the reference engine calls it: eagerly, and inside a graph."""

from dataclasses import replace

import torch
from torch import Tensor

from specparity.engine.errors import InputError
from specparity.engine.graphs.cuda import CudaCapture
from specparity.engine.graphs.recorded import RecordedGraph
from specparity.engine.runtime import Runtime
from specparity.engine.settings import Settings
from specparity.harness.attention import Problem, problem
from specparity.harness.checks.numbers import difference
from specparity.harness.evidence import Evidence
from specparity.harness.verdicts import EngineError, Failure, Finding, Ledger, Phase

_ERRORS = {"float64": 1e-12, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
"""For inputs of unit variance: a few roundings of the largest outputs."""
_UNTOUCHED = 7.0


def claims_bit_identity(settings: Settings) -> bool:
    if settings.attention is None:
        return settings.backend == "triton"
    return bool(getattr(Runtime.of(settings).kernels.attention, "bit_identical", False))


def _attend(runtime: Runtime, task: Problem, earlier: Problem | None) -> Tensor:
    """With `earlier`, a graph is captured on that problem's tensors and replayed after they were overwritten."""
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
    if wrong := difference(task.answer().numpy(), out[:live].double().cpu().numpy(), _ERRORS[settings.dtype]):
        raise Failure(Finding(Phase.VERIFY, "a row of attention is not the oracle's", position=wrong[0], **wrong[1]))
    if not (out[-1] == _UNTOUCHED).all():
        raise Failure(Finding(Phase.VERIFY, "attention wrote a row that no request owns", position=len(out) - 1))

    alone = torch.cat([_attend(runtime, task.decoded_alone(row), None) for row in range(live)])
    identical = int((alone == out[:live]).flatten(1).all(1).sum())
    ledger.evidence.update({Evidence.ATTENTION_ROWS: live, Evidence.IDENTICAL_ROWS: identical})
    if identical < live and claims_bit_identity(settings):
        claim = "attention claims to be bit-identical, but a row differs from the same token decoded alone"
        raise Failure(Finding(Phase.VERIFY, claim, expected=f"{live} identical rows", actual=str(identical)))
