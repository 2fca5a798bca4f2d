"""A back end as the engine sees it. Work is launched first, and its result is waited for later."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from strata.ops.steps import Outcome, Proposal, Span

Residual = NDArray[np.float32]  # [tokens, residual_width], on its way from one stage to the next
Result = TypeVar("Result")


class Forward:
    """A forward pass that has been launched. Its rows are the back end's arrays, and last until the next launch."""

    def __init__(self, spans: Sequence[Span], quantized: Any, hidden: Any = None) -> None:
        self.quantized, self.hidden = quantized, hidden
        firsts = accumulate((len(span.tokens) for span in spans), initial=0)
        self._firsts = {span.slot: first for span, first in zip(spans, firsts, strict=False)}

    def rows(self, span: Span, last: int | None = None) -> range:
        """Where a span's rows are, or only its `last` so many."""
        stop = self._firsts[span.slot] + len(span.tokens)
        return range(stop - (len(span.tokens) if last is None else last), stop)


@dataclass(frozen=True, slots=True)
class Pending(Generic[Result]):
    """Tokens that are being sampled or drafted. `result` waits for them, and so does `tokens`, which is quicker."""

    result: Callable[[], Result]
    tokens: Callable[[], list[list[int]]]  # for each span; one that failed is negative
    on_device: Any = None  # where a GPU's next launch finds them without waiting

    def fill(self, spans: Sequence[Span]) -> None:
        """Wait, and write the tokens over the placeholders that end each span. One that failed becomes id 0."""
        for span, tokens in zip(spans, self.tokens(), strict=True):
            span.tokens[-len(tokens) :] = [max(token, 0) for token in tokens]


Sampled = Pending[list[Outcome]]
Drafted = Pending[list[list[Proposal]]]


class Store(Protocol):
    """Pages, or the states of sequences, by number. Copies take place after all the work that has been launched."""

    entry_bytes: int

    def save(self, index: int) -> NDArray[np.uint8]:
        """A copy in host memory."""

    def load(self, index: int, data: NDArray[np.uint8]) -> None: ...


class Backend(Protocol):
    """A loaded model. All that a sequence leaves behind is in `pages` and `states`, which an error leaves undefined.

    The result of `sample` or `draft` must be taken, if at all, before the same method is called again.
    """

    overlap_rows: int  # the longest step that it pays to launch before its tokens are known

    @property
    def pages(self) -> Store: ...

    @property
    def states(self) -> Store: ...

    def launch(self, spans: Sequence[Span], source: Sampled | Drafted | None = None) -> Forward:
        """Start a forward pass. With a `source`, the last thing launched, the spans end in the tokens it yields."""

    def sample(self, forward: Forward, spans: Sequence[Span]) -> Sampled:
        """Start sampling for the last forward pass. Some of its spans, and any span's last drafts, may be left out."""

    def draft(self, spans: Sequence[Span], length: int, after: Sampled | None = None) -> Drafted:
        """Start a draft chain for each span, which is one token with its sampling parameters. A NaN ends a chain.

        `after` verifies these sequences' last drafts. Each span then moves past those accepted, to the new token.
        """

    def encode(self, tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The vision encoder's rows for an image. It waits for them, and leaves all launched work and state alone."""

    def expert_uses(self) -> tuple[int, int]:
        """The hits and misses of the expert cache so far."""

    def uncounted(self) -> AbstractContextManager[None]:
        """Around steps before the first request. They leave the experts' counts and places as they were at load."""

    def expert_map(self) -> NDArray[np.bool_]:
        """[layers, experts]: which are in the cache."""

    def sleep(self) -> None:
        """Give the device's memory back, with every page and state. Only `wake` or `close` may follow."""

    def wake(self) -> None:
        """Undo `sleep`, and count the experts' uses from 0. After an error it may be tried again."""

    def close(self) -> None: ...


class StageBackend(Backend, Protocol):
    """A back end on one device, which may hold only a stage of the model."""

    def launch(
        self, spans: Sequence[Span], source: Sampled | Drafted | None = None, residual: Residual | None = None
    ) -> Forward: ...

    def carry(self, spans: Sequence[Span], residual: Residual | None) -> Residual:
        """In place of `launch`, for every stage but the last: the residual rows after its layers."""
