"""Stages on several devices, as one back end. They take turns, and the residual rows cross through host memory."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from strata.errors import ram_errors
from strata.ops import Outcome, Proposal, Span, StageBackend, Store


class JoinedStore:
    """An entry is those of several stores, end to end."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        *self._cuts, self.entry_bytes = accumulate(store.entry_bytes for store in stores)

    @ram_errors()
    def save(self, index: int) -> NDArray[np.uint8]:
        return np.concatenate([store.save(index) for store in self._stores])

    def load(self, index: int, data: NDArray[np.uint8]) -> None:
        for store, piece in zip(self._stores, np.split(data, self._cuts), strict=True):
            store.load(index, piece)


class Pipeline:
    """No step is begun early, since the tokens are drawn on the last device and read on the first."""

    def __init__(self, loaders: Sequence[Callable[[], StageBackend]]) -> None:
        self.links: list[StageBackend] = []
        with ExitStack() as loaded:
            for load in loaders:
                self.links.append(link := load())
                loaded.callback(link.close)
            for link in self.links[:-1]:
                link.reserve()
            self._loaded = loaded.pop_all()
        self.pages = JoinedStore([link.pages for link in self.links])
        self.states = JoinedStore([link.states for link in self.links])

    def run(self, spans: Sequence[Span]) -> list[Outcome]:
        residual = None
        for link in self.links[:-1]:
            residual = link.carry(spans, residual)
        return self.links[-1].run(spans, residual)

    def draft(self, spans: Sequence[Span], length: int) -> list[list[Proposal]]:
        return self.links[-1].draft(spans, length)

    def expert_uses(self) -> tuple[int, int]:
        hits, misses = zip(*(link.expert_uses() for link in self.links), strict=True)
        return sum(hits), sum(misses)

    def expert_map(self) -> NDArray[np.bool_]:
        maps = [link.expert_map() for link in self.links]
        return np.concatenate([own for own in maps if own.size] or maps[:1])

    def close(self) -> None:
        self._loaded.close()
