"""Paged attention on an integer KV cache: rotating and storing a step's rows, and sharing out their blocks."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, const, cos_sin, exp2, f32, normalize, peak, split_bytes
from strata.cpu.segments import Block, attend_block
from strata.cpu.window import slide
from strata.cpu.workers import Workers
from strata.numerics import PARTITION, SEGMENT
from strata.ops import Attention, Span

_BLOCK_SCORES = 1 << 17  # scores in one task
_BLOCK_CODES = 1 << 20  # of keys in one thread's task. Fewer would not repay handing it over

# Helper processes get a copy of the pages, if that is of so many bytes. With more, numpy's calls are long enough for
# threads, which need no copy.
_SHARED_BYTES = range(1 << 17, 1 << 23)


def kv_views(state: Mapping[str, Array]) -> tuple[Array, Array]:
    """codes [pages, 2, kv_heads, bytes, SEGMENT, padded] and scales [pages, 2, kv_heads, SEGMENT], keys first."""
    pages, _, *entry = state["codes"].shape
    return state["codes"].reshape(pages, 2, -1, *entry), state["scales"].reshape(pages, 2, -1, SEGMENT)


def store_kv(
    qkv: Array, attention: Attention, state: Mapping[str, Array], spans: Sequence[Span]
) -> tuple[tuple[Array, Array], Mapping[str, Array], list[Array]]:
    """Cache each row's key and value.

    Returns the queries' codes and scales, the pages that they see, and each span's page table.
    """
    heads, is_int8 = attention.heads, state["codes"].shape[-2 if attention.window else -3] == 1
    codes = _prepare(qkv, attention, rope_positions(spans, attention))
    limits, steps = _limits(heads, attention.kv_heads, numerics.NARROW if is_int8 else numerics.WIDE)
    scales = peak(codes)
    codes *= limits / scales
    np.rint(codes, codes)
    scales = scales * steps

    by_kv_head = (len(qkv), attention.kv_heads, heads // attention.kv_heads, -1)
    query_scales = scales[:, :heads] * const(attention.score_scale)
    queries = codes[:, :heads].reshape(by_kv_head), query_scales.reshape(by_kv_head)
    planes = codes[None, :, heads:] if is_int8 else split_bytes(codes[:, heads:])
    if attention.window:
        entries = {"codes": planes.transpose(1, 2, 0, 3), "scales": scales[:, heads:, 0]}
        return queries, *slide(entries, state, spans, attention.window)
    _write_pages(planes.transpose(2, 0, 1, 3), scales[:, heads:, 0].T, state, spans)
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

    With `selected`, a row attends only to the positions listed for it.
    """
    queries, pages, tables = store_kv(qkv, attention, state, spans)
    codes, scales = kv_views(pages)
    out = np.empty((*queries[0].shape[:-1], attention.padded_width + 2), f32)

    seen = [table[: -(-span.stop // SEGMENT)] for span, table in zip(spans, tables, strict=True)]
    seen_bytes = (len(codes) if attention.window else sum(map(len, seen))) * (codes.nbytes // len(codes))
    if workers.processes and selected is None and seen_bytes in _SHARED_BYTES:
        if not attention.window:
            used = np.concatenate(seen)
            codes, scales = codes.take(used, axis=0), scales.take(used, axis=0)
            seen = _renumbered(seen)
        most_heads = -(-attention.kv_heads * len(spans) // workers.processes.count)
        blocks = _blocks(attention, spans, [table.tolist() for table in seen], None, most_heads)
        workers.processes.run(attend_block, [*queries, codes, scales, out], attention.window, [(b,) for b in blocks])
    else:
        arrays = [*queries, codes, scales, out]
        blocks = _blocks(attention, spans, seen, selected, attention.kv_heads)
        workers.map(lambda block: attend_block(arrays, attention.window, workers.scratch(), block), blocks)

    weight, top = out[..., -2:-1], out[..., -1:]
    if attention.sinks is not None:
        weight = weight + exp2(attention.sinks.reshape(attention.kv_heads, -1, 1) * const(numerics.LOG2_E) - top)
    heads = out[..., : attention.width] / weight
    heads += const(0.0)
    return np.asarray(heads.reshape(len(qkv), -1))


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
    cos, sin, partners = _turns(
        np.asarray(positions, np.int64).tobytes(),
        len(positions),
        attention.rates.tobytes(),
        attention.magnitude,
        attention.interleaved,
    )
    pairs = x[..., : len(partners)]
    crossed = pairs.take(partners, axis=-1)
    crossed *= sin
    pairs *= cos
    pairs += crossed
    return x


@lru_cache(maxsize=4)
def _turns(
    positions: bytes, rows: int, rates: bytes, magnitude: float, interleaved: bool
) -> tuple[Array, Array, Array]:
    """From int64 arrays, what turns each pair (a, b) into (a cos + b (-sin), b cos + a sin). A step's layers share it.

    Each rotated value gets a cosine and a signed sine, [rows, 1, values] both, and the index of its partner.
    """
    cos, sin = cos_sin(np.frombuffer(positions, np.int64).reshape(rows, -1), np.frombuffer(rates, np.int64))
    cos, sin = cos * f32(magnitude), sin * f32(magnitude)
    count = cos.shape[1]
    axis, values = -1 if interleaved else -2, np.arange(2 * count)
    return (
        np.stack([cos, cos], axis).reshape(rows, 1, -1),
        np.stack([-sin, sin], axis).reshape(rows, 1, -1),
        values ^ 1 if interleaved else np.roll(values, count),
    )


def _positions(spans: Sequence[Span]) -> Array:
    return np.array([position for span in spans for position in range(span.start, span.stop)])


@lru_cache
def _limits(heads: int, kv_heads: int, kv_limit: int) -> tuple[Array, Array]:
    """f32 [heads + 2 * kv_heads, 1]: the largest code of each query, key and value, and its inverse."""
    limits = np.repeat([[numerics.WIDE], [kv_limit]], [heads, 2 * kv_heads], axis=0)
    return limits.astype(f32), (1 / limits).astype(f32)


def _write_pages(codes: Array, scales: Array, state: Mapping[str, Array], spans: Sequence[Span]) -> None:
    """codes [2 * kv_heads, bytes, rows, padded] and scales [2 * kv_heads, rows], to the spans' places in the pool."""
    row = 0
    for span in spans:
        position = span.start
        while position < span.stop:
            index, token = divmod(position, SEGMENT)
            page, count = span.pages[index], min(SEGMENT - token, span.stop - position)
            state["codes"][page, :, :, token : token + count] = codes[:, :, row : row + count]
            state["scales"][page, :, token : token + count] = scales[:, row : row + count]
            row, position = row + count, position + count


def _renumbered(tables: Sequence[Array]) -> list[Array]:
    """The page tables for a copy that has each one's pages in turn."""
    renumbered, used = [], 0
    for table in tables:
        renumbered.append(np.arange(used, used + len(table)))
        used += len(table)
    return renumbered


def _blocks(
    attention: Attention,
    spans: Sequence[Span],
    tables: Sequence[list[int] | Array],
    selected: Sequence[Array] | None,
    most_heads: int,
) -> list[Block]:
    """The tasks, with the longer ones first."""
    blocks: list[Block] = []
    kv_heads, row = attention.kv_heads, 0
    for span, table in zip(spans, tables, strict=True):
        keys = min(span.stop, attention.window + PARTITION * SEGMENT) if attention.window else span.stop
        scores = keys * (attention.heads // kv_heads)
        rows = 1 if attention.indexer else min(max(_BLOCK_SCORES // scores, 8), len(span.tokens))
        heads = max(min(_BLOCK_SCORES // (scores * rows), _BLOCK_CODES // (keys * attention.width), most_heads), 1)
        end = row + len(span.tokens)
        for first in range(row, end, rows):
            last, position = min(first + rows, end), span.start + first - row
            chosen = None if selected is None else selected[first]
            blocks += [
                (first, last, head, min(head + heads, kv_heads), position, table, chosen)
                for head in range(0, kv_heads, heads)
            ]
        row = end
    return blocks[::-1]


def _prepare(qkv: Array, attention: Attention, positions: Array) -> Array:
    """f32 [rows, heads + 2 * kv_heads, padded]: the queries, keys and values, ready to be quantized."""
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
    return x


def _hadamard(x: Array) -> Array:
    """Butterflies (a + b, a - b) at distances 1, 2, 4, ... They spread an outlier over the whole head."""
    values, spare = x.flatten(), np.empty(x.size, f32)
    half = x.size // 2
    source, target = ((each[::2], each[1::2], each[:half], each[half:], each) for each in (values, spare))
    for _ in range(x.shape[-1].bit_length() - 1):  # moving sums and differences apart brings the next pairs together
        np.add(source[0], source[1], target[2])
        np.subtract(source[0], source[1], target[3])
        source, target = target, source
    return source[4].reshape(x.shape[-1], -1).T.reshape(x.shape)  # the moves have made the last axis the first
