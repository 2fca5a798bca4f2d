"""The sampler, in three kernels and with no sort.

1. `_edit` applies bias and penalties, and finds the best of each chunk of the vocabulary.
2. `_shortlist` sums the softmax, and lists the tokens that could survive the cuts, each with its noise.
3. `_choose` bisects that list for the top-k and top-p cuts, and takes the best noisy score above them.

Tokens are ranked by distinct integer keys and all sums are integers, so the order of the list cannot show.
"""

import math
import struct

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from strata import numerics
from strata.kernels.arithmetic import (
    as_bits,
    as_float,
    exp,
    fixed,
    key_index,
    key_value,
    log,
    ordered,
    ranking_key,
    unfixed,
)
from strata.kernels.constants import GREATEST_KEY, INFINITY, LEAST_KEY, LOGIT_LIMIT, SHARE_BITS, WHOLE_SHARE
from strata.kernels.launch import launch, warps_for
from strata.kernels.noise import gumbel
from strata.kernels.ranking import bisect, survey
from strata.ops import Choice, Draw

_RECORD = struct.Struct("<Q6i6f8x")
RECORD_WORDS = _RECORD.size // 4
RESULT_WORDS = 2 * (
    1 + numerics.MAX_ALTERNATIVES
)  # pairs of token and log-probability; the first token is -1 on failure

_RECORD_WORDS, _RESULT_WORDS = tl.constexpr(RECORD_WORDS), tl.constexpr(RESULT_WORDS)
_POSITION, _TOP_K, _SHARE, _ALTERNATIVES, _EDITS_AT, _EDITS = (tl.constexpr(i) for i in range(2, 8))
_FLOOR, _LIST_FLOOR, _SHARPNESS, _REPEAT, _FREQUENCY, _PRESENCE = (tl.constexpr(i) for i in range(8, 14))
_MAX_CHUNKS = 128
_BLOCK = 1024


def pack_edits(draw: Draw) -> NDArray[np.int32]:
    return np.concatenate([draw.edited, draw.biases.view(np.int32), draw.counts])


def pack_draw(draw: Draw, position: int, edits_at: int, vocabulary: int) -> bytes:
    """A draw's record. Without top-k, tokens too light to add up to what top-p drops need not be listed."""
    dropped = 1 - draw.share / 2**numerics.SHARE_BITS
    light = math.log(dropped / vocabulary / 2) if dropped else -math.inf
    list_floor = max(light, draw.floor) if draw.top_k == vocabulary else -math.inf
    counts = (position, draw.top_k, draw.share, draw.alternatives, edits_at, len(draw.edited))
    penalties = (draw.repeat_penalty, draw.frequency_penalty, draw.presence_penalty)
    return _RECORD.pack(draw.seed, *counts, draw.floor, list_floor, draw.sharpness, *penalties)


def unpack_choice(result: NDArray[np.int32], draw: Draw) -> Choice | None:
    used = result[: 2 * (1 + draw.alternatives)]
    (token, logprob), *alternatives = zip(used[::2].tolist(), used[1::2].view(np.float32).tolist(), strict=True)
    return None if token < 0 else Choice(token, logprob, tuple(alternatives))


def sample(logits: Tensor, records: Tensor, edits: Tensor) -> Tensor:
    """int32 [draws, RESULT_WORDS] from f32 logits [draws, vocabulary] and int32 records [draws, RECORD_WORDS]."""
    draws, vocabulary = logits.shape
    chunk = max(numerics.power_of_two(triton.cdiv(vocabulary, _MAX_CHUNKS)), 128)
    chunks = triton.cdiv(vocabulary, chunk)
    scores, results = torch.empty_like(logits), records.new_empty((draws, RESULT_WORDS))
    summary = logits.new_empty((draws, 4, chunks), dtype=torch.int64)  # best logit, best score, and the sum of each
    listed, lengths = logits.new_empty((draws, 3, vocabulary), dtype=torch.int64), records.new_empty(draws)
    sizes = {"V": vocabulary, "CHUNK": chunk, "CHUNKS": chunks}
    width, warps = numerics.power_of_two(chunks), max(warps_for(chunk, 4), 4)
    launch(_edit, (chunks, draws), logits, records, edits, scores, summary, lengths, **sizes, warps=warps)
    launch(
        _shortlist, (chunks, draws), logits, records, scores, summary, listed, lengths, **sizes, BC=width, warps=warps
    )
    launch(
        _choose, (draws,), logits, records, summary, listed, lengths, results, **sizes, BC=width, BLOCK=_BLOCK, warps=8
    )
    return results


@triton.jit
def _number(record: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return as_float(tl.load(record + field))


@triton.jit
def _edit(
    logits: tl.tensor,
    records: tl.tensor,
    edits: tl.tensor,
    scores: tl.tensor,
    summary: tl.tensor,
    lengths: tl.tensor,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    chunk, draw = tl.program_id(0), tl.program_id(1)
    record, token = records + draw * _RECORD_WORDS, chunk * CHUNK + tl.arange(0, CHUNK)
    logits, scores, summary = logits + draw * V, scores + draw * V, summary + draw * 4 * CHUNKS + chunk
    raw = tl.load(logits + token, token < V, 0.0)
    tl.store(scores + token, raw, token < V)
    tl.debug_barrier()

    count, edits = tl.load(record + _EDITS), edits + tl.load(record + _EDITS_AT)
    for first in range(0, count, CHUNK):
        index = first + tl.arange(0, CHUNK)
        edited = tl.load(edits + index, index < count, V)
        mine = (edited // CHUNK == chunk) & (edited < V)
        biased = tl.load(logits + edited, mine, 0.0) + as_float(tl.load(edits + count + index, mine, 0))
        uses, repeat = tl.load(edits + 2 * count + index, mine, 0), _number(record, _REPEAT)
        damped = tl.where(biased > 0, tl.div_rn(biased, repeat), biased * repeat)
        penalty = uses.to(tl.float32) * _number(record, _FREQUENCY) + _number(record, _PRESENCE)
        tl.store(scores + edited, tl.where(uses > 0, damped - penalty, biased), mine)
    tl.debug_barrier()

    raw_keys = tl.where(tl.abs(raw) <= LOGIT_LIMIT, ranking_key(raw, token), GREATEST_KEY)
    score_keys = ranking_key(tl.load(scores + token, token < V, 0.0), token)
    tl.store(summary, tl.max(tl.where(token < V, raw_keys, LEAST_KEY), 0))
    tl.store(summary + CHUNKS, tl.max(tl.where(token < V, score_keys, LEAST_KEY), 0))
    tl.store(lengths + draw, 0, chunk == 0)


@triton.jit
def _shortlist(
    logits: tl.tensor,
    records: tl.tensor,
    scores: tl.tensor,
    summary: tl.tensor,
    listed: tl.tensor,
    lengths: tl.tensor,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    chunk, draw = tl.program_id(0), tl.program_id(1)
    record, token, other = records + draw * _RECORD_WORDS, chunk * CHUNK + tl.arange(0, CHUNK), tl.arange(0, BC)
    summary, listed = summary + draw * 4 * CHUNKS, listed + draw * 3 * V
    top = key_value(tl.max(tl.load(summary + other, other < CHUNKS, LEAST_KEY), 0))
    bests = tl.load(summary + CHUNKS + other, other < CHUNKS, LEAST_KEY)
    raw = tl.load(logits + draw * V + token, token < V, -INFINITY)
    score = tl.load(scores + draw * V + token, token < V, -INFINITY)
    shifted = score - key_value(tl.max(bests, 0))
    weight = fixed(exp(shifted))
    tl.store(summary + 2 * CHUNKS + chunk, tl.sum(fixed(exp(raw - top)), 0))
    tl.store(summary + 3 * CHUNKS + chunk, tl.sum(weight, 0))

    # No token of the top k is below the k-th best of the chunks' bests.
    levels = (bests >> 32).to(tl.int32)
    ranks = tl.sum((levels[None, :] >= levels[:, None]).to(tl.int32), 1)
    bound = tl.max(tl.where(ranks >= tl.load(record + _TOP_K), levels, -(2**31)), 0)
    kept = (token < V) & (ordered(score) >= bound) & (shifted >= _number(record, _LIST_FLOOR))
    count = tl.sum(kept.to(tl.int32), 0)
    if count > 0:
        place = tl.atomic_add(lengths + draw, count, sem="relaxed") + tl.cumsum(kept.to(tl.int32), 0) - 1
        noise = gumbel(tl.load(record.to(tl.pointer_type(tl.int64))), tl.load(record + _POSITION), token)
        noisy = ranking_key(shifted * _number(record, _SHARPNESS) + noise, token)
        tl.store(listed + place, ranking_key(score, token), kept)
        tl.store(listed + V + place, weight, kept)
        tl.store(listed + 2 * V + place, tl.where(shifted >= _number(record, _FLOOR), noisy, LEAST_KEY), kept)


@triton.jit
def _choose(
    logits: tl.tensor,
    records: tl.tensor,
    summary: tl.tensor,
    listed: tl.tensor,
    lengths: tl.tensor,
    results: tl.tensor,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    BC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    draw, chunk = tl.program_id(0), tl.arange(0, BC)
    record, result, length = records + draw * _RECORD_WORDS, results + draw * _RESULT_WORDS, tl.load(lengths + draw)
    logits, summary, listed = logits + draw * V, summary + draw * 4 * CHUNKS + chunk, listed + draw * 3 * V
    raw_bests = tl.load(summary, chunk < CHUNKS, LEAST_KEY)
    if tl.max(raw_bests, 0) == GREATEST_KEY:
        tl.store(result, -1)
        return

    top_k, share = tl.load(record + _TOP_K), tl.load(record + _SHARE).to(tl.int64)
    cut, best = tl.full((), LEAST_KEY, tl.int64), tl.max(tl.load(summary + CHUNKS, chunk < CHUNKS, LEAST_KEY), 0)
    if top_k < length:
        cut = bisect(listed, None, length, cut, best, top_k, BLOCK)
    if (share < WHOLE_SHARE) & (length > 1):
        total = tl.sum(tl.load(summary + 3 * CHUNKS, chunk < CHUNKS, 0), 0)
        if top_k < V:
            total = survey(listed, listed + V, length, cut, BLOCK)[0]
        target = (total >> SHARE_BITS) * share + (total % WHOLE_SHARE * share >> SHARE_BITS)
        cut = bisect(listed, listed + V, length, cut, best, target, BLOCK)
    winners = tl.full((BLOCK,), LEAST_KEY, tl.int64)
    for first in range(0, length, BLOCK):
        index = first + tl.arange(0, BLOCK)
        keys, noisy = (
            tl.load(listed + index, index < length, 0),
            tl.load(listed + 2 * V + index, index < length, LEAST_KEY),
        )
        winners = tl.where(keys >= cut, tl.maximum(winners, noisy), winners)

    top = key_value(tl.max(raw_bests, 0))
    log_total = log(unfixed(tl.sum(tl.load(summary + 2 * CHUNKS, chunk < CHUNKS, 0), 0)))
    _report(result, key_index(tl.max(winners, 0)), logits, top, log_total)
    for rank in range(tl.load(record + _ALTERNATIVES)):
        key = tl.max(raw_bests, 0)
        _report(result + 2 + 2 * rank, key_index(key), logits, top, log_total)
        token = key_index(key) // CHUNK * CHUNK + tl.arange(0, CHUNK)
        rivals = ranking_key(tl.load(logits + token, token < V, 0.0), token)
        raw_bests = tl.where(
            raw_bests == key, tl.max(tl.where((token < V) & (rivals < key), rivals, LEAST_KEY), 0), raw_bests
        )


@triton.jit
def _report(pair: tl.tensor, token: tl.tensor, logits: tl.tensor, top: tl.tensor, log_total: tl.tensor) -> None:
    tl.store(pair, token)
    tl.store(pair + 1, as_bits(tl.load(logits + token) - top - log_total + 0.0))
