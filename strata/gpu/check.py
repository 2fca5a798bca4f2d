"""A GPU's proof that it computes what numpy does, made once for each card, driver and set of kernels.

The model runs a few steps on seeded tokens. Whenever an operation launches a kernel in a form that has not been seen
yet, numpy repeats that operation on the same inputs. So there is no list of what to check, and nothing more to compile.
"""

import hashlib
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from strata import numerics
from strata.cpu.arithmetic import Array
from strata.cpu.ops import CpuOps
from strata.cpu.speculation import verify_span
from strata.cpu.vision import CpuVisionOps
from strata.cpu.workers import Workers
from strata.errors import NumericsError
from strata.formats.atomic import replacing
from strata.formats.cache import cache_folder
from strata.formats.progress import silent
from strata.gpu.batch import Batch
from strata.gpu.device import GpuDevice
from strata.gpu.ops import GpuOps
from strata.gpu.state import DeviceState
from strata.gpu.vision import GpuEncoder, GpuVisionOps
from strata.kernels.launch import recording
from strata.ops import (
    Capacity,
    Experts,
    Inventory,
    Matrix,
    Network,
    Outcome,
    Proposal,
    Quantized,
    Residual,
    SamplingParams,
    Span,
    Vector,
)

_VERSION = 1  # of the record. Raise it when the check gets stricter
_ROWS = 32  # numpy repeats so many rows of a step, the first ones
_OUTPUTS = 128  # and so many at each end of a matrix
_TOKENS = 4  # distinct ones. With more, the steps would send most of the experts over PCIe
_DECODED_BYTES = 256 << 20  # of dense weights that numpy keeps, since every step compares the same few matrices


class Record:
    """A file in Strata's cache that says that some kernels passed on a card. Without it, the check just runs again."""

    def __init__(self, gpu: GpuDevice, kernels: Iterable[str], rows: Sequence[int]) -> None:
        """`kernels` are Triton's hashes, which cover their source, their arguments' types and Triton itself."""
        digest = hashlib.sha256(" ".join(sorted(kernels)).encode()).hexdigest()
        self._text = json.dumps({"version": _VERSION, **gpu.identity(), "kernels": digest, "rows": rows}).encode()
        self._path = cache_folder() / "checked-gpus" / f"{hashlib.sha256(self._text).hexdigest()[:16]}.json"

    def exists(self) -> bool:
        with suppress(OSError):
            return self._path.read_bytes() == self._text
        return False

    def save(self) -> None:
        with suppress(OSError), replacing(self._path) as scratch:
            scratch.write_bytes(self._text)


def seeded_spans(counts: Iterable[int], capacity: Capacity, vocabulary: int) -> list[Span]:
    """A step for each count of rows, as far as the context holds it.

    The short steps continue one sequence, the shortest last, so that decoding reads what earlier steps stored. A long
    step starts a new sequence, since numpy repeats only its first rows.
    """
    pages = np.arange(min(capacity.context_pages, capacity.pages), dtype=np.int32)
    context, random = len(pages) * numerics.PAGE_TOKENS, np.random.default_rng(0)
    choices = random.integers(vocabulary, size=_TOKENS)
    deltas = np.arange(3 * _ROWS, dtype=np.int32).reshape(-1, 3)  # so that M-RoPE's three positions differ
    lengths = sorted({min(count, context) for count in counts})
    short = [rows for rows in lengths if rows <= _ROWS]
    spans, start = [], 0
    for rows in short[::-1] + lengths[len(short) :]:
        if rows > _ROWS or start + rows > context:
            start = 0
        tokens = random.choice(choices, min(rows, _ROWS)).tolist()
        tokens += tokens[-1:] * (rows - len(tokens))
        # Asking for the hidden rows keeps the step out of the graphs.
        spans.append(Span(tokens, start, pages, rope_deltas=deltas, wants_hidden=True))
        start += rows
    return spans


def seeded_residual(span: Span, width: int) -> Residual:
    """The input of a later stage. Equal tokens get equal rows."""
    rows = np.random.default_rng(0).standard_normal((_TOKENS, width), np.float32)
    return rows[np.unique(span.tokens, return_inverse=True)[1]]


def with_sampling(span: Span, capacity: Capacity, vocabulary: int) -> Span:
    """The span's last row samples. Where there is room, the row before it verifies a draft."""
    top_k = vocabulary if len(span.tokens) == 1 else min(40, vocabulary)
    top_p = (9 << numerics.SHARE_BITS) // 10
    last = SamplingParams(seed=span.stop, top_k=top_k, top_p=top_p, inverse_temperature=1.25, alternatives=2)
    span = replace(span, sampling=[last], wants_logits=True, wants_hidden=False)
    if not capacity.drafts or len(span.tokens) == 1:
        return span
    verifying = replace(last, draft=span.tokens[-1], distribution=Proposal.sure(span.tokens[-1]))
    return replace(span, sampling=[verifying, last], drafts=1)


class _Reference(CpuOps):
    """numpy's operations, which run a layer's experts only once for equal inputs. Decoding them is slow."""

    def __init__(self, network: Network, capacity: Capacity, workers: Workers) -> None:
        pages = _ROWS * _ROWS // numerics.PAGE_TOKENS  # more than all short steps fill together
        small = replace(capacity, sequences=1, pages=pages, matrix_bytes=_DECODED_BYTES, expert_bytes=0)
        super().__init__(Inventory(stateful=network.inventory.stateful), small, workers, silent)
        self._routed: dict[Hashable, tuple[Array, Array, Array]] = {}

    def run_experts(
        self, x: Quantized[Array], scores: Array, experts: Experts, batch: Sequence[Span]
    ) -> tuple[Array, Array, Array]:
        key = (experts, scores.tobytes(), *(field.tobytes() for field in x))
        if key not in self._routed:
            self._routed[key] = super().run_experts(x, scores, experts, batch)
        return self._routed[key]


class CheckedOps:
    """Stands in for `GpuOps`. Each method is the GPU's, and raises NumericsError if numpy has another result."""

    def __init__(
        self, ops: GpuOps, state: DeviceState, network: Network, capacity: Capacity, gpu: GpuDevice, workers: Workers
    ) -> None:
        self._ops, self._gpu, self._workers = ops, gpu, workers
        self._numpy = _Reference(network, capacity, workers)
        self._numpy.ngrams = {part: rows.reader for part, rows in state.ngrams.items()}
        self._passed: set[Hashable] = set()  # forms of launches
        self._followed: set[Hashable] = set()  # the parts whose state numpy keeps too, by repeating every step
        self._expert_inputs: dict[Experts, list[Array]] = {}  # the row on which a layer was first compared
        self._edges = cache(_edges)

    def begin(self, span: Span) -> None:
        """Before each step."""
        self._span = replace(span, tokens=span.tokens[:_ROWS])
        self._last_row = slice(len(self._span.tokens) - 1, len(self._span.tokens))

    def compare_samples(self, span: Span, outcome: Outcome) -> None:
        assert outcome.logits is not None
        with self._workers.engaged():
            if list(outcome.choices) != verify_span(span, outcome.logits):
                raise _refusal(self._gpu, "the sampler")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._run, name)

    def _run(self, name: str, *arguments: Any, **options: Any) -> Any:
        arguments = tuple(cache(value) if callable(value) else value for value in arguments)  # a branch runs once
        if (experts := _experts_among(arguments)) and experts in self._expert_inputs:
            # With the same row as before, numpy already has the answer for any new form. The row before it is made
            # the same too, so that their routes pair up.
            last_rows = slice(max(self._last_row.start - 1, 0), self._last_row.stop)
            for field, row in zip(_quantized_fields(arguments), self._expert_inputs[experts], strict=True):
                field[last_rows].copy_(torch.from_numpy(row))
        with recording() as launches:
            result = getattr(self._ops, name)(*arguments, **options)
        untried = {form: kernel for form, kernel in launches.items() if form not in self._passed}
        stateful = {value for value in (*arguments, *options.values()) if hasattr(value, "state")}
        if untried and self._span.start == 0:
            self._followed |= stateful
        needed = stateful <= self._followed if stateful else bool(untried)
        if needed:
            if not self._agrees(name, arguments, options, result):
                kernels = ", ".join(dict.fromkeys((untried or launches).values()))
                raise _refusal(self._gpu, f"the operation {name} (kernels: {kernels})")
            self._passed.update(launches)
        return result

    def _agrees(self, name: str, arguments: Sequence[Any], options: dict[str, Any], result: Any) -> bool:
        """Rows are independent, and so are a product's outputs, so a few of them stand for the rest."""
        experts = _experts_among(arguments)  # which numpy must decode for each row
        rows = self._last_row if experts else slice(len(self._span.tokens))
        inputs, got = [self._on_host(value, rows) for value in arguments], self._on_host(result, rows)
        if experts:
            self._expert_inputs[experts] = [field.copy() for field in _quantized_fields(inputs)]
        with self._workers.engaged():
            if name == "matmul":
                x, matrix = inputs
                edges, columns = self._edges(matrix)
                wanted, got = self._numpy.matmul(x, edges), got[:, columns]
            else:
                named = {key: self._on_host(value, rows) for key, value in options.items()}
                wanted = getattr(self._numpy, name)(*inputs, **named)
        return _same(got, wanted)

    def _on_host(self, value: Any, rows: slice) -> Any:
        """An argument or a result, as numpy's operations take and give it."""
        if isinstance(value, Tensor):
            return (value[rows] if value.ndim > 1 else value).cpu().numpy()
        if isinstance(value, Batch):
            return [self._span]
        if isinstance(value, tuple | list):
            items = [self._on_host(item, rows) for item in value]
            return getattr(value, "_make", tuple)(items)
        if callable(value):
            return lambda: self._on_host(value(), rows)
        return value


class _CheckedVisionOps:
    """As `CheckedOps`, for a vision encoder. The image is small, so numpy repeats all its patches."""

    def __init__(self, ops: GpuVisionOps, gpu: GpuDevice, workers: Workers) -> None:
        self._ops, self._gpu, self._workers = ops, gpu, workers
        self._numpy = CpuVisionOps(workers)
        self._passed: set[Hashable] = set()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._run, name)

    def _run(self, name: str, *arguments: Any) -> Any:
        with recording() as launches:
            result = getattr(self._ops, name)(*arguments)
        if untried := {form: kernel for form, kernel in launches.items() if form not in self._passed}:
            inputs, got = _copied_to_host(arguments), _copied_to_host(result)
            if name == "matmul":
                edges, columns = _edges(inputs[1])
                inputs, got = (inputs[0], edges), got[:, columns]
            with self._workers.engaged():
                if not _same(got, getattr(self._numpy, name)(*inputs)):
                    kernels = ", ".join(dict.fromkeys(untried.values()))
                    raise _refusal(self._gpu, f"the vision encoder's operation {name} (kernels: {kernels})")
            self._passed.update(launches)
        return result


def check_encoder(encoder: GpuEncoder, gpu: GpuDevice, workers: Workers) -> None:
    encoder.encode(encoder.sample_image(), lambda ops: cast(GpuVisionOps, _CheckedVisionOps(ops, gpu, workers)))


def _copied_to_host(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_copied_to_host, value))
    return value.cpu().numpy() if isinstance(value, Tensor) else value


def _same(got: Any, wanted: Any) -> bool:
    pairs = list(zip(_arrays(got), _arrays(wanted), strict=True))
    if not all(np.isfinite(array).all() for _, array in pairs):
        return True  # the weights are at fault, and a request will say so
    # A GPU leaves out the forms of quantized activations that no matrix reads.
    return all(np.array_equal(ours, theirs) for ours, theirs in pairs if ours.size)


def _refusal(gpu: GpuDevice, what: str) -> NumericsError:
    return NumericsError(
        f"The {gpu.name} failed its check: {what} differs from numpy, so answers would be wrong. "
        "Update the GPU's driver, try another release of torch and Triton, or pass --device cpu."
    )


def _edges(matrix: Matrix) -> tuple[Matrix, Array]:
    """The first and the last outputs of each part, as a matrix of their own, and their columns in the whole."""
    parts, ranges, first = [], [], 0
    for part in matrix.parts:
        outputs = np.arange(first, first + part.shape[-2])
        ends = [slice(None)] if len(outputs) <= 2 * _OUTPUTS else [slice(_OUTPUTS), slice(-_OUTPUTS, None)]
        parts += [part.rows(end) for end in ends]
        ranges += [outputs[end] for end in ends]
        first += len(outputs)
    columns = np.concatenate(ranges)
    bias = Vector(matrix.bias.values[columns]) if matrix.bias else None
    return replace(matrix, parts=tuple(parts), bias=bias), columns


def _experts_among(arguments: Iterable[Any]) -> Experts | None:
    return next((value for value in arguments if isinstance(value, Experts)), None)


def _quantized_fields(arguments: Iterable[Any]) -> list[Any]:
    return [field for value in arguments if isinstance(value, Quantized) for field in value]


def _arrays(value: Any) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _arrays(item)
