"""A step's limits, inputs and outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from strata import numerics

ADMISSION_ROWS = 32  # up to here a step admits its misses to the expert cache, which needs no help from the host
MIN_GRAPH_ROWS = 32  # up to here a step is a CUDA graph, however little VRAM there is. At most ADMISSION_ROWS
SPLIT_ROWS = 32  # up to here attention splits each row's keys among programs, and reads host pages in place
CHAIN_ROWS = 16  # the most sequences for which a draft chain is a CUDA graph
PACKED_ROWS = 512  # up to here a GPU multiplies by dense weights as stored. For more rows it may decode them first
STORE_BYTES = 16 << 20  # a GPU gathers about so much of a saved state at a time
LOGIT_ROWS = 256  # the most rows of one step whose logits are reported
SCORED_ROWS = 128  # rows whose indexer scores a GPU holds at once
DRAFTED_EDITS = 8192  # a sequence with this many biased and penalised tokens gets no drafts
PAIRED_ROWS = 1024  # rows that a draft head joins with their tokens at once
NGRAM_REACH = 7  # the most earlier tokens that a span carries
ROPE_REACH = 15  # the most by which the first token of an indexer's block comes before its last


@dataclass(frozen=True, slots=True, eq=False)
class Proposal:
    """A draft token, and the distribution that it was sampled from: ids in rising order, with their probabilities."""

    token: int
    confidence: float
    tokens: NDArray[np.int32]
    probabilities: NDArray[np.float32]

    @classmethod
    def sure(cls, token: int) -> "Proposal":
        return cls(token, 1.0, np.array([token], np.int32), np.ones(1, np.float32))


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How to sample the token that follows a row, in the form that the samplers read. The default is greedy.

    top_k   1 (greedy) to the size of the vocabulary (off)
    top_p   in units of 2**-SHARE_BITS; 2**SHARE_BITS is off
    edited  distinct ids, each with its entry of `biases` (-inf bans) and of `counts` (its earlier uses)
    mask    bit i % 32 of word i // 32 is set if id i may be chosen
    named   ids whose log-probabilities are wanted
    draft   the draft token to verify here, or -1. With its `distribution`, that is done by rejection sampling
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
    """A token, the likeliest tokens and those that the request named, with the model's unedited log-probabilities."""

    token: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...]
    named: tuple[tuple[int, float], ...] = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's tokens in a step. The first lies at `start` in the KV cache, and `pages` covers the last.

    Only layers with M-RoPE read `rope_deltas`. It is int32 [n, 3] and, like `pages`, describes the whole sequence: row
    i is the RoPE position (t, y, x) of token i, minus i. The last row also holds for all later tokens.
    """

    tokens: list[int]
    start: int
    pages: NDArray[np.int32]
    sampling: Sequence[SamplingParams] = ()  # for each of its last rows that samples a token
    slot: int = 0  # holds the sequence's recurrent state, which a span that starts at 0 resets
    drafts: int = 0  # how many of its last tokens are drafts
    replay: int = 0  # how many tokens just before it were accepted drafts, which the recurrent state still lacks
    before: Sequence[int] = ()  # up to NGRAM_REACH tokens just before it
    after: Sequence[int] = ()  # the tokens that are likely to come next, whose n-gram rows can be prefetched
    embeddings: Mapping[int, NDArray[np.float32]] | None = None  # by index in `tokens`: replaces the table's row
    rope_deltas: NDArray[np.int32] | None = None  # by default all 0
    wants_logits: bool = False
    wants_hidden: bool = False

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    @property
    def output_rows(self) -> int:
        """How many of its last rows can be read after the last layer.

        A span that is launched early has no `sampling` yet, but will sample its drafts and the token before them.
        """
        return len(self.tokens) if self.wants_logits or self.wants_hidden else max(len(self.sampling), 1 + self.drafts)

    @property
    def samples(self) -> list[tuple[int, SamplingParams]]:
        """The position of each token that is sampled, with its parameters."""
        return list(enumerate(self.sampling, self.stop - len(self.sampling) + 1))


@dataclass(frozen=True, slots=True)
class Outcome:
    """A span's accepted drafts and the token after them. A choice is None if a logit was not within +-LOGIT_LIMIT."""

    choices: Sequence[Choice | None]
    logits: NDArray[np.float32] | None = None  # [tokens, vocabulary]
    hidden: NDArray[np.float32] | None = None  # [tokens, width], after the final norm
    state: NDArray[np.uint8] | None = None  # the sequence's after the span, if a pipeline has saved it for a checkpoint


def given_embeddings(spans: Sequence[Span]) -> dict[int, NDArray[np.float32]]:
    """The spans' `embeddings`, by row of the step."""
    given, first = {}, 0
    for span in spans:
        if span.embeddings:
            given.update({first + index: values for index, values in span.embeddings.items()})
        first += len(span.tokens)
    return given
