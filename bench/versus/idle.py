"""The GPU's idle time between CUDA graphs, from an event on each side of every replay.

A profiler would slow the launches. Work outside graphs counts as idle, and gaps between a graph's kernels as busy.
"""

import time
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from strata.errors import ConfigError


class Replay(NamedTuple):
    """In milliseconds on the GPU's clock. It may have spent the first `waited` of them waiting for the launch."""

    start: float
    end: float
    waited: float


@contextmanager
def timing_replays(expected):
    """Yield a list that grows by one with each replay, and holds their `Replay`s once the block has ended."""
    import torch

    def event():
        (made := torch.cuda.Event(enable_timing=True)).record()  # only now does it exist
        return made

    def timed(graph):
        (start, end), stream = spare.pop() if spare else (event(), event()), torch.cuda.current_stream(0)
        start.record(stream)
        began = time.perf_counter()
        replay(graph)
        launch = time.perf_counter() - began
        end.record(stream)
        replays.append((start, end, 1000 * launch * start.query()))

    replay, replays = torch.cuda.CUDAGraph.replay, []
    origin, spare = event(), [(event(), event()) for _ in range(expected)]
    torch.cuda.synchronize()
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
        yield replays
    torch.cuda.synchronize()
    replays[:] = [Replay(origin.elapsed_time(start), origin.elapsed_time(end), own) for start, end, own in replays]


def idle_share(replays):
    """The least and the most of the time from the first start to the last end in which no graph ran.

    A GPU with nothing to do passes the first event at once, and then waits for some of the launch. The most counts all
    of such a launch as idle, and the least none of it.
    """
    if not replays:
        raise ConfigError("No CUDA graph was replayed, so the GPU's idle time is unknown.")
    span = max(own.end for own in replays) - min(own.start for own in replays)
    least = span - _covered((own.start, own.end) for own in replays)
    most = span - _covered((min(own.start + own.waited, own.end), own.end) for own in replays)
    return least / span, most / span


def _covered(intervals):
    """Graphs on two streams can overlap."""
    total = reached = 0.0
    for start, end in sorted(intervals):
        total, reached = total + max(end - max(start, reached), 0), max(end, reached)
    return total
