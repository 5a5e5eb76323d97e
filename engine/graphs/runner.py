"""Choosing, capturing and replaying the graph for a pass."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from torch import Tensor

from specparity.engine.graphs.cuda import CudaCapture
from specparity.engine.graphs.recorded import RecordedGraph
from specparity.engine.nests import map_tensors, tensors_in
from specparity.engine.recorder import Recorder
from specparity.engine.runtime import Runtime
from specparity.engine.settings import Settings
from specparity.engine.trace import Captured, Dispatched, GraphKey, GraphKind, Sealed

T = TypeVar("T")


class Graph(Protocol):
    replays: int

    def replay(self) -> None: ...


def _copy_to_front(buffer: Tensor, rows: Tensor) -> None:
    if rows.numel():
        buffer[: rows.shape[0]].copy_(rows)


class Buffers:
    """The static inputs and outputs of one kind of graph, at its largest size. Smaller graphs use their first rows."""

    def __init__(self, runtime: Runtime, inputs: Any, outputs: Any) -> None:
        self.runtime = runtime
        self.inputs, self.outputs = (map_tensors(lambda x: x.contiguous().clone(), tree) for tree in (inputs, outputs))
        self._inputs: list[Tensor] = tensors_in(self.inputs)
        self._outputs: list[Tensor] = tensors_in(self.outputs)

    def load(self, inputs: Any, size: int) -> None:
        for buffer, live in zip(self._inputs, tensors_in(inputs), strict=True):
            _copy_to_front(buffer, live)
            if len(live) < size:
                self.pad(buffer[len(live) : size])
        for buffer in self._outputs:
            self.runtime.poison(buffer)

    def pad(self, rows: Tensor) -> None:
        """Zeros send a row to the scratch seat and the scratch page."""
        if rows.is_floating_point():
            self.runtime.poison(rows)
        else:
            rows.zero_()

    def store(self, outputs: Any) -> None:
        for buffer, result in zip(self._outputs, tensors_in(outputs), strict=True):
            _copy_to_front(buffer, result)

    @staticmethod
    def first(buffers: T, count: int) -> T:
        return map_tensors(lambda buffer: buffer[:count], buffers)


class GraphRunner:
    """Until it is sealed, a pass that has no graph yet is captured. The largest size must come first."""

    def __init__(self, runtime: Runtime, settings: Settings, recorder: Recorder) -> None:
        self.runtime, self.recorder = runtime, recorder
        self.sizes = settings.capture_sizes if settings.graphs else ()
        self.rows = settings.shape.num_draft_tokens
        """A request's rows in a verify or draft-extend graph."""
        has_lora = bool(settings.max_loras)
        self.variants = (True, False) if has_lora and settings.lora_specialization else (has_lora,)
        self.record: Callable[[Callable[[], None]], Graph] = RecordedGraph
        if runtime.device.type == "cuda":
            self.record = CudaCapture()
        self.graphs: dict[GraphKey, Graph] = {}
        self.buffers: dict[GraphKind, Buffers] = {}
        self.sealed = False

    def size_for(self, requests: int) -> int | None:
        return next((size for size in self.sizes if size >= requests), None)

    def key_for(self, batch: GraphKey) -> GraphKey | None:
        size = self.size_for(batch.size)
        lora = batch.lora if batch.lora in self.variants else self.variants[0]
        return None if size is None else GraphKey(batch.kind, size, lora)

    def run(self, batch: GraphKey, forward: Callable[..., T], *inputs: Any) -> T:
        """`forward(lora, *inputs)`, where every tensor in or out has a row for each request.

        A replay's results stay valid until the next replay of the same kind.
        """
        key = self.key_for(batch)
        if key is None:
            self.recorder.emit(Dispatched, batch, None)
            return forward(batch.lora, *inputs)
        if key not in self.graphs and not self.sealed:
            self.capture(key, forward, inputs)
        else:
            self.recorder.emit(Dispatched, batch, key)
            self.replay(key, inputs)
        outputs: T = Buffers.first(self.buffers[key.kind].outputs, batch.size)
        return outputs

    def capture(self, key: GraphKey, forward: Callable[..., Any], inputs: Any) -> None:
        if key.kind not in self.buffers:
            self.buffers[key.kind] = Buffers(self.runtime, inputs, forward(key.lora, *inputs))
        buffers = self.buffers[key.kind]
        buffers.load(inputs, key.size)
        static = Buffers.first(buffers.inputs, key.size)
        self.graphs[key] = self.record(lambda: buffers.store(forward(key.lora, *static)))
        self.recorder.emit(Captured, key)

    def replay(self, key: GraphKey, inputs: Any) -> None:
        self.buffers[key.kind].load(inputs, key.size)
        self.graphs[key].replay()

    def seal(self) -> None:
        self.runtime.ranks.register_buffers()
        self.sealed = True
        self.recorder.emit(Sealed)
