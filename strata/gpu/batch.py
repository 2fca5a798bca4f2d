"""A step's inputs and its sampler's, each packed into a buffer of int32 that reaches the GPU in one copy."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.gpu.device import GpuDevice
from strata.gpu.events import Event
from strata.gpu.graphs import Pause
from strata.kernels.attention.paged import BLOCK_ROWS
from strata.kernels.batch import SPAN_WORDS, BatchMetadata
from strata.kernels.sampling.records import RECORD_WORDS, pack_lists, pack_record
from strata.ops import ROPE_REACH, SPLIT_ROWS, Attention, Capacity, Experts, SamplingParams, Span

Embeddings = dict[int, NDArray[np.float32]]  # by row

_GREEDY = SamplingParams()


class _Buffer:
    """Double-buffered on the host, which can fill one side while the other's copy is queued behind a running step."""

    def __init__(self, gpu: GpuDevice, words: int) -> None:
        hosts = gpu.host_words(words), gpu.host_words(words)
        self._sides = deque((host, host.numpy(), Event(gpu)) for host in hosts)
        self.device = torch.empty_like(hosts[0], device=gpu.device)

    def open(self) -> NDArray[np.int32]:
        self._sides.rotate()
        _, words, sent = self._sides[0]
        sent.wait()
        return words

    def send(self, words: int) -> None:
        host, _, sent = self._sides[0]
        self.device[:words].copy_(host[:words], non_blocking=True)
        sent.record()


def _aligned(words: int) -> int:
    """A kernel is compiled anew for a pointer that is not aligned."""
    return -(-words // 4) * 4


class Shape(NamedTuple):
    """Steps of one shape launch the same kernels on the same addresses. The counts include padding."""

    rows: int
    spans: int
    blocks: int


@lru_cache(maxsize=256)
def _sections(shape: Shape) -> list[slice]:
    """Tokens, output positions, positions, tables, owners, RoPE tables and lasts, spans, blocks.

    An extra span owns the padding. The RoPE deltas of plain text follow, and then each span's page table and any deltas
    of its own.
    """
    sections, start = [], 0
    for words in (*[shape.rows] * 7, (shape.spans + 1) * SPAN_WORDS, 2 * shape.blocks):
        sections.append(slice(start, start + words))
        start += _aligned(words)
    return sections


class Batch(NamedTuple):
    """Views of the buffer; `meta.pages` is the whole of it. `pause` lets the host supply the n-gram rows."""

    tokens: Tensor
    meta: BatchMetadata
    blocks: Tensor | None
    pause: Pause
    embeddings: Embeddings | None  # that replace the table's rows
    output_positions: Tensor  # `meta.positions`, in which all but the spans' `output_rows` are padding

    def positions_for(self, part: Attention | Experts) -> Tensor:
        """Of the rows whose results are needed from a part of the model."""
        return self.output_positions if part.final else self.meta.positions


class Inputs:
    def __init__(self, gpu: GpuDevice, capacity: Capacity) -> None:
        rows, sequences = capacity.step_rows, capacity.sequences
        self._sequences = sequences
        widest = Shape(max(rows, sequences), sequences, sequences + rows // BLOCK_ROWS)
        deltas = 3 * (1 + widest.rows)
        self._buffer = _Buffer(gpu, _sections(widest)[-1].stop + deltas + sequences * capacity.span_words)

    def bucket_shape(self, rows: int) -> Shape:
        """A shape with room for any step of at most so many rows."""
        spans = min(rows, self._sequences)
        return Shape(rows, spans, min(rows, spans + rows // BLOCK_ROWS) if rows > SPLIT_ROWS else 0)

    def send(self, spans: Sequence[Span], buckets: Sequence[int] = ()) -> Shape:
        """The step is padded to the first of the `buckets` that holds it, if any (see `BatchMetadata`)."""
        rows = sum(len(span.tokens) for span in spans)
        blocks = sum(-(-len(span.tokens) // BLOCK_ROWS) for span in spans) if rows > SPLIT_ROWS else 0
        bucket = next((bucket for bucket in buckets if bucket >= rows), None)
        shape = self.bucket_shape(bucket) if bucket else Shape(rows, len(spans), blocks)
        sections, words = _sections(shape), self._buffer.open()
        columns: list[list[int]] = [[] for _ in sections]
        tokens, outputs, positions, tables, owners, rope_tables, rope_lasts, described, runs = columns
        zeros = sections[-1].stop
        end = zeros + 3
        words[zeros:end] = 0
        for index, span in enumerate(spans):
            first, count, pages = len(tokens), len(span.tokens), len(span.pages)
            tokens += span.tokens
            unread = count - span.output_rows
            outputs += [-1] * unread + [*range(span.start + unread, span.stop)]
            positions += range(span.start, span.stop)
            tables += [end] * count
            owners += [index] * count
            described += (first, count, span.start, span.slot, span.drafts, span.replay)
            words[end : end + pages] = span.pages
            end += pages
            table = last = zeros
            if span.rope_deltas is not None:
                oldest = min(max(span.start - ROPE_REACH, 0), len(span.rope_deltas) - 1)
                deltas = span.rope_deltas[oldest : span.stop].ravel()
                words[end : end + len(deltas)] = deltas
                table, last = end - 3 * oldest, end + len(deltas) - 3
                end += len(deltas)
            rope_tables += [table] * count
            rope_lasts += [last] * count
            for start in range(0, count if shape.blocks else 0, BLOCK_ROWS):
                runs += (first + start, min(BLOCK_ROWS, count - start))
        described += (shape.rows, 0, 0, 0, 0, 0) * (shape.spans + 1 - len(spans))
        paddings = 0, -1, -1, 0, shape.spans, zeros, zeros, 0, 0
        for section, column, padding in zip(sections, columns, paddings, strict=True):
            words[section] = column + [padding] * (section.stop - section.start - len(column))
        self._buffer.send(end)
        return shape

    def last_tokens(self, spans: Sequence[Span], count: int) -> Tensor:
        """[spans, count]: a view of the tokens that end each span, if all are of one length."""
        length = len(spans[0].tokens)
        return self._buffer.device.as_strided((len(spans), count), (length, 1), length - count)

    def batch(self, shape: Shape, pause: Pause = lambda: None, embeddings: Embeddings | None = None) -> Batch:
        whole = self._buffer.device
        tokens, outputs, positions, tables, owners, *rope, spans, blocks = (whole[part] for part in _sections(shape))
        meta = BatchMetadata(positions, tables, whole, owners, spans.view(-1, SPAN_WORDS)[:-1], *rope)
        return Batch(tokens, meta, blocks.view(-1, 2) if shape.blocks else None, pause, embeddings, outputs)


class SamplerBatch(NamedTuple):
    """Views of the buffer: the rows that sample, their records, and all the words that those point into."""

    rows: Tensor
    records: Tensor
    lists: Tensor


class SamplerInputs:
    def __init__(self, gpu: GpuDevice, capacity: Capacity, vocabulary: int) -> None:
        each = capacity.sampler_words(vocabulary)
        self._buffer, self._vocabulary = _Buffer(gpu, capacity.sequences * each), vocabulary

    def send(self, spans: Sequence[Span], rows: Sequence[int]) -> None:
        """`rows` has the step's row for each of the spans' samples. Any more are padding."""
        samples = [sample for span in spans for sample in span.samples]
        words, first = self._buffer.open(), _aligned(len(rows))
        words[: len(rows)] = rows
        end = first + len(rows) * RECORD_WORDS.value
        for index, record in enumerate(words[first:end].reshape(len(rows), -1)):
            position, params = samples[index] if index < len(samples) else (1, _GREEDY)
            record[:] = np.frombuffer(pack_record(params, position, end, self._vocabulary), np.int32)
            lists = pack_lists(params)
            words[end : end + len(lists)] = lists
            end += len(lists)
        self._buffer.send(end)

    def batch(self, count: int) -> SamplerBatch:
        whole, first = self._buffer.device, _aligned(count)
        return SamplerBatch(whole[:count], whole[first : first + count * RECORD_WORDS.value].view(count, -1), whole)
