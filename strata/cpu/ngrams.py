"""Hashed n-gram embeddings. The table stays in the model's file, and both back ends read its rows here."""

from collections.abc import Sequence

import numpy as np

from strata.cpu.arithmetic import Array
from strata.cpu.decode import dequantize_rows
from strata.cpu.workers import Workers
from strata.formats.progress import Progress, silent
from strata.formats.rows import RowReader, TableIo
from strata.ops import NGRAM_REACH, Ngrams, Span
from strata.quant.types import StoredTensor

_TASK_ROWS = 1024


def table_rows(ngrams: Ngrams, before: Sequence[int], tokens: Sequence[int]) -> Array:
    """int64 [tokens, heads]. An n-gram reaches neither past the sequence's start nor past a separator."""
    reach = len(ngrams.multipliers) - 1
    seen = np.array([*[ngrams.separator] * reach, *before, *tokens][-reach - len(tokens) :], np.uint64)
    grams = np.ndarray((len(tokens), reach + 1), np.uint64, seen, 8 * reach, (8, -8))  # each token, and those before
    if ngrams.separator in seen.tolist():  # seldom, and a GPU is waiting
        grams = grams.copy()
        grams[:, 1:][np.logical_or.accumulate(grams[:, 1:] == ngrams.separator, axis=1)] = ngrams.separator
    hashes = np.bitwise_xor.accumulate(grams * ngrams.multipliers, axis=1)[:, 1:]
    return (hashes.repeat(len(ngrams.sizes) // reach, axis=1) % ngrams.sizes + ngrams.offsets).view(np.int64)


def _rows_of_spans(ngrams: Ngrams, spans: Sequence[Span]) -> Array:
    """In one pass, since a GPU is waiting. Each span is preceded by the tokens that its n-grams reach."""
    reach = len(ngrams.multipliers) - 1
    tokens: list[int] = []
    wanted: list[int] = []
    for span in spans:
        tokens += [*[ngrams.separator] * reach, *span.before][-reach:]
        wanted += range(len(tokens) - reach, len(tokens) - reach + len(span.tokens))
        tokens += span.tokens
    return table_rows(ngrams, tokens[:reach], tokens[reach:]).take(wanted, 0)


class NgramReader:
    """Fetches the stored rows that a step needs, and starts on those of the next."""

    def __init__(self, ngrams: Ngrams, mode: TableIo, progress: Progress = silent) -> None:
        self._ngrams = ngrams
        self._table = RowReader(ngrams.table, mode, progress)

    def read(self, spans: Sequence[Span], buffer: Array) -> Array:
        """uint8 [tokens * heads, row bytes], at the start of `buffer`."""
        rows = _rows_of_spans(self._ngrams, spans).ravel()
        self._table.read(rows, buffer[: len(rows)])
        for span in spans:
            if span.after:
                before = [*span.before, *span.tokens[-NGRAM_REACH:]]
                self._table.read_ahead(table_rows(self._ngrams, before, span.after).ravel())
        return buffer[: len(rows)]

    def look_up(self, spans: Sequence[Span], workers: Workers) -> Array:
        """f32 [tokens, ngrams.width]: each token's rows of the table, in head order."""
        table, count = self._ngrams.table, sum(len(span.tokens) for span in spans) * len(self._ngrams.sizes)
        data = self.read(spans, np.empty((count, table.data.shape[1]), np.uint8))
        rows = StoredTensor(table.name, table.type, (count, table.shape[1]), data)
        pieces = [rows.rows(slice(first, first + _TASK_ROWS)) for first in range(0, count, _TASK_ROWS)]
        return np.concatenate(workers.map(dequantize_rows, pieces)).reshape(-1, self._ngrams.width)

    def map_cached(self) -> None:
        self._table.map_cached()

    def close(self) -> None:
        self._table.close()
