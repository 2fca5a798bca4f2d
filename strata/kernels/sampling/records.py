"""How sampling parameters reach the sampler's kernels, and how their results come back."""

import math
import struct

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from strata import numerics
from strata.kernels.arithmetic import as_bits, as_float
from strata.ops import Choice, Proposal, SamplingParams

_RECORD = struct.Struct("<Q10i6f8x")
RECORD_WORDS = tl.constexpr(_RECORD.size // 4)
POSITION, PURPOSE, TOP_K, TOP_P, ALTERNATIVES = map(tl.constexpr, range(2, 7))
LISTS_AT, EDITS, DRAFT_IDS, MASKED, DRAFT = map(tl.constexpr, range(7, 12))
LOG_MIN_P, LIST_CUTOFF, INVERSE_TEMPERATURE, REPEAT, FREQUENCY, PRESENCE = map(tl.constexpr, range(12, 18))

# A result starts with a token (-1 on failure) and its log-probability. It ends in pairs of a token and a number.
_PAIR = struct.Struct("<if")
ACCEPTED, TOP, LOG_TOTAL, CONFIDENCE, PAIR_COUNT, PAIRS = map(tl.constexpr, (2, 3, 4, 5, 6, 8))
RESULT_WORDS = tl.constexpr(PAIRS.value + 2 * numerics.MAX_ALTERNATIVES)


@triton.jit
def load_float(record: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return as_float(tl.load(record + field))


@triton.jit
def store_float(word: tl.tensor, value: tl.tensor) -> None:
    tl.store(word, as_bits(value))


@triton.jit
def seed_of(record: tl.tensor) -> tl.tensor:
    return tl.load(record.to(tl.pointer_type(tl.int64)))


def pack_lists(params: SamplingParams) -> NDArray[np.int32]:
    """What a record points to: its edits' ids, biases and counts, the draft distribution, and the mask."""
    lists = [params.edited, params.biases.view(np.int32), params.counts]
    if params.distribution:
        lists += [params.distribution.tokens, params.distribution.probabilities.view(np.int32)]
    return np.concatenate(lists if params.mask is None else [*lists, params.mask])


def pack_record(params: SamplingParams, position: int, lists_at: int, vocabulary: int) -> bytes:
    """A row's record. Without top-k, tokens too unlikely to add up to what top-p drops need not be listed."""
    dropped = 1 - params.top_p / 2**numerics.SHARE_BITS
    light = math.log(dropped / vocabulary / 2) if dropped else -math.inf
    list_cutoff = max(light, params.log_min_p) if params.top_k == vocabulary else -math.inf
    counts = position, params.purpose, params.top_k, params.top_p, params.alternatives
    draft_ids = len(params.distribution.tokens) if params.distribution else 0
    lists = lists_at, len(params.edited), draft_ids, params.mask is not None
    scales = params.log_min_p, list_cutoff, params.inverse_temperature
    penalties = params.repeat_penalty, params.frequency_penalty, params.presence_penalty
    return _RECORD.pack(params.seed, *counts, *lists, params.draft, *scales, *penalties)


def unpack_choice(
    result: NDArray[np.int32], params: SamplingParams, named: NDArray[np.float32] | None = None
) -> Choice | None:
    """`named` is the logits of the ids that `params` names."""
    token, logprob = _PAIR.unpack_from(result.data)
    if token < 0:
        return None
    alternatives = tuple(_PAIR.iter_unpack(result.data[PAIRS.value : PAIRS.value + 2 * params.alternatives]))
    if named is None:
        return Choice(token, logprob, alternatives)
    floats = result.view(np.float32)
    logprobs = named - floats[TOP.value] - floats[LOG_TOTAL.value] + np.float32(0)
    return Choice(token, logprob, alternatives, tuple(zip(params.named, logprobs.tolist(), strict=True)))


def unpack_proposal(result: NDArray[np.int32]) -> Proposal | None:
    if result[0] < 0:
        return None
    pairs = result[PAIRS.value : PAIRS.value + 2 * result[PAIR_COUNT.value]].reshape(-1, 2)
    tokens, probabilities = pairs[np.argsort(pairs[:, 0])].T.copy()
    confidence = float(result.view(np.float32)[CONFIDENCE.value])
    return Proposal(int(result[0]), confidence, tokens, probabilities.view(np.float32))
