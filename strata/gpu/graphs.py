"""CUDA graphs, one for each shape of step."""

import gc
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")


class Graphs(Generic[Result]):
    """They share one pool of memory, so a result holds only until the next call."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Result]] = {}

    def run(self, shape: Hashable, work: Callable[[], Result]) -> Result:
        """Replay `work`. The first time, run it directly, which compiles its kernels, and then record it."""
        if known := self._captured.get(shape):
            known[0].replay()
            return known[1]
        result = work()
        torch.cuda.empty_cache()  # a capture cannot reclaim what other steps left cached
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # freeing another graph or pinned memory would spoil the capture
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    recorded = work()
                finally:
                    graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        self._captured[shape] = graph, recorded
        return result
