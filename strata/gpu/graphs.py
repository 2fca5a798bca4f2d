"""CUDA graphs, one for each bucket of steps, all captured while the model loads."""

import signal
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

from strata.gpu.device import GpuDevice
from strata.kernels.launch import collector_paused

Result = TypeVar("Result")
Pause = Callable[[], object]

_cut_graph: ContextVar[Callable[[Pause], None] | None] = ContextVar("cut_graph", default=None)


def on_host(host_work: Pause) -> None:
    """Run host code between two kernels. A graph is cut into pieces here, and runs the code at every replay."""
    if cut := _cut_graph.get():
        cut(host_work)
    else:
        host_work()


class _Piece(NamedTuple):
    """A stretch of a graph, and what the host does before it, if that is the same in every step."""

    host_work: Pause | None
    graph: torch.cuda.CUDAGraph


class Graphs:
    """They share one pool of memory, so a result holds only until the next call."""

    def __init__(self, gpu: GpuDevice) -> None:
        self._pool: Any = torch.cuda.graph_pool_handle() if gpu.is_cuda else None
        self._stream = torch.cuda.Stream(gpu.device) if gpu.is_cuda else None
        self._captured: dict[Hashable, tuple[list[_Piece], Any]] = {}

    def run(self, shape: Hashable, work: Callable[[Pause], Result], at_pause: Pause = lambda: None) -> Result:
        """Replay the graph of this shape, or do `work` if there is none.

        Wherever the work pauses, the host does `at_pause`, while the GPU does all that came before.
        """
        if shape not in self._captured:
            return work(at_pause)
        (first, *rest), result = self._captured[shape]
        first.graph.replay()
        for host_work, graph in rest:
            (host_work or at_pause)()
            graph.replay()
        return result  # type: ignore[no-any-return]

    def capture(self, shape: Hashable, work: Callable[[Pause], object]) -> None:
        """Record `work` without running it. Its kernels must be loaded."""
        pieces: list[_Piece] = []

        def begin_piece(host_work: Pause | None = None) -> None:
            if pieces:
                pieces[-1].graph.capture_end()
            pieces.append(_Piece(host_work, torch.cuda.CUDAGraph()))
            pieces[-1].graph.capture_begin(self._pool, capture_error_mode="thread_local")

        # Freeing a graph or pinned memory would spoil the capture, and so would leaving it with a stream still forked.
        with collector_paused(), ctrl_c_deferred(), torch.cuda.stream(self._stream):
            begin_piece()
            token = _cut_graph.set(begin_piece)
            try:
                result = work(begin_piece)
            except BaseException:
                with suppress(RuntimeError):  # a stream may still be forked, and that error would hide the cause
                    pieces[-1].graph.capture_end()
                raise
            finally:
                _cut_graph.reset(token)
            pieces[-1].graph.capture_end()
        self._captured[shape] = pieces, result


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    caught: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if caught:
            signal.raise_signal(signal.SIGINT)
