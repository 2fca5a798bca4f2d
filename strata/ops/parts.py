"""The parts of a model, as the memory plan and the back ends see them.

A part that remembers earlier tokens declares its `state` (see state.py), in the layout that the kernels are tuned for.
A GPU also gets a copy of each numpy array among that part's fields.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.ops.capacity import Capacity
from strata.ops.state import Scope, StateArray, ring
from strata.quant.types import StoredTensor

Activation = Literal["silu", "gelu", "clamped"]
"""Of a gated MLP: silu(gate) * up, gelu(gate) * up, or gpt-oss's form, which clamps both. See docs/arithmetic.md."""


@dataclass(frozen=True, slots=True, eq=False)
class Vector:
    """A small f32 weight: that of a norm, or a bias."""

    values: NDArray[np.float32]


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """Matrices [outputs, inputs] that read the same input, with their outputs side by side.

    bias      is added to each product: [outputs], or [experts, outputs]
    soft_cap  of an output head: each product y becomes soft_cap * tanh(y / soft_cap)
    """

    parts: tuple[StoredTensor, ...]
    bias: Vector | None = None
    soft_cap: float | None = None

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[-1]

    @property
    def outputs(self) -> int:
        return sum(part.shape[-2] for part in self.parts)


@dataclass(frozen=True, slots=True, eq=False)
class Experts:
    """A layer's experts, each down(activation(gate x, up x)). Every tensor has the experts on its first axis.

    With `scales` [experts], the weight that the router gives an expert is multiplied by that expert's scale.
    To prefetch, a cache may apply `router` to the previous layer's input. A `drafting` layer is the draft head's.
    A `final` one may leave out the rows that are not among a span's `output_rows`.
    """

    gate_up: Matrix
    down: Matrix
    top_k: int
    router: Matrix
    activation: Activation = "silu"
    scales: Vector | None = None
    drafting: bool = False
    final: bool = False
    earlier: tuple["Experts", ...] = field(default=(), repr=False)  # the model's layers before it, on any device

    @property
    def count(self) -> int:
        return self.down.parts[0].shape[0]


@dataclass(frozen=True, slots=True, eq=False)
class Convolution:
    """Causal and depthwise. weight: f32 [kernel size, channels], for tokens `stride` apart, the current one last."""

    weight: NDArray[np.float32]
    stride: int = 1

    @property
    def channels(self) -> int:
        return int(self.weight.shape[1])

    @property
    def reach(self) -> int:
        """How many earlier tokens it reads."""
        return (len(self.weight) - 1) * self.stride

    def state(self, capacity: Capacity) -> dict[str, StateArray]:
        """The ring has room for drafts too, so that rejected ones overwrite nothing that is still needed."""
        return {"conv_inputs": ring(self.reach + capacity.drafts, self.channels)}


@dataclass(frozen=True, slots=True, eq=False)
class Delay:
    """Gives each token the row of the token before it, and the first token zeros."""

    width: int

    def state(self, capacity: Capacity) -> dict[str, StateArray]:
        return {"rows": ring(1 + capacity.drafts, self.width)}


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Indexer:
    """Sparse attention: a token sees only the `blocks` best blocks of `ratio` earlier tokens, in all its heads.

    A block's key is the mean of its tokens' raw keys. Queries and keys get an RMSNorm (`norm_weight`, f32 [2, width])
    and the attention's RoPE. A score is the sum over the heads of max(0, query . key).
    """

    heads: int
    width: int
    ratio: int
    blocks: int
    norm_weight: NDArray[np.float32]
    pooling: Convolution = field(init=False)  # takes the mean

    def __post_init__(self) -> None:
        object.__setattr__(self, "pooling", Convolution(np.full((self.ratio, self.width), 1 / self.ratio, np.float32)))

    def state(self, capacity: Capacity) -> dict[str, StateArray]:
        """An int16 key (high bytes, then low) and a scale for each complete block, and the latest raw keys.

        The ring has room for two rounds of drafts: a draft head may start the next before the host sees an answer end.
        """
        blocks = numerics.PAGE_TOKENS // self.ratio
        return {
            "index_codes": StateArray("page", (blocks, 2, self.width), "int8"),
            "index_scales": StateArray("page", (blocks,)),
            "index_raw_keys": ring(self.pooling.reach + 2 * capacity.drafts, self.width),
        }


@dataclass(frozen=True, slots=True, eq=False)
class Ngrams:
    """A hashed embedding of each token with those before it. All three arrays are uint64.

    An n-gram's hash is the xor of its tokens times their multipliers. The heads are split evenly among n = 2, 3, ...,
    and head h takes row hash mod sizes[h] + offsets[h]. Tokens before a `separator` count as separators.
    `follows` is the last layer of experts before the look-up.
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
    """A layer of causal attention, which owns its share of every page of the KV cache, unless it has a window.

    rates           int64 [rotated values / 2]: RoPE's rotation of each pair for one position, in 2**-64 turns
    interleaved     pair i is values 2i and 2i + 1, rather than i and i + len(rates)
    sections        M-RoPE: how many pairs turn by each of a token's positions (t, y, x). See `axes`
    magnitude       an f32 that multiplies RoPE's cosines and sines, for YaRN
    norm_weight     f32 [2, width]: of the RMSNorm of each query and of each key, before the rotation
    value_norm      each value gets an RMSNorm too, without a weight. Only beside `norm_weight`
    keys_as_values  the projection gives no values. They are the keys, before their norm and rotation
    gated           each query is followed by as many logits, whose sigmoid scales the head's output
    window          a token sees only so many keys, counting its own. Never beside an indexer
    sinks           f32 [heads]: a logit for each head that joins its softmax's denominator, and has no value
    final           it may give results for a span's `output_rows` alone, though it caches every row
    """

    heads: int
    kv_heads: int
    width: int
    scale: float
    rates: NDArray[np.int64]
    interleaved: bool
    norm_weight: NDArray[np.float32] | None
    epsilon: float
    sections: tuple[int, int, int] | None = None
    magnitude: float = 1.0
    value_norm: bool = False
    keys_as_values: bool = False
    gated: bool = False
    window: int | None = None
    sinks: NDArray[np.float32] | None = None
    indexer: Indexer | None = None
    final: bool = False

    def partitions(self, context: int) -> int:
        """How many partitions hold all the keys that one query can see."""
        keys = min(context, (self.indexer.blocks + 1) * self.indexer.ratio) if self.indexer else context
        size = numerics.PARTITION * numerics.SEGMENT
        if self.window:
            keys = min(context, self.window + size - 1)  # a window may start at the last key of a partition
        return -(-keys // size)

    @property
    def axes(self) -> NDArray[np.intp]:
        """Which of (t, y, x) each pair turns by. The three take turns, and t takes over from one that runs out."""
        assert self.sections
        turn, axis = np.divmod(np.arange(len(self.rates)), 3)
        return np.where(turn < np.take(self.sections, axis), axis, 0)

    @property
    def padded_width(self) -> int:
        return max(numerics.power_of_two(self.width), numerics.GROUP)

    @property
    def score_scale(self) -> float:
        """Takes a product of two Hadamard-rotated vectors to a score in base 2."""
        return float(np.float32(self.scale * numerics.LOG2_E / self.padded_width))

    def state(self, capacity: Capacity) -> dict[str, StateArray]:
        """Keys, then values, with a scale for each token and head. Of int16 codes, the high bytes come first.

        A window's are in rings, with room for drafts, so that rejected ones overwrite nothing that is still needed.
        """
        heads, tokens = 2 * self.kv_heads, numerics.PAGE_TOKENS
        if self.window:
            kept = self.window + capacity.drafts
            return {
                "codes": StateArray("sequence", (kept, heads, capacity.kv_bytes, self.padded_width), "int8", ring=True),
                "scales": ring(kept, heads),
            }
        codes = (heads, capacity.kv_bytes, tokens, self.padded_width)
        kv = {
            "codes": StateArray("page", codes, "int8", offloadable=True),
            "scales": StateArray("page", (heads, tokens), offloadable=True),
        }
        return kv | self.indexer.state(capacity) if self.indexer else kv

    def offloadable_bytes(self, capacity: Capacity) -> int:
        """Of one page."""
        return sum(array.entry_bytes for array in self.state(capacity).values() if array.offloadable)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class DeltaNet:
    """A gated DeltaNet layer, which owns its share of every sequence's recurrent state.

    A value head's matrix decays by exp(decay_rates * softplus(alpha + time_biases)). The value heads take the key heads
    in turn, `key_run` neighbours at a time.
    `norm_weight` (f32 [width]) is that of each head's output norm, which sigmoid(z) or silu(z) then scales.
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
    key_run: int = 1

    @property
    def key_of_value(self) -> NDArray[np.intp]:
        return np.arange(self.value_heads) // self.key_run % self.key_heads

    @property
    def unit_epsilon(self) -> float:
        """With `unit_weights`, makes an RMSNorm scale keys to length 1 and queries to 1 / sqrt(width)."""
        return float(np.float32(1e-6 / self.width))

    @property
    def unit_weights(self) -> tuple[float, float]:
        return 1 / self.width, float(np.float32(1 / math.sqrt(self.width)))

    @property
    def inputs(self) -> int:
        """Of the recurrence, for one token: [q | k | v | decay | strength], padded."""
        return -(-(self.convolution.channels + 2 * self.value_heads) // 16) * 16

    @property
    def lanes(self) -> int:
        """GPU threads that share a row of a matrix. Each has width / lanes neighbouring keys, four at least."""
        return min(8, self.width // 4)

    def state(self, capacity: Capacity) -> dict[str, StateArray]:
        """The matrices never take in a draft. Its inputs wait in a ring, and the next step replays the accepted ones.

        matrices      [head, key within its lane, value, lane]
        draft_inputs  has room for one step's drafts, the token after them, and the next step's drafts. A head of
                      q, k or v is in groups of four values, which come from each lane in turn
        """
        keys = self.width // self.lanes
        return {
            "matrices": StateArray("sequence", (self.value_heads, keys, self.width, self.lanes)),
            "draft_inputs": ring(2 * capacity.drafts + 1, self.inputs),
        } | self.convolution.state(capacity)


Stateful = DeltaNet | Attention | Convolution | Delay


@dataclass(slots=True)
class Inventory:
    """Everything that a back end must hold to run a model."""

    vectors: list[Vector] = field(default_factory=list)
    tables: list[Matrix] = field(default_factory=list)  # read by row; one that is also multiplied is in both lists
    matrices: list[Matrix] = field(default_factory=list)
    experts: list[Experts] = field(default_factory=list)
    stateful: list[Stateful] = field(default_factory=list)  # in the order of the layers, which saved state follows
    ngrams: list[Ngrams] = field(default_factory=list)

    @property
    def lookup_tables(self) -> list[Matrix]:
        """The tables that no product reads, as a tied output head does."""
        return [table for table in dict.fromkeys(self.tables) if table not in self.matrices]

    @property
    def attention(self) -> list[Attention]:
        return [part for part in self.stateful if isinstance(part, Attention)]

    def state(self, scope: Scope, capacity: Capacity) -> list[tuple[Stateful, str, StateArray]]:
        """The arrays of a page or of a sequence's state, with their parts and names, in the order that is saved."""
        declared = [(part, name, array) for part in self.stateful for name, array in part.state(capacity).items()]
        return [(part, name, array) for part, name, array in declared if array.scope == scope]

    def entry_bytes(self, scope: Scope, capacity: Capacity) -> int:
        return sum(array.entry_bytes for _, _, array in self.state(scope, capacity))
