"""A back end as the engine sees it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from strata.ops.steps import Outcome, Proposal, Span

Residual = NDArray[np.float32]  # [tokens, residual_width], on its way from one stage to the next


class Store(Protocol):
    """Pages, or the states of sequences, by number."""

    entry_bytes: int

    def save(self, index: int) -> NDArray[np.uint8]:
        """A copy in host memory."""

    def load(self, index: int, data: NDArray[np.uint8]) -> None: ...


class Backend(Protocol):
    """A loaded model, as the engine drives it. All that a sequence leaves behind is in `pages` and `states`."""

    @property
    def pages(self) -> Store: ...

    @property
    def states(self) -> Store: ...

    def draft(self, spans: Sequence[Span], length: int) -> list[list[Proposal]]:
        """A chain of drafts after each span, which is one token with a draw. One that meets a NaN ends there."""

    def run(self, spans: Sequence[Span]) -> list[Outcome]:
        """One step: advances the spans' state and answers each span. After an error their state is spoilt."""

    def expert_uses(self) -> tuple[int, int]:
        """How often an expert was found in the cache so far, and how often not."""

    def expert_map(self) -> NDArray[np.bool_]:
        """[layers, experts]: which are in the cache."""

    def close(self) -> None: ...


class StageBackend(Backend, Protocol):
    """A back end on one device, which may hold only a stage of the model."""

    def run(self, spans: Sequence[Span], residual: Residual | None = None) -> list[Outcome]: ...

    def carry(self, spans: Sequence[Span], residual: Residual | None) -> Residual:
        """In place of `run`, for a stage that does not close the model."""

    def reserve(self) -> None:
        """Take back the workspace, which the loading of a later stage may have freed."""
