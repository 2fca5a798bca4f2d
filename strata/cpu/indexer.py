"""The sparse indexer: which blocks of its past each token attends to."""

from collections.abc import Sequence

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, best, f32, normalize, quantize
from strata.cpu.convolution import by_span, convolve, new_tails
from strata.cpu.rotary import rotate
from strata.numerics import SEGMENT
from strata.ops import Attention, Capacity, Indexer, Span


class IndexPages:
    """An int16 key with a scale for each complete block, and each sequence's raw keys since then."""

    def __init__(self, indexer: Indexer, capacity: Capacity) -> None:
        self.indexer = indexer
        self.codes = np.zeros((capacity.pages, SEGMENT // indexer.ratio, indexer.width), np.int16)
        self.scales = np.zeros(self.codes.shape[:2], f32)
        self.tails = new_tails(indexer.pooling.ring(capacity.drafts), indexer.width, capacity)


def store_blocks(projected: Array, attention: Attention, cache: IndexPages, spans: Sequence[Span]) -> Array:
    """Cache the key of each block that a row of [queries | key] completes. Returns the queries' int16 codes."""
    indexer, ratio = cache.indexer, cache.indexer.ratio
    positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    queries = projected[:, : -indexer.width].reshape(len(positions), indexer.heads, -1)
    keys = convolve(projected[:, -indexer.width :], indexer.pooling, cache.tails, spans)[:, None]
    queries = rotate(normalize(queries, indexer.norm_weight[0], attention.epsilon), positions, attention)
    keys = rotate(normalize(keys, indexer.norm_weight[1], attention.epsilon), positions // ratio * ratio, attention)
    key_codes, key_scales = quantize(keys[:, 0], numerics.WIDE)
    for span, rows in by_span(np.arange(len(positions)), spans):
        ends = rows[positions[rows] % ratio == ratio - 1]
        place = span.pages[positions[ends] // SEGMENT], positions[ends] % SEGMENT // ratio
        cache.codes[place], cache.scales[place] = key_codes[ends], key_scales[ends, 0]
    return quantize(queries.reshape(len(positions), -1), numerics.WIDE)[0].reshape(queries.shape)


def select(projected: Array, attention: Attention, cache: IndexPages, spans: Sequence[Span]) -> list[Array]:
    """For each row, the positions that it sees, in order: its best blocks and the unfinished one.

    A row's queries share one scale, so a score is an exact integer sum times the block's scale.
    """
    indexer, ratio, seen = cache.indexer, cache.indexer.ratio, []
    for span, queries in by_span(store_blocks(projected, attention, cache, spans), spans):
        pages = span.pages[: -(-span.stop // SEGMENT)]
        codes, scales = cache.codes[pages].reshape(-1, indexer.width).astype(np.float64), cache.scales[pages].ravel()
        for position, query in enumerate(queries, span.start):
            blocks = np.arange(complete := (position + 1) // ratio)
            if complete > indexer.blocks:
                exact = np.maximum(codes[:complete] @ query.T, 0).sum(axis=1)
                blocks = np.sort(best(exact.astype(f32) * scales[:complete], indexer.blocks))
            seen.append(
                np.append(blocks[:, None] * ratio + np.arange(ratio), np.arange(complete * ratio, position + 1))
            )
    return seen
