"""Proposing a draft and verifying one, on the sampler's list of tokens. cpu/speculation.py has the rules.

A distribution's total is an integer sum, and a winner is a maximum of distinct keys, so the list's order cannot show.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.arithmetic import as_bits, as_float, exp, fixed, key_index, key_value, log, ranking_key
from strata.kernels.constants import LEAST_KEY, LEAST_SHARE, MAX_DRAFT_TOP_K, PURPOSE_ACCEPT, PURPOSE_RESIDUAL
from strata.kernels.launch import launch
from strata.kernels.pdl import wait_for_inputs
from strata.kernels.sampling.noise import gumbel, uniform
from strata.kernels.sampling.records import (
    ACCEPTED,
    CONFIDENCE,
    DRAFT,
    DRAFT_IDS,
    EDITS,
    INVERSE_TEMPERATURE,
    LISTS_AT,
    LOG_TOTAL,
    PAIR_COUNT,
    PAIRS,
    POSITION,
    RECORD_WORDS,
    RESULT_WORDS,
    TOP,
    TOP_K,
    load_float,
    seed_of,
    store_float,
)

_BLOCK = tl.constexpr(8 * numerics.MAX_DRAFT_TOP_K)


class Samples(NamedTuple):
    """The sampler's inputs, its working arrays and its results."""

    logits: Tensor  # f32 [rows, vocabulary]
    records: Tensor  # int32 [rows, RECORD_WORDS]
    lists: Tensor  # int32: the words that the records point into
    scores: Tensor  # f32 [rows, vocabulary]: the logits after bias, penalties and the mask
    summary: Tensor  # int64 [rows, 5, chunks]: a chunk's best logit and score, their softmax sums, and its winner
    listed: Tensor  # int64 [rows, 3, vocabulary]: ranking keys, weights, and noisy keys (LEAST_KEY where min-p cuts)
    lengths: Tensor  # int32 [rows], of `listed`
    cuts: Tensor  # int64 [rows, 2]: the least key that top-k and top-p keep, and the best key
    results: Tensor  # int32 [rows, RESULT_WORDS]


def propose(samples: Samples, tokens: Tensor) -> None:
    """Add to each result the distribution that it was sampled from, and put its token in int32 `tokens` [rows]."""
    launch(_propose, (len(samples.records),), samples, tokens, V=samples.logits.shape[1])


def verify(samples: Samples) -> None:
    """Mark each result whose draft is accepted. Given a draft distribution, rejection sampling picks its token."""
    launch(_verify, (len(samples.records),), samples, V=samples.logits.shape[1])


@triton.jit
def _survivors(samples: tl.tuple, record: tl.tensor, first: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """A block of the list: its tokens, their integer weights after temperature, and which of them survive the cuts."""
    row, index = tl.program_id(0), first + tl.arange(0, _BLOCK)
    listed, inside = samples.listed + row.to(tl.int64) * 3 * V, index < tl.load(samples.lengths + row)
    keys = tl.load(listed + index, inside, 0)
    kept = (keys >= tl.load(samples.cuts + 2 * row)) & (tl.load(listed + 2 * V + index, inside, LEAST_KEY) != LEAST_KEY)
    shifted = tl.where(kept, key_value(keys) - key_value(tl.load(samples.cuts + 2 * row + 1)), 0.0)
    return key_index(keys), tl.where(kept, fixed(exp(shifted * load_float(record, INVERSE_TEMPERATURE))), 0), kept


@triton.jit
def _total(samples: tl.tuple, record: tl.tensor, V: tl.constexpr) -> tl.tensor:
    weights = tl.zeros((_BLOCK,), tl.int64)
    for first in range(0, tl.load(samples.lengths + tl.program_id(0)), _BLOCK):
        weights += _survivors(samples, record, first, V)[1]
    return tl.sum(weights, 0).to(tl.float32)


@triton.jit
def _propose(samples: tl.tuple, tokens: tl.tensor, V: tl.constexpr, PDL: tl.constexpr) -> None:
    wait_for_inputs(PDL)
    row = tl.program_id(0)
    record, result = samples.records + row * RECORD_WORDS, samples.results + row * RESULT_WORDS
    tl.store(tokens + row, tl.maximum(tl.load(result), 0))
    if tl.load(result) < 0:
        return
    total, count, likeliest = _total(samples, record, V), tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    for first in range(0, tl.load(samples.lengths + row), _BLOCK):
        listed, weights, kept = _survivors(samples, record, first, V)
        probabilities = tl.div_rn(weights.to(tl.float32), total)
        pair = result + PAIRS + 2 * (count + tl.cumsum(kept.to(tl.int32), 0) - 1)
        tl.store(pair, listed, kept)
        tl.store(pair + 1, as_bits(probabilities), kept)
        count, likeliest = count + tl.sum(kept.to(tl.int32), 0), tl.maximum(likeliest, tl.max(probabilities, 0))
    tl.store(result + PAIR_COUNT, count)
    greedy = tl.load(record + TOP_K) == 1
    store_float(result + CONFIDENCE, tl.where(greedy, exp(load_float(result, 1)), likeliest))


@triton.jit
def _verify(samples: tl.tuple, V: tl.constexpr, PDL: tl.constexpr) -> None:
    wait_for_inputs(PDL)
    row = tl.program_id(0)
    record, result = samples.records + row * RECORD_WORDS, samples.results + row * RESULT_WORDS
    token, draft, q_count = tl.load(result), tl.load(record + DRAFT), tl.load(record + DRAFT_IDS)
    if (q_count > 0) & (token >= 0):
        seed, position, total = seed_of(record), tl.load(record + POSITION), _total(samples, record, V)
        index = tl.arange(0, MAX_DRAFT_TOP_K)
        lists = samples.lists + tl.load(record + LISTS_AT) + 3 * tl.load(record + EDITS)
        q_ids = tl.load(lists + index, index < q_count, -1)
        q_bits = tl.load(lists + q_count + index, index < q_count, 0)
        draft_p, winners = tl.zeros((_BLOCK,), tl.float32), tl.full((_BLOCK,), LEAST_KEY, tl.int64)
        for first in range(0, tl.load(samples.lengths + row), _BLOCK):
            listed, weights, kept = _survivors(samples, record, first, V)
            p = tl.div_rn(weights.to(tl.float32), total)
            left = p - as_float(tl.sum(tl.where(listed[:, None] == q_ids[None, :], q_bits[None, :], 0), 1))
            noisy = log(tl.maximum(left, LEAST_SHARE)) + gumbel(seed, position, listed, PURPOSE_RESIDUAL)
            winners = tl.where(left > LEAST_SHARE, tl.maximum(winners, ranking_key(noisy, listed)), winners)
            draft_p = tl.where(kept & (listed == draft), p, draft_p)
        winner, q = tl.max(winners, 0), as_float(tl.sum(tl.where(q_ids == draft, q_bits, 0), 0))
        token = tl.where(winner == LEAST_KEY, token, key_index(winner))
        token = tl.where(uniform(seed, position, PURPOSE_ACCEPT) * q < tl.max(draft_p, 0), draft, token)
        logit = tl.load(samples.logits + row.to(tl.int64) * V + token)
        tl.debug_barrier()
        tl.store(result, token)
        store_float(result + 1, logit - load_float(result, TOP) - load_float(result, LOG_TOTAL) + 0.0)
    tl.store(result + ACCEPTED, ((token == draft) & (token >= 0)).to(tl.int32))
