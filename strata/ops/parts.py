"""What a model is made of, as a back end is told."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.quant.types import StoredTensor


@dataclass(frozen=True, slots=True, eq=False)
class Vector:
    """A small f32 weight: that of a norm, or a bias."""

    values: NDArray[np.float32]


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """Matrices [outputs, inputs] that read the same input, with their outputs side by side."""

    parts: tuple[StoredTensor, ...]

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[-1]

    @property
    def outputs(self) -> int:
        return sum(part.shape[-2] for part in self.parts)


@dataclass(frozen=True, slots=True, eq=False)
class Experts:
    """A layer's experts, each down(silu(gate x) * up x). Every tensor has the experts on its first axis.

    A cache may try the `router` early, on the layer before's input. Only drafts use a layer that is `drafting`.
    """

    gate_up: Matrix
    down: Matrix
    top_k: int
    router: Matrix
    drafting: bool = False
    earlier: tuple["Experts", ...] = field(default=(), repr=False)  # the model's layers before it, on any device

    @property
    def count(self) -> int:
        return self.down.parts[0].shape[0]


@dataclass(frozen=True, slots=True, eq=False)
class Convolution:
    """Causal, each channel by itself. taps: f32 [taps, channels], `stride` tokens apart, the last on this token."""

    weight: NDArray[np.float32]
    stride: int = 1
    windows: int = 1  # of drafts, which may be written beyond the last token that counts

    @property
    def channels(self) -> int:
        return int(self.weight.shape[1])

    @property
    def reach(self) -> int:
        """How many earlier tokens it reads."""
        return (len(self.weight) - 1) * self.stride

    def ring(self, drafts: int) -> int:
        """How many tokens' inputs a sequence keeps."""
        return self.reach + self.windows * drafts

    def state_bytes(self, drafts: int) -> int:
        return 4 * self.ring(drafts) * self.channels


@dataclass(frozen=True, slots=True, eq=False)
class Delay:
    """Gives each token the row of the token before it, and the first token zeros."""

    width: int

    def state_bytes(self, drafts: int) -> int:
        return 4 * (1 + drafts) * self.width


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Indexer:
    """Chooses, for all heads of a token, the `blocks` best blocks of `ratio` earlier tokens. It sees only those.

    A block's key is the mean of its tokens' raw keys. Queries and keys get an RMSNorm (`norm_weight`, f32 [2, width])
    and the attention's RoPE. A score is the sum over the heads of max(0, query . key).
    """

    heads: int
    width: int
    ratio: int
    blocks: int
    norm_weight: NDArray[np.float32]

    @property
    def pooling(self) -> Convolution:
        """A draft head may start on its next chain before the host has seen that the answer ended in this one."""
        return Convolution(np.full((self.ratio, self.width), 1 / self.ratio, np.float32), windows=2)


@dataclass(frozen=True, slots=True, eq=False)
class Ngrams:
    """A hashed embedding of each token with those before it. All three arrays are uint64.

    An n-gram's hash is the xor of its tokens times their multipliers. The heads are split evenly among n = 2, 3, ...,
    and head h takes row hash mod sizes[h] + offsets[h]. Tokens before a `separator` count as separators.
    It is looked up after the layer of experts that it `follows`.
    """

    table: StoredTensor
    multipliers: NDArray[np.uint64]
    sizes: NDArray[np.uint64]
    offsets: NDArray[np.uint64]
    separator: int
    follows: Experts | None = None

    @property
    def width(self) -> int:
        return len(self.sizes) * self.table.shape[1]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Attention:
    """A layer of causal attention, which owns its share of every page of the KV cache.

    rates        int64 [rotated values / 2]: each pair's rotation for one position, in 2**-64 turns
    interleaved  pair i is values 2i and 2i + 1, rather than i and i + len(rates)
    gains        f32 [2, width]: per-head RMS norms of queries and keys, before the rotation
    gated        each query is followed by as many logits, whose sigmoid scales the head's output
    """

    heads: int
    kv_heads: int
    width: int
    scale: float
    rates: NDArray[np.int64]
    interleaved: bool
    norm_weight: NDArray[np.float32] | None
    epsilon: float
    gated: bool = False
    indexer: Indexer | None = None

    def most_keys(self, context: int) -> int:
        """How many keys one query can see."""
        return min(context, (self.indexer.blocks + 1) * self.indexer.ratio) if self.indexer else context

    @property
    def padded_width(self) -> int:
        return max(numerics.power_of_two(self.width), numerics.GROUP)

    @property
    def score_scale(self) -> float:
        """Takes a product of two Hadamard-rotated vectors to a score in base 2."""
        return float(np.float32(self.scale * numerics.LOG2_E / self.padded_width))


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class DeltaNet:
    """A gated DeltaNet layer, which owns its share of every sequence's recurrent state.

    Value head j uses key head j mod key_heads. Its matrix decays by exp(decay_rates * softplus(alpha + time_biases)).
    `norm_weight` (f32 [width]) are those of each head's output norm, which sigmoid(z) or silu(z) then scales.
    """

    key_heads: int
    value_heads: int
    width: int  # a power of two
    convolution: Convolution
    decay_rates: NDArray[np.float32]
    time_biases: NDArray[np.float32]
    norm_weight: NDArray[np.float32]
    epsilon: float
    sigmoid_gate: bool

    @property
    def key_of_value(self) -> NDArray[np.intp]:
        return np.arange(self.value_heads) % self.key_heads

    @property
    def unit_epsilon(self) -> float:
        """With `unit_weights`, makes an RMS norm scale keys to length 1 and queries to 1 / sqrt(width)."""
        return float(np.float32(1e-6 / self.width))

    @property
    def unit_weights(self) -> tuple[float, float]:
        return 1 / self.width, float(np.float32(1 / math.sqrt(self.width)))

    @property
    def inputs(self) -> int:
        """Of the recurrence, for one token: [q | k | v | decay | strength], padded."""
        return -(-(self.convolution.channels + 2 * self.value_heads) // 16) * 16

    @staticmethod
    def logged(drafts: int) -> int:
        """The matrices never take in a draft. Its inputs go to a ring, for the next step to replay if it was kept.

        The ring spans one step's drafts, the token after them, and the next step's drafts.
        """
        return 2 * drafts + 1

    def state_bytes(self, drafts: int) -> int:
        log = self.logged(drafts) * self.inputs
        return 4 * (self.value_heads * self.width**2 + log) + self.convolution.state_bytes(drafts)


@dataclass(slots=True)
class Inventory:
    """Everything that a back end must hold to run a model."""

    vectors: list[Vector] = field(default_factory=list)
    tables: list[Matrix] = field(default_factory=list)  # read by row; one that is also multiplied is in both lists
    matrices: list[Matrix] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)
    stateful: list[Attention | DeltaNet | Convolution | Delay] = field(default_factory=list)  # in the layers' order
    ngrams: list[Ngrams] = field(default_factory=list)

    @property
    def attention(self) -> list[Attention]:
        return [part for part in self.stateful if isinstance(part, Attention)]

    @property
    def delta_nets(self) -> list[DeltaNet]:
        return [part for part in self.stateful if isinstance(part, DeltaNet)]

    @property
    def convolutions(self) -> list[Convolution]:
        return [part for part in self.stateful if isinstance(part, Convolution)]

    @property
    def delays(self) -> list[Delay]:
        return [part for part in self.stateful if isinstance(part, Delay)]
