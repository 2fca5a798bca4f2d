"""Offering a draft and judging one, on the list of tokens that the sampler leaves. cpu/speculation.py has the rules.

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
    EDITS,
    INVERSE_TEMPERATURE,
    LISTS_AT,
    LOG_TOTAL,
    OFFERED,
    OFFERS,
    PAIRS,
    POSITION,
    RECORD_WORDS,
    RESULT_WORDS,
    TOP,
    TOP_K,
    number,
    seed_of,
)

_BLOCK = 8 * numerics.MAX_DRAFT_TOP_K


class Samples(NamedTuple):
    """What the sampler leaves of each draw.

    results  int32 [draws, RESULT_WORDS]
    listed   int64 [draws, 3, vocabulary]  ranking keys, weights, and noisy keys (LEAST_KEY where min-p cuts)
    lengths  int32 [draws]                 of the lists
    cuts     int64 [draws, 2]              the least key that top-k and top-p keep, and the best key
    """

    results: Tensor
    listed: Tensor
    lengths: Tensor
    cuts: Tensor


def propose(drawn: Samples, records: Tensor, tokens: Tensor) -> None:
    """Add to each result the distribution that it was drawn from, and put its token in int32 `tokens` [draws]."""
    launch(_propose, (len(records),), drawn, records, tokens, V=drawn.listed.shape[2], BLOCK=_BLOCK)


def verify(drawn: Samples, logits: Tensor, records: Tensor, lists: Tensor) -> None:
    """Mark each result whose draft is kept. Where there is an offer, its rule first replaces the result's token."""
    launch(_verify, (len(records),), drawn, logits, records, lists, V=logits.shape[1], BLOCK=_BLOCK)


@triton.jit
def _survivors(drawn: tl.tuple, record: tl.tensor, first: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """A block of the list: its tokens, their integer weights after temperature, and which of them the chain keeps."""
    draw, index = tl.program_id(0), first + tl.arange(0, BLOCK)
    listed, inside = drawn.listed + draw.to(tl.int64) * 3 * V, index < tl.load(drawn.lengths + draw)
    keys = tl.load(listed + index, inside, 0)
    kept = (keys >= tl.load(drawn.cuts + 2 * draw)) & (tl.load(listed + 2 * V + index, inside, LEAST_KEY) != LEAST_KEY)
    shifted = tl.where(kept, key_value(keys) - key_value(tl.load(drawn.cuts + 2 * draw + 1)), 0.0)
    return key_index(keys), tl.where(kept, fixed(exp(shifted * number(record, INVERSE_TEMPERATURE))), 0), kept


@triton.jit
def _total(drawn: tl.tuple, record: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    weights = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, tl.load(drawn.lengths + tl.program_id(0)), BLOCK):
        weights += _survivors(drawn, record, first, V, BLOCK)[1]
    return tl.sum(weights, 0).to(tl.float32)


@triton.jit
def _propose(
    drawn: tl.tuple, records: tl.tensor, tokens: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    wait_for_inputs(PDL)
    draw = tl.program_id(0)
    record, result = records + draw * RECORD_WORDS, drawn.results + draw * RESULT_WORDS
    tl.store(tokens + draw, tl.maximum(tl.load(result), 0))
    if tl.load(result) < 0:
        return
    total, count, likeliest = _total(drawn, record, V, BLOCK), tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    for first in range(0, tl.load(drawn.lengths + draw), BLOCK):
        listed, weights, kept = _survivors(drawn, record, first, V, BLOCK)
        probabilities = tl.div_rn(weights.to(tl.float32), total)
        pair = result + PAIRS + 2 * (count + tl.cumsum(kept.to(tl.int32), 0) - 1)
        tl.store(pair, listed, kept)
        tl.store(pair + 1, as_bits(probabilities), kept)
        count, likeliest = count + tl.sum(kept.to(tl.int32), 0), tl.maximum(likeliest, tl.max(probabilities, 0))
    tl.store(result + OFFERED, count)
    tl.store(result + CONFIDENCE, as_bits(tl.where(tl.load(record + TOP_K) == 1, exp(number(result, 1)), likeliest)))


@triton.jit
def _verify(
    drawn: tl.tuple,
    logits: tl.tensor,
    records: tl.tensor,
    lists: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    draw = tl.program_id(0)
    record, result = records + draw * RECORD_WORDS, drawn.results + draw * RESULT_WORDS
    token, draft, offers = tl.load(result), tl.load(record + DRAFT), tl.load(record + OFFERS)
    if (offers > 0) & (token >= 0):
        seed, position, total = seed_of(record), tl.load(record + POSITION), _total(drawn, record, V, BLOCK)
        offer, lists = tl.arange(0, MAX_DRAFT_TOP_K), lists + tl.load(record + LISTS_AT) + 3 * tl.load(record + EDITS)
        offered, probabilities = (
            tl.load(lists + offer, offer < offers, -1),
            tl.load(lists + offers + offer, offer < offers, 0),
        )
        own, winners = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), LEAST_KEY, tl.int64)
        for first in range(0, tl.load(drawn.lengths + draw), BLOCK):
            listed, weights, kept = _survivors(drawn, record, first, V, BLOCK)
            p = tl.div_rn(weights.to(tl.float32), total)
            left = p - as_float(tl.sum(tl.where(listed[:, None] == offered[None, :], probabilities[None, :], 0), 1))
            noisy = log(tl.maximum(left, LEAST_SHARE)) + gumbel(seed, position, listed, PURPOSE_RESIDUAL)
            winners = tl.where(left > LEAST_SHARE, tl.maximum(winners, ranking_key(noisy, listed)), winners)
            own = tl.where(kept & (listed == draft), p, own)
        winner, q = tl.max(winners, 0), as_float(tl.sum(tl.where(offered == draft, probabilities, 0), 0))
        token = tl.where(winner == LEAST_KEY, token, key_index(winner))
        token = tl.where(uniform(seed, position, PURPOSE_ACCEPT) * q < tl.max(own, 0), draft, token)
        logit = tl.load(logits + draw.to(tl.int64) * V + token)
        tl.debug_barrier()
        tl.store(result, token)
        tl.store(result + 1, as_bits(logit - number(result, TOP) - number(result, LOG_TOTAL) + 0.0))
    tl.store(result + ACCEPTED, ((token == draft) & (token >= 0)).to(tl.int32))
