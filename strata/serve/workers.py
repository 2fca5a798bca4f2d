"""Threads for the work of requests, which must not run on the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

T = TypeVar("T")

Kind = Literal["text", "tools", "format", "attachments", "image", "reply", "markdown"]

_LANES = ((32 << 10, 4), (1 << 20, 2), (2**63, 1))  # each lane's most bytes of JSON, and its threads


class Workers:
    """Work waits only behind work of its own kind and about its own size, so heavy requests cannot hold up plain ones.

    Large work has few threads, which bounds its memory. Work that is cancelled while it waits never starts.
    """

    def __init__(self) -> None:
        self._pools: dict[tuple[Kind, int], ThreadPoolExecutor] = {}

    async def run(self, kind: Kind, size: int, work: Callable[[], T]) -> T:
        """`size` is about how many bytes of JSON the work reads or writes."""
        limit, threads = next(lane for lane in _LANES if size <= lane[0])
        if (kind, limit) not in self._pools:
            self._pools[kind, limit] = ThreadPoolExecutor(threads, kind)
        return await asyncio.get_running_loop().run_in_executor(self._pools[kind, limit], work)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
