"""The contract between models and back ends: what a model is made of, what a step asks for, and the operations.

A model describes its parts and chains operations. A back end loads the parts and does all the arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.formats.rows import TableIo
from strata.formats.types import StoredTensor

FEW_ROWS = 16  # up to here a step is bound by latency, and a GPU replays it as a graph
LOGIT_ROWS = 256  # the most rows of one step whose logits are reported
SCORED_ROWS = 128  # rows whose indexer scores a GPU holds at once
DRAFTED_EDITS = 8192  # a draw with this many biases and penalties takes no drafts
PAIRED_ROWS = 1024  # rows that a draft head joins with their tokens at once
NGRAM_REACH = 7  # the most earlier tokens that a span carries

T = TypeVar("T")
Batch = TypeVar("Batch")
Batch_contra = TypeVar("Batch_contra", contravariant=True)


@dataclass(frozen=True, slots=True, eq=False)
class Vector:
    """The gains of a norm."""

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

    @property
    def count(self) -> int:
        return self.down.parts[0].shape[0]


@dataclass(frozen=True, slots=True, eq=False)
class Convolution:
    """Causal, each channel by itself. taps: f32 [taps, channels], `stride` tokens apart, the last on this token."""

    taps: NDArray[np.float32]
    stride: int = 1

    @property
    def channels(self) -> int:
        return int(self.taps.shape[1])

    @property
    def reach(self) -> int:
        """How many earlier tokens it reads."""
        return (len(self.taps) - 1) * self.stride

    def state_bytes(self, drafts: int) -> int:
        return 4 * (self.reach + drafts) * self.channels


@dataclass(frozen=True, slots=True, eq=False)
class Delay:
    """Gives each token the row of the token before it, and the first token zeros."""

    width: int

    def state_bytes(self, drafts: int) -> int:
        return 4 * (1 + drafts) * self.width


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Indexer:
    """Chooses, for all heads of a token, the `blocks` best blocks of `ratio` earlier tokens. It sees only those.

    A block's key is the mean of its tokens' raw keys. Queries and keys get an RMS norm (`gains`, f32 [2, width]) and
    the attention's RoPE. A score is the sum over the heads of max(0, query . key).
    """

    heads: int
    width: int
    ratio: int
    blocks: int
    gains: NDArray[np.float32]

    @property
    def pooling(self) -> Convolution:
        return Convolution(np.full((self.ratio, self.width), 1 / self.ratio, np.float32))


@dataclass(frozen=True, slots=True, eq=False)
class Ngrams:
    """A hashed embedding of each token with those before it. All three arrays are uint64.

    An n-gram's hash is the xor of its tokens times their multipliers. The heads are split evenly among n = 2, 3, ...,
    and head h takes row hash mod sizes[h] + offsets[h]. Tokens before a `separator` count as separators.
    """

    table: StoredTensor
    multipliers: NDArray[np.uint64]
    sizes: NDArray[np.uint64]
    offsets: NDArray[np.uint64]
    separator: int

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
    gains: NDArray[np.float32] | None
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
    `gains` (f32 [width]) are those of each head's output norm, which sigmoid(z) or silu(z) then scales.
    """

    key_heads: int
    value_heads: int
    width: int  # a power of two
    convolution: Convolution
    decay_rates: NDArray[np.float32]
    time_biases: NDArray[np.float32]
    gains: NDArray[np.float32]
    epsilon: float
    sigmoid_gate: bool

    @property
    def key_of_value(self) -> NDArray[np.intp]:
        return np.arange(self.value_heads) % self.key_heads

    @property
    def unit_epsilon(self) -> float:
        """With `unit_gains`, makes an RMS norm scale keys to length 1 and queries to 1 / sqrt(width)."""
        return float(np.float32(1e-6 / self.width))

    @property
    def unit_gains(self) -> tuple[float, float]:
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
    attention: list[Attention] = field(default_factory=list)
    delta_nets: list[DeltaNet] = field(default_factory=list)
    convolutions: list[Convolution] = field(default_factory=list)  # those that no other part owns
    ngrams: list[Ngrams] = field(default_factory=list)
    delays: list[Delay] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """What a back end may hold and use. Only `kv_bytes` reaches the logits."""

    kv_bytes: int  # of one cached value: 1 or 2
    pages: int
    sequences: int
    step_rows: int
    matrix_bytes: int  # for dense weights, in the back end's own form
    expert_bytes: int  # for the expert cache
    pcie_frac: float
    threads: int
    table_io: TableIo = "mmap"
    drafts: int = 0  # the most in one span
    draft_ranges: tuple[range, ...] = ()  # the ids that a draft head scores, in whole tiles; by default all
    scratch_bytes: int = 0  # for a long step's temporaries
    vram: int | None = None  # a cap on all that torch takes

    @property
    def graphs(self) -> int:
        """How many shapes of step a GPU keeps as graphs: those of answers with their drafts, and a few more."""
        return min(3 + sum(1 + count * self.drafts for count in range(1, self.sequences + 1)), 28)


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


@dataclass(frozen=True, slots=True, eq=False)
class Proposal:
    """A draft, and the distribution that it was drawn from: int32 ids in rising order, with their f32 chances."""

    token: int
    confidence: float
    tokens: NDArray[np.int32]
    chances: NDArray[np.float32]

    @classmethod
    def sure(cls, token: int) -> "Proposal":
        return cls(token, 1.0, np.array([token], np.int32), np.ones(1, np.float32))


@dataclass(frozen=True, slots=True, kw_only=True)
class Draw:
    """How to choose the token that follows a row, in the form that the samplers read. The default is greedy.

    top_k   1 (greedy) to the size of the vocabulary (off)
    share   top-p in units of 2**-SHARE_BITS; 2**SHARE_BITS is off
    floor   the logarithm of min-p: how far below the best a score may be
    edited  int32, distinct ids; `biases` (f32, -inf bans) and `counts` (int32, earlier uses) go with it
    mask    int32, with bit i % 32 of word i // 32 set if id i may be chosen
    named   ids whose log-probabilities are wanted
    draft   the token that is guessed here, or -1. With an `offer` it is judged by rejection sampling
    """

    seed: int = 0
    top_k: int = 1
    share: int = 1 << numerics.SHARE_BITS
    floor: float = -math.inf
    sharpness: float = 1.0  # 1 / temperature
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    alternatives: int = 0
    edited: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    biases: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    counts: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    mask: NDArray[np.int32] | None = None
    named: tuple[int, ...] = ()
    purpose: int = numerics.PURPOSE_TARGET
    draft: int = -1
    offer: Proposal | None = None


@dataclass(frozen=True, slots=True)
class Choice:
    """A token, the likeliest tokens and those that the request named, with log-probabilities from before the chain."""

    token: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...]
    named: tuple[tuple[int, float], ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence, the first at position `start`. `pages` (int32) covers the last of them.

    `slot` holds the sequence's recurrent state, which a span at position 0 starts afresh. `before` is the tokens
    just before it, as many as there are up to NGRAM_REACH, and `after` those that the next step is likely to read.

    With `judged`, it is one token and a draft for each of those. `draw` is for the token after it all. The last
    `replay` tokens before it were drafts of the sequence's last span.
    """

    tokens: Sequence[int]
    start: int
    pages: NDArray[np.int32]
    draw: Draw | None = None
    wants_logits: bool = False
    slot: int = 0
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    judged: Sequence[Draw] = ()
    replay: int = 0

    @property
    def draws(self) -> list[tuple[Draw, int]]:
        """Those of its last rows, each with the position that it chooses a token for."""
        draws = [*self.judged, self.draw] if self.draw else []
        return [(draw, position) for position, draw in enumerate(draws, self.stop - len(self.judged))]

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Outcome:
    """A span's choices, up to the first that is not a kept draft. Logits not all within +-LOGIT_LIMIT yield None."""

    choices: Sequence[Choice | None]
    logits: NDArray[np.float32] | None  # [tokens, vocabulary]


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

    def mix(self, x: Operand[T], experts: Experts, shared: Callable[[], T] | None) -> T:
        """The router's top_k experts, weighted by their softmax, plus `shared()` by one more score's sigmoid."""

    def inject(self, x: T | None, y: T, low: T | None, streams: int) -> T:
        """Add y to each of x's streams, times 2 sigmoid(that stream's one of low's last columns / streams).

        Without x and low, start each stream as y.
        """

    def stream_norm(self, x: T, gains: Vector, epsilon: float, streams: int) -> T:
        """The RMS norm of each stream."""

    def squeeze(self, low: T, rank: int, streams: int) -> T:
        """silu(low's first `rank` columns / streams)."""

    def merge(self, x: T, logits: T, streams: int) -> T:
        """The mean over the streams of sigmoid(logits) * x."""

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
    """A model, as a back end drives it."""

    inventory: Inventory
    head: Matrix
    trained_context: int

    @property
    def drafter(self) -> DraftHead | None: ...

    def forward(self, ops: Ops[T, Batch], batch: Batch) -> Operand[T]:
        """For each token of the batch, the row that `head` turns into logits. The drafter's cache is kept up too."""


class Store(Protocol):
    """Pages, or the states of sequences, by number."""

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
