"""Queries over cached keys and values, segment by segment, in the order of sums that docs/arithmetic.md sets down.

Helper processes import this module, so it imports little.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, const, exp2, f32, join_bytes, quantize, two_to
from strata.cpu.products import Scratch
from strata.numerics import PARTITION, SEGMENT

_RUN = 16 * PARTITION  # segments taken at once, which bounds a task's memory


class Partial(NamedTuple):
    """Some keys' part in a softmax.

    top   [..., 1]
    sums  [..., padded + 1]  the weighted values and then the sum of the weights, both divided by 2**top
    """

    top: Array
    sums: Array


Block = tuple[int, int, int, int, int, list[int] | Array, Array | None]
"""A task: the first and the end of some rows of one span, the same of some KV heads, the first row's position, the
span's page table, and any positions that its one row is limited to. Those are cut into segments by rank."""


def first_segment(position: int, window: int | None) -> int:
    """The first segment of the first partition in which a position sees a key."""
    if not window:
        return 0
    return max(position - window + 1, 0) // (PARTITION * SEGMENT) * PARTITION


def attend_block(arrays: Sequence[Array], window: int | None, scratch: Scratch, block: Block) -> None:
    """Fill in a block of `out`. The arrays are:

    queries       [rows, kv_heads, group, padded]  whole numbers
    query_scales  [rows, kv_heads, group, 1]
    codes         [pages, 2, kv_heads, bytes, SEGMENT, padded]  keys first
    scales        [pages, 2, kv_heads, SEGMENT]
    out           [rows, kv_heads, group, padded + 2]  a Partial's sums and then its top
    """
    all_queries, all_query_scales, codes, scales, out = arrays
    start, stop, first_head, end_head, position, table, selected = block
    rows, heads, group = stop - start, slice(first_head, end_head), out.shape[2]
    shape = (end_head - first_head, rows * group, -1)
    queries = all_queries[start:stop, heads].swapaxes(0, 1).reshape(shape)
    query_scales = all_query_scales[start:stop, heads].swapaxes(0, 1).reshape(shape)
    if selected is not None:
        position = len(selected) - 1

    segments, partitions = (position + rows - 1) // SEGMENT + 1, []
    for first in range(first_segment(position, window), segments, _RUN):
        last = min(first + _RUN, segments)
        if selected is None:
            pages = _as_index(table[first:last])
            cached = codes[pages, :, heads], scales[pages, :, heads]
        else:
            ranks = np.arange(first * SEGMENT, last * SEGMENT).reshape(-1, SEGMENT)
            page, token = np.divmod(selected.take(ranks, mode="clip"), SEGMENT)
            pages = np.asarray(table)[page]
            cached = (
                np.moveaxis(codes[pages, :, heads, :, token], 1, 4),
                np.moveaxis(scales[pages, :, heads, token], 1, 3),
            )
        hidden = _hidden(position - first * SEGMENT, rows, group, last - first, window)
        partitions.append(_fold(_segments(queries, query_scales, hidden, *cached, scratch), PARTITION))
    joined = partitions[0] if len(partitions) == 1 else Partial(*map(np.concatenate, zip(*partitions, strict=True)))
    whole = _fold(joined, len(joined.top))
    result = np.concatenate([whole.sums, whole.top], axis=-1)
    out[start:stop, heads] = result.reshape(-1, rows, *out.shape[2:]).swapaxes(0, 1)


def _as_index(pages: list[int] | Array) -> slice | Array:
    """A slice if the pages are consecutive, which saves a copy of them."""
    listed = list(pages)
    run = range(listed[0], listed[0] + len(listed))
    return slice(run.start, run.stop) if listed == list(run) else np.array(listed)


@lru_cache(maxsize=16)
def _hidden(position: int, rows: int, group: int, segments: int, window: int | None) -> Array:
    """bool [segments, 1, rows * group, SEGMENT]: the keys that rows from this position on don't see."""
    keys = np.arange(segments * SEGMENT).reshape(-1, 1, 1, SEGMENT)
    distances = np.arange(position, position + rows)[:, None] - keys
    hidden = (distances < 0) | (distances >= window) if window else distances < 0
    return np.asarray(hidden.repeat(group, axis=2))


def _segments(
    queries: Array, query_scales: Array, hidden: Array, codes: Array, scales: Array, scratch: Scratch
) -> Partial:
    """queries [kv_heads, n, padded] over each segment. The result's fields are [segments, kv_heads, n, ...]."""
    scores = _exact_products(queries[None], codes[:, 0], scratch, transposed=True)
    scores *= scales[:, 0, :, None]
    scores *= query_scales
    np.copyto(scores, const(-np.inf), where=hidden)
    top = np.ceil(np.maximum.reduce(scores, axis=-1, keepdims=True, initial=numerics.NO_SCORE))
    scores -= top
    weights = exp2(scores)

    rounder = const(numerics.ROUNDER / 2**numerics.TERM_BITS)  # leaves a count of 2**-TERM_BITS in the low bits
    terms = (weights + rounder).view(np.int32)
    terms -= rounder.view(np.int32)
    weight = np.add.reduce(terms, axis=-1, dtype=np.int32, keepdims=True).astype(f32)
    weight *= const(2.0**-numerics.TERM_BITS)

    weights *= scales[:, 1, :, None]
    np.copyto(weights, const(0.0), where=hidden)
    shares, unit = quantize(weights, numerics.WIDE)
    values = _exact_products(shares, codes[:, 1], scratch, transposed=False)
    values *= unit
    return Partial(top, np.concatenate([values, weight], axis=-1))


def _exact_products(x: Array, planes: Array, scratch: Scratch, *, transposed: bool) -> Array:
    """Whole numbers x [segments or 1, kv_heads, rows, n] times each segment's codes, rounded once to f32."""
    segments, kv_heads, _, tokens, padded = planes.shape
    x, stride = x.astype(np.float64), max(scratch.weights // (2 * kv_heads * tokens * padded), 1)
    out = np.empty((segments, kv_heads, x.shape[2], tokens if transposed else padded))
    for first in range(0, segments, stride):
        block = slice(first, first + stride)
        codes = join_bytes(planes[block].transpose(2, 0, 1, 3, 4))
        floats = scratch.array("weights", codes.shape, np.float64)
        floats[...] = codes
        np.matmul(x if len(x) == 1 else x[block], floats.mT if transposed else floats, out[block])
    return out.astype(f32)


def _fold(parts: Partial, run: int) -> Partial:
    """Merge each `run` neighbours along the first axis, from left to right. This overwrites the parts."""
    count, *shape = parts.top.shape
    if count == 1:
        return parts
    runs = -(-count // run)
    own = np.full((runs, run, *shape), numerics.NO_SCORE, f32)
    own.reshape(-1, *shape)[:count] = parts.top
    tops = np.maximum.accumulate(own, axis=1)  # of the total, once a part has joined it
    lowered = np.array([tops[:, :-1], own[:, 1:]]) - tops[:, 1:]
    left, right = two_to(np.maximum(lowered, const(-127.0)).astype(np.int32))
    totals = parts.sums[::run]
    for index in range(1, min(run, count)):
        joining = parts.sums[index::run]
        total = totals[: len(joining)]
        total *= left[: len(joining), index - 1]
        joining *= right[: len(joining), index - 1]
        total += joining
    return Partial(tops[:, -1], totals)
