"""The operations that models chain, and how a model, a back end and the engine see each other."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from strata.ops.parts import (
    Attention,
    Convolution,
    Delay,
    DeltaNet,
    Experts,
    Inventory,
    Matrix,
    Ngrams,
    Vector,
)
from strata.ops.steps import (
    Outcome,
    Proposal,
    Span,
)

T = TypeVar("T")
Batch = TypeVar("Batch")
Batch_contra = TypeVar("Batch_contra", contravariant=True)
Residual = NDArray[np.float32]  # [tokens, residual_width], on its way from one stage to the next


class Operand(NamedTuple, Generic[T]):
    """Activations as matrix products read them, padded with zeros to whole groups.

    codes   int8  [rows, inputs]      for quantized weights: value = code * its group's scale * units[:, 0]
    rests   int8  [rows, inputs]      what rounding left out of each code, in FINE-ths
    scales  f32   [rows, groups]
    sums    int16 [rows, groups, 2]   of the codes in each half of a group
    wide    int8  [rows, 2, inputs]   for float weights: value = (256 * wide[:, 0] + wide[:, 1]) * units[:, 1]
    units   f32   [rows, 2]           non-finite if any value of the row is
    """

    codes: T
    rests: T
    scales: T
    sums: T
    wide: T
    units: T


class Ops(Protocol[T, Batch_contra]):
    """Operations on f32 [rows, width] arrays of type T. No row's result depends on another row or on their number."""

    def embed(self, table: Matrix, batch: Batch_contra) -> T:
        """The table's row for each token."""

    def add_norm(self, x: T | None, y: T, scale: float, gains: Vector, epsilon: float) -> tuple[T, Operand[T]]:
        """x + scale * y, and its RMS norm."""

    def operand(self, x: T) -> Operand[T]:
        """x, ready to be multiplied."""

    def swiglu(self, gate_up: T) -> Operand[T]:
        """silu(first half) * second half."""

    def matmul(self, x: Operand[T], matrix: Matrix) -> T:
        """x times the matrix's transpose."""

    def attend(self, qkv: T, index: T | None, attention: Attention, batch: Batch_contra) -> Operand[T]:
        """Store each row's key and value, then attend over its sequence up to itself. `index` is for the indexer."""

    def remember(self, qkv: T, index: T | None, attention: Attention, batch: Batch_contra) -> None:
        """As `attend`, but only store."""

    def previous(self, x: T | None, delay: Delay, batch: Batch_contra) -> T:
        """The row of x before each row, in its sequence. Without x, spans are single rows, and no state changes."""

    def multiply_pairs(self, first: T, streams: T, matrix: Matrix) -> T:
        """[first | stream] times the matrix's transpose, for each stream of first's width."""

    def delta(self, projected: T, layer: DeltaNet, batch: Batch_contra) -> Operand[T]:
        """Advance each sequence's state by its rows of [q | k | v | z | beta | alpha], and read it after each."""

    def mix(self, x: Operand[T], experts: Experts, shared: Callable[[], T] | None, batch: Batch_contra) -> T:
        """The router's top_k experts, weighted by their softmax, plus `shared()` by one more score's sigmoid."""

    def inject(self, x: T | None, y: T, low: T | None, streams: int) -> T:
        """Add y to each of x's streams, times 2 sigmoid(that stream's one of low's last columns / streams).

        Without x and low, start each stream as y.
        """

    def inject_norm(
        self, x: T, y: T | None, low: T | None, gains: Vector, epsilon: float, streams: int
    ) -> tuple[T, T, Operand[T]]:
        """`inject` if there is a y, then `stream_norm`: the streams, their norms, and those ready to be multiplied."""

    def stream_norm(self, x: T, gains: Vector, epsilon: float, streams: int) -> T:
        """The RMS norm of each stream."""

    def merge(self, x: T, low: T, up: Matrix, streams: int) -> Operand[T]:
        """The mean over the streams of x times sigmoid(up of silu(low's first columns / streams))."""

    def look_up(self, ngrams: Ngrams, batch: Batch_contra) -> T:
        """Each token's n-gram embedding."""

    def match(self, keys: T, queries: T, value: T) -> T:
        """The value in each stream, times the sigmoid of the signed root of its key . query / sqrt(width)."""

    def add_convolved(self, x: T, y: T, source: T, convolution: Convolution, streams: int, batch: Batch_contra) -> T:
        """x + y + silu(the convolution of source along each sequence)."""


class DraftHead(Protocol):
    """A multi-token prediction head. Its row at position p takes the token at p, and a hidden row from p - 1."""

    def draft(self, ops: Ops[T, Batch], batch: Batch, hidden: T | None) -> tuple[Operand[T], T]:
        """The rows that the model's `head` turns into logits, and the hidden rows for the next position.

        Without `hidden`, it takes those that the model's last step left.
        """


class Network(Protocol):
    """A model, or a stage of one, as a back end drives it.

    A stage that does not open the model starts from `residual`, which the stage before it carried. Only the one that
    closes the model holds `head` and `drafter`.
    """

    inventory: Inventory
    head: Matrix
    trained_context: int
    layers: range
    residual_width: int

    @property
    def drafter(self) -> DraftHead | None: ...

    @property
    def opens(self) -> bool: ...

    @property
    def closes(self) -> bool: ...

    def stage(self, layers: range) -> "Network":
        """Some consecutive layers of the model, with an inventory of their own."""

    def forward(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> Operand[T]:
        """For each token of the batch, the row that `head` turns into logits. The drafter's cache is kept up too."""

    def carry(self, ops: Ops[T, Batch], batch: Batch, residual: T | None) -> T:
        """In place of `forward`, for a stage that does not close the model: the residual rows after its layers."""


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


class Link(Backend, Protocol):
    """A back end on one device, which may hold only a stage of the model."""

    def run(self, spans: Sequence[Span], residual: Residual | None = None) -> list[Outcome]: ...

    def carry(self, spans: Sequence[Span], residual: Residual | None) -> Residual:
        """In place of `run`, for a stage that does not close the model."""

    def reserve(self) -> None:
        """Take back the workspace, which the loading of a later stage may have freed."""
