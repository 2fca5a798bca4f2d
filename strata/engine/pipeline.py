"""Stages on several devices, as one back end. They take turns, and the residual rows cross through host memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from strata.errors import ram_errors
from strata.ops import Drafted, Forward, Sampled, Span, StageBackend, Store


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
    overlap_rows = 0  # tokens are sampled on the last device and embedded on the first, so they must pass the host

    def __init__(self, loaders: Sequence[Callable[[], StageBackend]]) -> None:
        self.stages: list[StageBackend] = []
        with ExitStack() as loaded:
            for load in loaders:
                self.stages.append(stage := load())
                loaded.callback(stage.close)
            for stage in self.stages[:-1]:
                stage.reserve()
            self._loaded = loaded.pop_all()
        self.pages = JoinedStore([stage.pages for stage in self.stages])
        self.states = JoinedStore([stage.states for stage in self.stages])

    def launch(self, spans: Sequence[Span], source: Sampled | Drafted | None = None) -> Forward:
        assert not source
        residual = None
        for stage in self.stages[:-1]:
            residual = stage.carry(spans, residual)
        return self.stages[-1].launch(spans, residual=residual)

    def sample(self, forward: Forward, spans: Sequence[Span]) -> Sampled:
        return self.stages[-1].sample(forward, spans)

    def draft(self, spans: Sequence[Span], length: int, after: Sampled | None = None) -> Drafted:
        return self.stages[-1].draft(spans, length, after)

    def expert_uses(self) -> tuple[int, int]:
        hits, misses = zip(*(stage.expert_uses() for stage in self.stages), strict=True)
        return sum(hits), sum(misses)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stage in self.stages:
                stack.enter_context(stage.uncounted())
            yield

    def expert_map(self) -> NDArray[np.bool_]:
        maps = [stage.expert_map() for stage in self.stages]
        return np.concatenate([held for held in maps if held.size] or maps[:1])

    def close(self) -> None:
        self._loaded.close()
