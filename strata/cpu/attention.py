"""Paged attention on an integer KV cache, in the order of sums that docs/arithmetic.md sets down."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, cos_sin, exp2, f32, normalize, quantize, rounded, two_to
from strata.cpu.window import first_segment, slide
from strata.cpu.workers import Workers
from strata.numerics import PARTITION, SEGMENT
from strata.ops import Attention, Span

_BLOCK_SCORES = 1 << 17  # scores in one thread's task
_RUN = 16 * PARTITION  # segments taken at once, which bounds a task's memory


class Partial(NamedTuple):
    """Some keys' part in a softmax: their weights and weighted values, both divided by 2**top."""

    top: Array
    weight: Array
    value: Array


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
    """codes [bytes, 2, kv_heads, pages, SEGMENT, padded] and scales [2, kv_heads, pages, SEGMENT], keys first."""
    pages, _, *entry = state["codes"].shape
    codes, scales = state["codes"].reshape(pages, 2, -1, *entry), state["scales"].reshape(pages, 2, -1, SEGMENT)
    return codes.transpose(3, 1, 2, 0, 4, 5), scales.transpose(1, 2, 0, 3)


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
    query_scales *= f32(attention.score_scale)
    out = np.empty(queries.shape, f32)

    def work(task: tuple[slice, slice, Array]) -> None:
        rows, heads, table = task
        reach = positions[rows] if selected is None else np.array([len(selected[rows.start]) - 1])
        segments, partitions = reach[-1] // SEGMENT + 1, []
        for first in range(first_segment(reach[0], window), segments, _RUN):
            ranks = np.arange(first * SEGMENT, min(first + _RUN, segments) * SEGMENT).reshape(-1, SEGMENT)
            if selected is None:
                place: tuple[Array, Array | slice] = table[ranks[:, 0] // SEGMENT], slice(None)
            else:
                tokens = selected[rows.start].take(ranks, mode="clip")
                place = table[tokens // SEGMENT], tokens % SEGMENT
            cached = join_bytes(codes[:, :, heads, *place]), scales[:, heads, *place]
            distances = reach[:, None] - ranks[:, None]
            visible = (distances >= 0) & (distances < window) if window else distances >= 0
            parts = _segments(query_codes[rows, heads], query_scales[rows, heads], visible, *cached)
            partitions.append(_fold(parts, PARTITION))
        whole = _fold(Partial(*(np.concatenate(field, axis=1) for field in zip(*partitions, strict=True))), segments)
        result = out[rows, heads].swapaxes(0, 1)
        top, weight, value = (field.reshape(*result.shape[:-1], -1) for field in whole)
        if attention.sinks is not None:
            sinks = attention.sinks.reshape(attention.kv_heads, 1, -1, 1)[heads]
            weight = weight + exp2(sinks * f32(numerics.LOG2_E) - top)
        result[...] = value / weight + f32(0)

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
    cos, sin = (table[:, None] * f32(attention.magnitude) for table in cos_sin(positions, attention.rates))
    halves = np.s_[: 2 * count : 2, 1 : 2 * count : 2] if attention.interleaved else np.s_[:count, count : 2 * count]
    a, b = x[..., halves[0]], x[..., halves[1]]
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    return x


def _positions(spans: Sequence[Span]) -> Array:
    return np.concatenate([np.arange(span.start, span.stop) for span in spans])


def _tasks(attention: Attention, spans: Sequence[Span], tables: Sequence[Array]) -> list[tuple[slice, slice, Array]]:
    """Blocks of one span's rows and of KV heads, each with the span's page table."""
    tasks, row = [], 0
    for span, table in zip(spans, tables, strict=True):
        keys = min(span.stop, attention.window + PARTITION * SEGMENT) if attention.window else span.stop
        scores = keys * (attention.heads // attention.kv_heads)
        rows = 1 if attention.indexer else min(max(_BLOCK_SCORES // scores, 8), len(span.tokens))
        heads = max(_BLOCK_SCORES // max(scores * rows, keys * attention.width), 1)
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
    for _ in range(x.shape[-1].bit_length() - 1):  # moving sums and differences apart brings the next pairs together
        x = np.concatenate([x[..., ::2] + x[..., 1::2], x[..., ::2] - x[..., 1::2]], axis=-1)
    return x


def _segments(queries: Array, query_scales: Array, visible: Array, codes: Array, scales: Array) -> Partial:
    """queries [rows, kv_heads, group, padded] over codes [2, kv_heads, segments, SEGMENT, padded].

    `visible` is [segments, rows, SEGMENT]. The result is [kv_heads, segments, rows * group, 1 or padded].
    """
    rows, kv_heads, group, _ = queries.shape
    queries, query_scales = (x.swapaxes(0, 1).reshape(kv_heads, 1, rows * group, -1) for x in (queries, query_scales))
    (keys, values), (key_scales, value_scales) = codes.astype(np.float64), scales[:, :, :, None]
    visible = visible.repeat(group, axis=1)

    scores = (queries.astype(np.float64) @ keys.swapaxes(-1, -2)).astype(f32) * key_scales * query_scales
    scores = np.where(visible, scores, f32(-np.inf))
    top = np.maximum(np.ceil(scores.max(axis=-1, keepdims=True)), f32(numerics.NO_SCORE))
    weights = exp2(scores - top)
    one = f32(2**numerics.TERM_BITS)
    weight = rounded(weights * one).sum(axis=-1, keepdims=True, dtype=np.int32).astype(f32) * (f32(1) / one)
    shares, unit = quantize(np.where(visible, weights * value_scales, f32(0)), numerics.WIDE)
    return Partial(top, weight, (shares.astype(np.float64) @ values).astype(f32) * unit)


def _fold(parts: Partial, run: int) -> Partial:
    """Merge each `run` neighbours along axis 1, from left to right."""
    total = Partial(*(field[:, ::run].copy() for field in parts))
    for index in range(1, min(run, parts.top.shape[1])):
        right = Partial(*(field[:, index::run] for field in parts))
        left = Partial(*(field[:, : right.top.shape[1]] for field in total))
        top = np.maximum(left.top, right.top)
        a, b = (two_to(np.maximum(side.top - top, f32(-127)).astype(np.int32)) for side in (left, right))
        left.top[...] = top
        left.weight[...] = left.weight * a + right.weight * b
        left.value[...] = left.value * a + right.value * b
    return total
