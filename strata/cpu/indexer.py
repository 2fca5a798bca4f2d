"""The sparse indexer: which blocks of its past each token attends to."""

from collections.abc import Mapping, Sequence

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, best, f32, join_bytes, normalize, quantize, split_bytes
from strata.cpu.attention import rope_positions, rotate
from strata.cpu.convolution import by_span, convolve
from strata.numerics import PAGE_TOKENS
from strata.ops import Attention, Span


def store_blocks(projected: Array, attention: Attention, state: Mapping[str, Array], spans: Sequence[Span]) -> Array:
    """Cache the key of each block that a row of [queries | key] completes. Returns the queries' int16 codes.

    A key is rotated as its block's first token.
    """
    indexer = attention.indexer
    assert indexer
    ratio, (query_weight, key_weight) = indexer.ratio, indexer.norm_weight
    positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    queries = projected[:, : -indexer.width].reshape(len(positions), indexer.heads, -1)
    keys = convolve(projected[:, -indexer.width :], indexer.pooling, state["index_raw_keys"], spans)[:, None]
    queries = rotate(normalize(queries, query_weight, attention.epsilon), rope_positions(spans, attention), attention)
    keys = rotate(
        normalize(keys, key_weight, attention.epsilon), rope_positions(spans, attention, ratio - 1), attention
    )
    key_codes, key_scales = quantize(keys[:, 0], numerics.WIDE)
    key_bytes = split_bytes(key_codes).swapaxes(0, 1)
    for span, rows in by_span(np.arange(len(positions)), spans):
        ends = rows[positions[rows] % ratio == ratio - 1]
        place = span.pages[positions[ends] // PAGE_TOKENS], positions[ends] % PAGE_TOKENS // ratio
        state["index_codes"][place], state["index_scales"][place] = key_bytes[ends], key_scales[ends, 0]
    return quantize(queries.reshape(len(positions), -1), numerics.WIDE)[0].reshape(queries.shape)


def select(projected: Array, attention: Attention, state: Mapping[str, Array], spans: Sequence[Span]) -> list[Array]:
    """For each row, the positions that it sees, in order: its best blocks and the unfinished one.

    A row's queries share one scale, so a score is an exact integer sum times the block's scale.
    """
    indexer, selected = attention.indexer, []
    assert indexer
    for span, queries in by_span(store_blocks(projected, attention, state, spans), spans):
        pages = span.pages[: -(-span.stop // PAGE_TOKENS)]
        codes = join_bytes(state["index_codes"][pages].transpose(2, 0, 1, 3))
        codes, scales = codes.reshape(-1, indexer.width).astype(np.float64), state["index_scales"][pages].ravel()
        for position, query in enumerate(queries, span.start):
            blocks = np.arange(complete := (position + 1) // indexer.ratio)
            if complete > indexer.blocks:
                exact = np.maximum(codes[:complete] @ query.T, 0).sum(axis=1)
                blocks = np.sort(best(exact.astype(f32) * scales[:complete], indexer.blocks))
            tokens = blocks[:, None] * indexer.ratio + np.arange(indexer.ratio)
            selected.append(np.append(tokens, np.arange(complete * indexer.ratio, position + 1)))
    return selected
