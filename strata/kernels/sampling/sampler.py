"""The sampler, in three kernels and with no sort.

1. `_edit` applies bias, penalties and the mask, and finds the best of each chunk of the vocabulary.
2. `_shortlist` sums the softmax, and lists the tokens that could survive the cuts, each with its noise.
3. `_choose` bisects that list for the top-k and top-p cuts, and takes the best noisy score above them.

Tokens are ranked by distinct integer keys and all sums are integers, so the order of the list cannot show.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.arithmetic import as_float, exp, fixed, key_index, key_value, log, ordered, ranking_key, unfixed
from strata.kernels.constants import GREATEST_KEY, INFINITY, LEAST_KEY, LOGIT_LIMIT, SHARE_BITS, WHOLE_SHARE
from strata.kernels.launch import cdiv, launch, warps_for
from strata.kernels.pdl import wait_for_inputs
from strata.kernels.sampling.noise import gumbel
from strata.kernels.sampling.ranking import bisect, scan_cut
from strata.kernels.sampling.records import (
    ALTERNATIVES,
    DRAFT_IDS,
    EDITS,
    FREQUENCY,
    INVERSE_TEMPERATURE,
    LIST_CUTOFF,
    LISTS_AT,
    LOG_MIN_P,
    LOG_TOTAL,
    MASKED,
    PAIRS,
    POSITION,
    PRESENCE,
    PURPOSE,
    RECORD_WORDS,
    REPEAT,
    RESULT_WORDS,
    TOP,
    TOP_K,
    TOP_P,
    load_float,
    seed_of,
    store_float,
)
from strata.kernels.sampling.speculation import Samples

_MAX_CHUNKS = 128
_BLOCK = tl.constexpr(1024)


def sample(logits: Tensor, records: Tensor, lists: Tensor) -> Samples:
    rows, vocabulary = logits.shape
    chunk = max(numerics.power_of_two(cdiv(vocabulary, _MAX_CHUNKS)), 128)
    chunks = cdiv(vocabulary, chunk)
    scores, results = torch.empty_like(logits), records.new_empty((rows, RESULT_WORDS.value))
    summary = logits.new_empty((rows, 5, chunks), dtype=torch.int64)
    listed, lengths = summary.new_empty((rows, 3, vocabulary)), records.new_empty(rows)
    samples = Samples(logits, records, lists, scores, summary, listed, lengths, summary.new_empty((rows, 2)), results)
    sizes = {"V": vocabulary, "CHUNK": chunk, "CHUNKS": chunks}
    width, warps = numerics.power_of_two(chunks), max(warps_for(chunk, 4), 4)
    launch(_edit, (chunks, rows), samples, **sizes, warps=warps)
    launch(_shortlist, (chunks, rows), samples, **sizes, BC=width, warps=warps)
    launch(_choose, (rows,), samples, **sizes, BC=width, warps=8)
    return samples


@triton.jit
def _edit(samples: tl.tuple, V: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, PDL: tl.constexpr) -> None:
    wait_for_inputs(PDL)
    chunk, row = tl.program_id(0), tl.program_id(1)
    record, token = samples.records + row * RECORD_WORDS, chunk * CHUNK + tl.arange(0, CHUNK)
    logits, scores = samples.logits + row * V, samples.scores + row * V
    summary = samples.summary + row * 5 * CHUNKS + chunk
    raw = tl.load(logits + token, token < V, 0.0)
    tl.store(scores + token, raw, token < V)
    tl.debug_barrier()

    count, edits = tl.load(record + EDITS), samples.lists + tl.load(record + LISTS_AT)
    for first in range(0, count, CHUNK):
        index = first + tl.arange(0, CHUNK)
        edited = tl.load(edits + index, index < count, V)
        mine = (edited // CHUNK == chunk) & (edited < V)
        biased = tl.load(logits + edited, mine, 0.0) + as_float(tl.load(edits + count + index, mine, 0))
        uses, repeat = tl.load(edits + 2 * count + index, mine, 0), load_float(record, REPEAT)
        damped = tl.where(biased > 0, tl.div_rn(biased, repeat), biased * repeat)
        penalty = uses.to(tl.float32) * load_float(record, FREQUENCY) + load_float(record, PRESENCE)
        tl.store(scores + edited, tl.where(uses > 0, damped - penalty, biased), mine)
    tl.debug_barrier()

    score = tl.load(scores + token, token < V, 0.0)
    if tl.load(record + MASKED) != 0:
        words = tl.load(edits + 3 * count + 2 * tl.load(record + DRAFT_IDS) + token // 32, token < V, 0)
        score = tl.where(words >> token % 32 & 1 != 0, score, -INFINITY)
        tl.debug_barrier()
        tl.store(scores + token, score, token < V)

    raw_keys = tl.where(tl.abs(raw) <= LOGIT_LIMIT, ranking_key(raw, token), GREATEST_KEY)
    score_keys = ranking_key(score, token)
    tl.store(summary, tl.max(tl.where(token < V, raw_keys, LEAST_KEY), 0))
    tl.store(summary + CHUNKS, tl.max(tl.where(token < V, score_keys, LEAST_KEY), 0))
    tl.store(samples.lengths + row, 0, chunk == 0)


@triton.jit
def _shortlist(
    samples: tl.tuple, V: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr
) -> None:
    wait_for_inputs(PDL)
    chunk, row = tl.program_id(0), tl.program_id(1)
    record, token, other = samples.records + row * RECORD_WORDS, chunk * CHUNK + tl.arange(0, CHUNK), tl.arange(0, BC)
    summary, listed = samples.summary + row * 5 * CHUNKS, samples.listed + row.to(tl.int64) * 3 * V
    top = key_value(tl.max(tl.load(summary + other, other < CHUNKS, LEAST_KEY), 0))
    bests = tl.load(summary + CHUNKS + other, other < CHUNKS, LEAST_KEY)
    raw = tl.load(samples.logits + row * V + token, token < V, -INFINITY)
    score = tl.load(samples.scores + row * V + token, token < V, -INFINITY)
    shifted = score - key_value(tl.max(bests, 0))
    weight = fixed(exp(shifted))
    tl.store(summary + 2 * CHUNKS + chunk, tl.sum(fixed(exp(raw - top)), 0))
    tl.store(summary + 3 * CHUNKS + chunk, tl.sum(weight, 0))

    # No token of the top k is below the k-th best of the chunks' bests.
    levels = (bests >> 32).to(tl.int32)
    ranks = tl.sum((levels[None, :] >= levels[:, None]).to(tl.int32), 1)
    bound = tl.max(tl.where(ranks >= tl.load(record + TOP_K), levels, -(2**31)), 0)
    kept = (token < V) & (ordered(score) >= bound) & (shifted >= load_float(record, LIST_CUTOFF))
    count = tl.sum(kept.to(tl.int32), 0)
    winner = tl.full((), LEAST_KEY, tl.int64)
    if count > 0:
        place = tl.atomic_add(samples.lengths + row, count, sem="relaxed") + tl.cumsum(kept.to(tl.int32), 0) - 1
        noise = gumbel(seed_of(record), tl.load(record + POSITION), token, tl.load(record + PURPOSE))
        noisy = ranking_key(shifted * load_float(record, INVERSE_TEMPERATURE) + noise, token)
        tl.store(listed + place, ranking_key(score, token), kept)
        tl.store(listed + V + place, weight, kept)
        noisy = tl.where(kept & (shifted >= load_float(record, LOG_MIN_P)), noisy, LEAST_KEY)
        tl.store(listed + 2 * V + place, noisy, kept)
        winner = tl.max(noisy, 0)
    tl.store(summary + 4 * CHUNKS + chunk, winner)


@triton.jit
def _choose(
    samples: tl.tuple, V: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr
) -> None:
    wait_for_inputs(PDL)
    row, chunk = tl.program_id(0), tl.arange(0, BC)
    record, result = samples.records + row * RECORD_WORDS, samples.results + row * RESULT_WORDS
    listed, length = samples.listed + row.to(tl.int64) * 3 * V, tl.load(samples.lengths + row)
    logits, summary = samples.logits + row * V, samples.summary + row * 5 * CHUNKS + chunk
    raw_bests = tl.load(summary, chunk < CHUNKS, LEAST_KEY)
    if tl.max(raw_bests, 0) == GREATEST_KEY:
        tl.store(result, -1)
        return

    top_k, top_p = tl.load(record + TOP_K), tl.load(record + TOP_P).to(tl.int64)
    cut, best = tl.full((), LEAST_KEY, tl.int64), tl.max(tl.load(summary + CHUNKS, chunk < CHUNKS, LEAST_KEY), 0)
    if top_k < length:
        cut = bisect(listed, None, length, cut, best, top_k, _BLOCK)
    if (top_p < WHOLE_SHARE) & (length > 1):
        total = tl.sum(tl.load(summary + 3 * CHUNKS, chunk < CHUNKS, 0), 0)
        if top_k < V:
            total = scan_cut(listed, listed + V, length, cut, _BLOCK)[0]
        target = (total >> SHARE_BITS) * top_p + (total % WHOLE_SHARE * top_p >> SHARE_BITS)
        cut = bisect(listed, listed + V, length, cut, best, target, _BLOCK)
    tl.store(samples.cuts + 2 * row, cut)
    tl.store(samples.cuts + 2 * row + 1, best)
    uncut = tl.max(tl.load(summary + 4 * CHUNKS, (chunk < CHUNKS) & (cut == LEAST_KEY), LEAST_KEY), 0)
    winners = tl.zeros((_BLOCK,), tl.int64) + uncut
    for first in range(0, tl.where(cut == LEAST_KEY, 0, length), _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        keys = tl.load(listed + index, index < length, 0)
        noisy = tl.load(listed + 2 * V + index, index < length, LEAST_KEY)
        winners = tl.where(keys >= cut, tl.maximum(winners, noisy), winners)

    top = key_value(tl.max(raw_bests, 0))
    log_total = log(unfixed(tl.sum(tl.load(summary + 2 * CHUNKS, chunk < CHUNKS, 0), 0)))
    _report(result, key_index(tl.max(winners, 0)), logits, top, log_total)
    store_float(result + TOP, top)
    store_float(result + LOG_TOTAL, log_total)
    for rank in range(tl.load(record + ALTERNATIVES)):
        key = tl.max(raw_bests, 0)
        _report(result + PAIRS + 2 * rank, key_index(key), logits, top, log_total)
        token = key_index(key) // CHUNK * CHUNK + tl.arange(0, CHUNK)
        rivals = ranking_key(tl.load(logits + token, token < V, 0.0), token)
        runner_up = tl.max(tl.where((token < V) & (rivals < key), rivals, LEAST_KEY), 0)
        raw_bests = tl.where(raw_bests == key, runner_up, raw_bests)


@triton.jit
def _report(pair: tl.tensor, token: tl.tensor, logits: tl.tensor, top: tl.tensor, log_total: tl.tensor) -> None:
    tl.store(pair, token)
    store_float(pair + 1, tl.load(logits + token) - top - log_total + 0.0)
