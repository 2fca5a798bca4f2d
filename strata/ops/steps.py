"""What a step may hold, what it asks for, and what it yields."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from strata import numerics

ADMISSION_ROWS = 32  # up to here a step admits its misses to the expert cache, which needs no help from the host
MIN_GRAPH_ROWS = 32  # up to here a step is a CUDA graph, however little VRAM there is. At most ADMISSION_ROWS
SPLIT_ROWS = 32  # up to here attention shares each row's keys out among programs, and reads host pages in place
CHAIN_ROWS = 16  # the most sequences for which a draft head's chain is a CUDA graph
PACKED_ROWS = 512  # up to here a GPU multiplies by dense weights as they lie. For more rows it may decode them first
LOGIT_ROWS = 256  # the most rows of one step whose logits are reported
SCORED_ROWS = 128  # rows whose indexer scores a GPU holds at once
DRAFTED_EDITS = 8192  # a draw with this many biases and penalties takes no drafts
PAIRED_ROWS = 1024  # rows that a draft head joins with their tokens at once
NGRAM_REACH = 7  # the most earlier tokens that a span carries


@dataclass(frozen=True, slots=True, eq=False)
class Proposal:
    """A draft, and the distribution that it was drawn from: int32 ids in rising order, with their f32 probabilities."""

    token: int
    confidence: float
    tokens: NDArray[np.int32]
    probabilities: NDArray[np.float32]

    @classmethod
    def sure(cls, token: int) -> "Proposal":
        return cls(token, 1.0, np.array([token], np.int32), np.ones(1, np.float32))


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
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
    top_p: int = 1 << numerics.SHARE_BITS
    log_min_p: float = -math.inf
    inverse_temperature: float = 1.0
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
    distribution: Proposal | None = None

    @property
    def penalised(self) -> bool:
        return (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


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

    If all spans of a step go `onward`, a back end may begin the next step, of the tokens that they draw. It says so
    in their outcomes, and their state then includes those tokens. The next step is either some of these spans, marked
    `begun`, or has none of their sequences. A span that goes onward has a draw that names nothing, and no drafts,
    wants no logits, and has pages for one more token.

    If they go onward when drafts are asked for, it may likewise begin the step that judges those. That step must come
    next, marked `begun`, though some spans, or the last drafts of some, may be left out.
    """

    tokens: Sequence[int]
    start: int
    pages: NDArray[np.int32]
    draw: SamplingParams | None = None
    wants_logits: bool = False
    slot: int = 0
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    judged: Sequence[SamplingParams] = ()
    replay: int = 0
    embeddings: Mapping[int, NDArray[np.float32]] | None = None
    rope_deltas: Sequence[int] = ()
    wants_hidden: bool = False
    onward: bool = False
    begun: bool = False

    @property
    def draws(self) -> list[tuple[SamplingParams, int]]:
        """Those of its last rows, each with the position that it chooses a token for."""
        draws = [*self.judged, self.draw] if self.draw else []
        return [(draw, position) for position, draw in enumerate(draws, self.stop - len(self.judged))]

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def rope_positions(self) -> NDArray[np.int64]:
        return np.arange(self.start, self.stop) + (self.rope_deltas if len(self.rope_deltas) else 0)


@dataclass(frozen=True, slots=True)
class Outcome:
    """A span's choices, up to the first that is not a kept draft. Logits not all within +-LOGIT_LIMIT yield None."""

    choices: Sequence[Choice | None]
    logits: NDArray[np.float32] | None  # [tokens, vocabulary]
    begun: bool = False
