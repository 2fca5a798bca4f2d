"""A step's inputs, packed into one buffer of int32 that reaches the card in one copy."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from strata.gpu.card import Card
from strata.kernels.attention import BLOCK_ROWS
from strata.kernels.places import SPAN_WORDS, Places
from strata.kernels.records import RECORD_WORDS, pack_draw, pack_lists
from strata.numerics import MAX_OFFERS
from strata.ops import DRAFTED_EDITS, FEW_ROWS, Capacity, Span


class Shape(NamedTuple):
    """Steps of one shape launch the same kernels on the same addresses. A step of few rows has no blocks."""

    rows: int
    spans: int
    draws: int
    blocks: int
    drafted: bool = False


@lru_cache(maxsize=256)
def _sections(shape: Shape) -> list[slice]:
    """Tokens, positions, tables, owners, spans, drawing rows, their records, blocks. Pages and lists follow."""
    sections, start = [], 0
    for words in (
        *[shape.rows] * 4,
        shape.spans * SPAN_WORDS,
        shape.draws,
        shape.draws * RECORD_WORDS.value,
        2 * shape.blocks,
    ):
        sections.append(slice(start, start + words))
        start += -(-words // 4) * 4  # a kernel is compiled anew for a pointer that is not aligned
    return sections


class Batch(NamedTuple):
    """Views of the buffer. `places.pages` is the whole of it, which records also index for their lists."""

    tokens: Tensor
    places: Places
    drawing: Tensor
    records: Tensor
    blocks: Tensor | None


class Inputs:
    def __init__(self, card: Card, capacity: Capacity, vocabulary: int) -> None:
        rows, sequences, window = capacity.step_rows, capacity.sequences, 1 + capacity.drafts
        widest = Shape(max(rows, sequences), sequences, sequences * window, sequences + rows // BLOCK_ROWS)
        largest, mask = _sections(widest)[-1].stop, -(-vocabulary // 32)
        drafted = window * (3 * min(DRAFTED_EDITS + window, vocabulary) + 2 * MAX_OFFERS + mask)
        self._host = card.host_words(largest + sequences * (capacity.pages + max(drafted, 3 * vocabulary + mask)))
        self._words = self._host.numpy()
        self._device = torch.empty_like(self._host, device=card.device)
        self._vocabulary = vocabulary

    def send(self, spans: Sequence[Span]) -> Shape:
        rows = sum(len(span.tokens) for span in spans)
        blocks = sum(-(-len(span.tokens) // BLOCK_ROWS) for span in spans) if rows > FEW_ROWS else 0
        draws = sum(len(span.judged) + 1 for span in spans if span.draw)
        shape = Shape(rows, len(spans), draws, blocks, any(span.judged for span in spans))
        sections = _sections(shape)
        columns: list[list[int]] = [[] for _ in sections]
        tokens, positions, tables, owners, described, drawing, records, runs = columns
        end = sections[-1].stop
        for index, span in enumerate(spans):
            first, count, pages = len(tokens), len(span.tokens), len(span.pages)
            tokens += span.tokens
            positions += range(span.start, span.stop)
            tables += [end] * count
            owners += [index] * count
            described += (first, count, span.start, span.slot, len(span.judged), span.replay)
            self._words[end : end + pages] = span.pages
            end += pages
            for start in range(0, count if blocks else 0, BLOCK_ROWS):
                runs += (first + start, min(BLOCK_ROWS, count - start))
            for draw, position in span.draws:
                drawing.append(first + position - span.start - 1)
                records += memoryview(pack_draw(draw, position, end, self._vocabulary)).cast("i")
                lists = pack_lists(draw)
                self._words[end : end + len(lists)] = lists
                end += len(lists)
        for section, column in zip(sections, columns, strict=True):
            self._words[section] = column
        self._device[:end].copy_(self._host[:end], non_blocking=True)
        return shape

    def batch(self, shape: Shape) -> Batch:
        tokens, positions, tables, owners, spans, drawing, records, blocks = (
            self._device[section] for section in _sections(shape)
        )
        places = Places(positions, tables, self._device, owners, spans.view(-1, SPAN_WORDS))
        return Batch(
            tokens, places, drawing, records.view(-1, RECORD_WORDS.value), blocks.view(-1, 2) if shape.blocks else None
        )
