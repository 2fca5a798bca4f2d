"""Hashed n-gram embeddings. The table stays in the model's file, and both back ends read its rows here."""

from collections.abc import Sequence

import numpy as np

from strata.cpu.arithmetic import Array
from strata.cpu.decode import dequantize
from strata.cpu.workers import Workers
from strata.ops import Ngrams, Span

_TASK_ROWS = 1024


def table_rows(ngrams: Ngrams, before: Sequence[int], tokens: Sequence[int]) -> Array:
    """int64 [tokens, heads]. An n-gram reaches neither past the sequence's start nor past a separator."""
    reach = len(ngrams.multipliers) - 1
    seen = np.array([*[ngrams.separator] * reach, *before, *tokens][-reach - len(tokens) :], np.uint64)
    hashed, cut, hashes = seen[reach:] * ngrams.multipliers[0], np.zeros(len(tokens), bool), []
    for back in range(1, reach + 1):
        earlier = seen[reach - back : -back]
        cut |= earlier == ngrams.separator
        hashed = hashed ^ np.where(cut, np.uint64(ngrams.separator), earlier) * ngrams.multipliers[back]
        hashes.append(hashed)
    by_head = np.stack(hashes, axis=1).repeat(len(ngrams.sizes) // reach, axis=1)
    return np.asarray(by_head % ngrams.sizes + ngrams.offsets).astype(np.int64)


def look_up(ngrams: Ngrams, spans: Sequence[Span], workers: Workers) -> Array:
    """f32 [rows, ngrams.width]: each token's rows of the table, in head order."""
    rows = np.concatenate([table_rows(ngrams, span.before, span.tokens) for span in spans]).ravel()
    pieces = [rows[first : first + _TASK_ROWS] for first in range(0, len(rows), _TASK_ROWS)]
    return np.concatenate(workers.map(lambda piece: dequantize(ngrams.table.rows(piece)), pieces)).reshape(
        -1, ngrams.width
    )
