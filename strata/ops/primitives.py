"""The operations that every back end implements. docs/arithmetic.md defines how each one rounds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from strata.ops.parts import Activation, Attention, Convolution, Delay, DeltaNet, Experts, Matrix, Ngrams, Vector


class Array(Protocol):
    """A numpy array or a torch tensor. A layer may index and reshape one, but leaves all arithmetic to `Ops`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...

    def reshape(self, *args: Any, **kwargs: Any) -> Any: ...


T = TypeVar("T", bound=Array)
Batch = TypeVar("Batch")  # a back end's description of a step's rows, which layers only pass on


class Quantized(NamedTuple, Generic[T]):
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


class Primitives(ABC, Generic[T, Batch]):
    """Operations on f32 [rows, width] arrays. No row's result depends on the other rows, or on how many there are.

    The elementwise ones take up to three axes and any strides, and broadcast as numpy does. The others need
    contiguous arrays, such as any operation returns.
    """

    @abstractmethod
    def add(self, x: T, y: T | float) -> T: ...

    @abstractmethod
    def multiply(self, x: T, y: T | float) -> T: ...

    @abstractmethod
    def silu(self, x: T) -> T: ...

    @abstractmethod
    def sigmoid(self, x: T) -> T: ...

    @abstractmethod
    def activate(self, gate: T, up: T, activation: Activation) -> T: ...

    @abstractmethod
    def concatenate(self, parts: Sequence[T]) -> T:
        """Along the last axis."""

    @abstractmethod
    def vector(self, vector: Vector) -> T:
        """A small weight, such as a bias, as an array."""

    @abstractmethod
    def embed(self, table: Matrix, batch: Batch) -> T:
        """The table's row for each token."""

    @abstractmethod
    def embed_ngrams(self, ngrams: Ngrams, batch: Batch) -> T:
        """Each token's n-gram embedding."""

    @abstractmethod
    def rms_norm(self, x: T, weight: Vector, epsilon: float, parts: int = 1) -> T:
        """RMSNorm of each of a row's equal `parts` by itself. The weight is as wide as the whole row."""

    @abstractmethod
    def quantize(self, x: T) -> Quantized[T]: ...

    @abstractmethod
    def matmul(self, x: Quantized[T], matrix: Matrix) -> T:
        """x times the matrix's transpose, with any bias and soft cap that it has."""

    @abstractmethod
    def run_experts(self, x: Quantized[T], scores: T, experts: Experts, batch: Batch) -> tuple[T, T, T]:
        """Apply to each row its top_k experts by `scores` [rows, experts.count], which may be a slice.

        Returns, with the best first: their numbers and the softmax of their scores, both [rows, top_k], and their
        outputs [rows, top_k, width], which still lack any bias of `experts.down`.
        """

    @abstractmethod
    def attend(self, qkv: T, index: T | None, attention: Attention, batch: Batch) -> T:
        """Store each row's key and value, then attend over its sequence up to itself. `index` is for the indexer."""

    @abstractmethod
    def store_kv(self, qkv: T, index: T | None, attention: Attention, batch: Batch) -> None:
        """As `attend`, but only store."""

    @abstractmethod
    def delta_net(self, projected: T, layer: DeltaNet, batch: Batch) -> T:
        """Advance each sequence's state by its rows of [q | k | v | z | beta | alpha], and read it after each."""

    @abstractmethod
    def convolve_silu(self, x: T, convolution: Convolution, batch: Batch) -> T:
        """SiLU of the causal convolution along each sequence."""

    @abstractmethod
    def previous(self, x: T | None, delay: Delay, batch: Batch) -> T:
        """The row of x before each row, in its sequence. Without x, spans are single rows, and no state changes."""

    @abstractmethod
    def similarity_gate(self, keys: T, queries: T, value: T) -> T:
        """The value once for each stream, times the sigmoid of the signed root of its key . query / sqrt(width)."""
