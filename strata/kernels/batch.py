"""How kernels find a row's sequence."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

SPAN_WORDS = 6
_SPAN_WORDS = tl.constexpr(SPAN_WORDS)


class BatchMetadata(NamedTuple):
    """Where a step's rows stand, all int32.

    positions    [rows]  the row's index in its sequence's KV cache
    tables       [rows]  where in `pages` the row's sequence has its page table
    owners       [rows]  the row's span
    spans        [spans, SPAN_WORDS]  first row, length, first position, and the Span's `slot`, `drafts` and `replay`
    rope_tables  [rows]  where in `pages` the Span's `rope_deltas` would start. Only the rows in use are there
    rope_lasts   [rows]  where the last of those is, which also holds for all later tokens

    A row of padding has position -1. A span of padding is empty and starts after the last row, and one such owns those
    rows. No kernel routes them or keeps anything of them, and what is computed for them is arbitrary.
    """

    positions: Tensor
    tables: Tensor
    pages: Tensor
    owners: Tensor
    spans: Tensor
    rope_tables: Tensor
    rope_lasts: Tensor


@triton.jit
def load_span(meta: tl.tuple, span: tl.tensor) -> tl.tuple:
    at = meta.spans + span * _SPAN_WORDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3).to(tl.int64)


@triton.jit
def store_start(meta: tl.tuple, span: tl.tensor, position: tl.tensor) -> None:
    tl.store(meta.spans + span * _SPAN_WORDS + 2, position)


@triton.jit
def load_rope_deltas(meta: tl.tuple, row: tl.tensor, position: tl.tensor) -> tl.tuple:
    """For t, y and x, of the token at `position` in the row's sequence."""
    at = meta.pages + tl.minimum(tl.load(meta.rope_tables + row) + 3 * position, tl.load(meta.rope_lasts + row))
    return tl.load(at), tl.load(at + 1), tl.load(at + 2)


@triton.jit
def load_window(meta: tl.tuple, span: tl.tensor) -> tl.tuple:
    at = meta.spans + span * _SPAN_WORDS
    return tl.load(at + 4), tl.load(at + 5)
