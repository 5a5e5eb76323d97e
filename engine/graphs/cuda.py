"""Capturing CUDA graphs."""

import gc
from collections.abc import Callable

import torch


class CudaGraph(torch.cuda.CUDAGraph):
    replays = 0

    def replay(self) -> None:
        self.replays += 1
        super().replay()


class CudaCapture:
    """All graphs of one engine share a memory pool, so none of them may keep a result in it."""

    def __init__(self) -> None:
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, body: Callable[[], None]) -> CudaGraph:
        graph = CudaGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            body()  # compiles and loads the kernels
            gc.disable()  # collecting an older engine's graph would break this capture
            graph.capture_begin(self.pool)
            try:
                body()
            finally:
                gc.enable()
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        return graph
