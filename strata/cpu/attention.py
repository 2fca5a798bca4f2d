"""Paged attention on an integer KV cache, in the order of sums that docs/arithmetic.md sets down."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, const, cos_sin, exp2, f32, normalize, quantize, rounded, two_to
from strata.cpu.products import Scratch
from strata.cpu.window import first_segment, slide
from strata.cpu.workers import Workers
from strata.numerics import PARTITION, SEGMENT
from strata.ops import Attention, Span

_BLOCK_SCORES = 1 << 17  # scores in one thread's task
_BLOCK_CODES = 1 << 20  # of keys in one thread's task. Fewer would not repay handing it over
_RUN = 16 * PARTITION  # segments taken at once, which bounds a task's memory


class Partial(NamedTuple):
    """Some keys' part in a softmax.

    top   [..., 1]
    sums  [..., padded + 1]  the weighted values and then the sum of the weights, both divided by 2**top
    """

    top: Array
    sums: Array


def split_bytes(codes: Array) -> Array:
    """int8 [2, ...]: high and low bytes, with codes = 256 * high + low."""
    whole = codes.astype(np.int16)
    return np.stack([whole + 128 >> 8, whole]).astype(np.int8)


def join_bytes(planes: Array) -> Array:
    """The inverse of `split_bytes`. One plane is int8 codes."""
    if len(planes) == 1:
        return np.asarray(planes[0])
    whole = np.multiply(planes[0], 256, dtype=np.int16)
    whole += planes[1]
    return np.asarray(whole)


def kv_views(state: Mapping[str, Array]) -> tuple[Array, Array]:
    """codes [pages, 2, kv_heads, bytes, SEGMENT, padded] and scales [pages, 2, kv_heads, SEGMENT], keys first."""
    pages, _, *entry = state["codes"].shape
    return state["codes"].reshape(pages, 2, -1, *entry), state["scales"].reshape(pages, 2, -1, SEGMENT)


def store_kv(
    qkv: Array, attention: Attention, state: Mapping[str, Array], spans: Sequence[Span]
) -> tuple[Array, Mapping[str, Array], list[Array]]:
    """Cache each row's key and value. Returns the queries, the pages that they see, and each span's page table."""
    queries, pairs = _prepare(qkv, attention, rope_positions(spans, attention))
    is_int8 = state["codes"].shape[-2 if attention.window else -3] == 1
    codes, scales = quantize(pairs, numerics.NARROW if is_int8 else numerics.WIDE)
    planes = codes[None] if is_int8 else split_bytes(codes)
    entries = {"codes": planes.transpose(1, 2, 0, 3), "scales": scales[..., 0]}
    if attention.window:
        return queries, *slide(entries, state, spans, attention.window)
    pages = np.concatenate([span.pages[np.arange(span.start, span.stop) // SEGMENT] for span in spans])
    tokens = _positions(spans) % SEGMENT
    state["codes"][pages, :, :, tokens] = entries["codes"]
    state["scales"][pages, :, tokens] = entries["scales"]
    return queries, state, [span.pages for span in spans]


def attend(
    qkv: Array,
    attention: Attention,
    state: Mapping[str, Array],
    spans: Sequence[Span],
    workers: Workers,
    selected: Sequence[Array] | None = None,
) -> Array:
    """f32 [rows, heads * width] from the queries, keys and values in qkv, whose rows are the spans' tokens.

    With `selected`, a row attends only to the positions listed for it, which are cut into segments by rank.
    """
    queries, pages, tables = store_kv(qkv, attention, state, spans)
    codes, scales = kv_views(pages)
    positions, window = _positions(spans), attention.window
    query_codes, query_scales = quantize(queries, numerics.WIDE)
    query_scales *= const(attention.score_scale)
    out = np.empty(queries.shape, f32)

    def work(task: tuple[slice, slice, Array]) -> None:
        rows, heads, table = task
        reach = positions[rows] if selected is None else np.array([len(selected[rows.start]) - 1])
        segments, partitions = int(reach[-1]) // SEGMENT + 1, []
        for first in range(first_segment(int(reach[0]), window), segments, _RUN):
            last = min(first + _RUN, segments)
            ranks = np.arange(first * SEGMENT, last * SEGMENT).reshape(-1, SEGMENT)
            if selected is None:
                cached = codes[table[first:last], :, heads], scales[table[first:last], :, heads]
            else:
                page, token = np.divmod(selected[rows.start].take(ranks, mode="clip"), SEGMENT)
                gathered = codes[table[page], :, heads, :, token], scales[table[page], :, heads, token]
                cached = np.moveaxis(gathered[0], 1, 4), np.moveaxis(gathered[1], 1, 3)
            distances = reach[:, None] - ranks[:, None]
            hidden = (distances < 0) | (distances >= window) if window else distances < 0
            parts = _segments(query_codes[rows, heads], query_scales[rows, heads], hidden, *cached, workers.scratch())
            partitions.append(_fold(parts, PARTITION))
        joined = partitions[0] if len(partitions) == 1 else Partial(*map(np.concatenate, zip(*partitions, strict=True)))
        result = out[rows, heads].swapaxes(0, 1)
        top, sums = (field.reshape(*result.shape[:-1], -1) for field in _fold(joined, len(joined.top)))
        weight = sums[..., -1:]
        if attention.sinks is not None:
            sinks = attention.sinks.reshape(attention.kv_heads, 1, -1, 1)[heads]
            weight = weight + exp2(sinks * const(numerics.LOG2_E) - top)
        np.add(sums[..., :-1] / weight, const(0.0), result)

    workers.map(work, _tasks(attention, spans, tables))
    return np.asarray(out[..., : attention.width].reshape(len(qkv), -1))


def rope_positions(spans: Sequence[Span], attention: Attention, back: int = 0) -> Array:
    """By which RoPE turns each row, or the token `back` places before it: [rows], or [rows, pairs] after an image."""
    if not attention.sections or all(span.rope_deltas is None for span in spans):
        return _positions(spans) - back
    triples = []
    for span in spans:
        indices = np.arange(span.start, span.stop) - back
        deltas = np.zeros((1, 3), np.int32) if span.rope_deltas is None else span.rope_deltas
        triples.append(indices[:, None] + deltas.take(indices, axis=0, mode="clip"))
    return np.concatenate(triples)[:, attention.axes]


def rotate(x: Array, positions: Array, attention: Attention) -> Array:
    """RoPE of x [rows, heads, width], in place. Returns x."""
    count = len(attention.rates)
    rates = attention.rates.tobytes()
    cos, sin = _turns(positions.astype(np.int64).tobytes(), len(positions), rates, attention.magnitude)
    halves = np.s_[: 2 * count : 2, 1 : 2 * count : 2] if attention.interleaved else np.s_[:count, count : 2 * count]
    a, b = x[..., halves[0]], x[..., halves[1]]
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    return x


@lru_cache(maxsize=4)
def _turns(positions: bytes, rows: int, rates: bytes, magnitude: float) -> tuple[Array, Array]:
    """Cosines and sines [rows, 1, pairs], from int64 arrays. They are cached, since a step's layers share them."""
    cos, sin = cos_sin(np.frombuffer(positions, np.int64).reshape(rows, -1), np.frombuffer(rates, np.int64))
    return cos[:, None] * f32(magnitude), sin[:, None] * f32(magnitude)


def _positions(spans: Sequence[Span]) -> Array:
    return np.concatenate([np.arange(span.start, span.stop) for span in spans])


def _tasks(attention: Attention, spans: Sequence[Span], tables: Sequence[Array]) -> list[tuple[slice, slice, Array]]:
    """Blocks of one span's rows and of KV heads, each with the span's page table."""
    tasks, row = [], 0
    for span, table in zip(spans, tables, strict=True):
        keys = min(span.stop, attention.window + PARTITION * SEGMENT) if attention.window else span.stop
        scores = keys * (attention.heads // attention.kv_heads)
        rows = 1 if attention.indexer else min(max(_BLOCK_SCORES // scores, 8), len(span.tokens))
        heads = max(min(_BLOCK_SCORES // (scores * rows), _BLOCK_CODES // (keys * attention.width)), 1)
        end = row + len(span.tokens)
        for first in range(row, end, rows):
            block = slice(first, min(first + rows, end))
            tasks += [(block, slice(head, head + heads), table) for head in range(0, attention.kv_heads, heads)]
        row = end
    return tasks[::-1]


def _prepare(qkv: Array, attention: Attention, positions: Array) -> tuple[Array, Array]:
    """Queries [rows, kv_heads, their heads, padded], and keys followed by values [rows, 2 * kv_heads, padded]."""
    rows, heads, kv_heads = len(qkv), attention.heads, attention.kv_heads
    x = np.zeros((rows, heads + 2 * kv_heads, attention.padded_width), f32)
    stored = qkv.reshape(rows, -1, attention.width)
    if attention.gated:
        stored = np.delete(stored, np.s_[1 : 2 * heads : 2], axis=1)
    if attention.keys_as_values:
        stored = np.concatenate([stored, stored[:, heads:]], axis=1)
    x[..., : attention.width] = stored
    rotated = x[:, : heads + kv_heads]
    if attention.norm_weight is not None:
        weight = attention.norm_weight.repeat((heads, kv_heads), axis=0)
        rotated[..., : attention.width] = normalize(rotated[..., : attention.width], weight, attention.epsilon)
    if attention.value_norm:
        values = x[:, heads + kv_heads :, : attention.width]
        values[...] = normalize(values, np.ones(1, f32), attention.epsilon)

    rotated[...] = _hadamard(rotate(rotated, positions, attention))
    return x[:, :heads].reshape(rows, kv_heads, -1, x.shape[-1]), x[:, heads:]


def _hadamard(x: Array) -> Array:
    """Butterflies (a + b, a - b) at distances 1, 2, 4, ... They spread an outlier over the whole head."""
    shape, values = x.shape, x.reshape(-1)
    for _ in range(shape[-1].bit_length() - 1):  # moving sums and differences apart brings the next pairs together
        a, b, halves = values[::2], values[1::2], np.empty((2, len(values) // 2), f32)
        np.add(a, b, halves[0])
        np.subtract(a, b, halves[1])
        values = halves.reshape(-1)
    return values.reshape(shape[-1], -1).T.reshape(shape)  # the moves have made the last axis the first


def _segments(
    queries: Array, query_scales: Array, hidden: Array, codes: Array, scales: Array, scratch: Scratch
) -> Partial:
    """queries [rows, kv_heads, group, padded] over codes [segments, 2, kv_heads, bytes, SEGMENT, padded].

    `hidden` is [segments, rows, SEGMENT]. The result's fields are [segments, kv_heads, rows * group, ...].
    """
    rows, kv_heads, group, padded = queries.shape
    queries, query_scales = (x.swapaxes(0, 1).reshape(kv_heads, rows * group, -1) for x in (queries, query_scales))
    hidden = hidden.repeat(group, axis=1)[:, None]

    scores = _exact_products(queries[None], codes[:, 0], scratch, transposed=True)
    scores *= scales[:, 0, :, None]
    scores *= query_scales
    np.copyto(scores, const(-np.inf), where=hidden)
    top = np.ceil(np.maximum.reduce(scores, axis=-1, keepdims=True, initial=numerics.NO_SCORE))
    scores -= top
    weights = exp2(scores)

    sums = np.empty((*top.shape[:-1], padded + 1), f32)
    one = 2.0**numerics.TERM_BITS
    weight = np.add.reduce(rounded(weights * const(one)), axis=-1, dtype=np.int32)
    np.multiply(weight.astype(f32), const(1 / one), sums[..., -1])
    weights *= scales[:, 1, :, None]
    np.copyto(weights, const(0.0), where=hidden)
    shares, unit = quantize(weights, numerics.WIDE)
    np.multiply(_exact_products(shares, codes[:, 1], scratch, transposed=False), unit, sums[..., :-1])
    return Partial(top, sums)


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
