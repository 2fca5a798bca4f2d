"""The GPU's idle time between CUDA graphs, which share a stream, from an event on each side of every replay.

A profiler would slow the launches. The time between two graphs counts as idle, unless the second was launched before
the first had ended: all that lies between them was then queued already. Gaps between queued kernels count as busy.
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
        if replays and not (before := replays[-1][1]).query():
            replays.append((before, end, 0))
        else:
            replays.append((start, end, 1000 * launch * start.query()))

    replay, replays = torch.cuda.CUDAGraph.replay, []
    origin, spare = event(), [(event(), event()) for _ in range(expected)]
    torch.cuda.synchronize()
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed):
        yield replays
    torch.cuda.synchronize()
    replays[:] = [Replay(origin.elapsed_time(start), origin.elapsed_time(end), own) for start, end, own in replays]


def idle_share(replays):
    """The least and the most of the time from the first start to the last end in which the GPU had no work.

    A GPU with nothing to do passes the first event at once, and then waits for some of the launch. The most counts all
    of such a launch as idle, and the least none of it.
    """
    if not replays:
        raise ConfigError("No CUDA graph was replayed, so the GPU's idle time is unknown.")
    span = replays[-1].end - replays[0].start
    least = span - sum(own.end - own.start for own in replays)
    return least / span, (least + sum(min(own.waited, own.end - own.start) for own in replays)) / span
