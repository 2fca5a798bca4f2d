"""The operations of a vision encoder on numpy."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.cpu.activations import quantize_activations, take_rows
from strata.cpu.arithmetic import (
    Array,
    activate,
    binade,
    cos_sin,
    exp,
    f32,
    fixed,
    normalize,
    peak,
    polynomial,
    quantize,
    rounded,
    two_to,
    unfixed,
)
from strata.cpu.matmul import multiply
from strata.cpu.weights import DecodedSlabs, slabs
from strata.cpu.workers import Workers
from strata.ops import Matrix, Quantized, Vector
from strata.ops.vision import Gelu, Heads, LayerNorm

_TASK_VALUES = 1 << 16  # few enough to stay in the processor's cache
_PRODUCT_ROWS = 2048  # a product's temporaries are several times its result
_QUERIES = 512  # in one task


class CpuVisionOps:
    """Weights are decoded from the file for each product. With so many rows, that is little of its time."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def array(self, values: NDArray[Any]) -> Array:
        return values

    def scale_pixels(self, pixels: Array, scale: Vector, shift: Vector) -> Quantized[Array]:
        return self._quantized(pixels, lambda rows: rows.astype(f32) * scale.values + shift.values)

    def interpolate(self, table: Vector, corners: Array, weights: Array) -> Array:
        total = np.zeros((len(corners), table.values.shape[1]), f32)
        for corner in range(4):
            total += table.values[corners[:, corner]] * weights[:, corner, None]
        return total

    def quantize(self, x: Array) -> Quantized[Array]:
        return self._quantized(x, lambda rows: rows)

    def matmul(self, x: Quantized[Array], matrix: Matrix) -> Array:
        out = np.empty((len(x.units), matrix.outputs), f32)
        wanted, uncached = slabs(matrix), DecodedSlabs(0, evict=False)
        for rows in _slices(len(out), _PRODUCT_ROWS):
            blocks = [(range(len(out[rows])), wanted)]
            out[rows] = multiply(take_rows(x, rows), blocks, matrix.outputs, uncached, self._workers)
        return out

    def add_bias(self, x: Array, bias: Vector) -> Array:
        return np.asarray(x + bias.values)

    def add_norm(self, x: Array, y: Array, bias: Vector, norm: LayerNorm) -> tuple[Array, Quantized[Array]]:
        total = x + (y + bias.values)
        return total, self._quantized(total, lambda rows: layer_norm(rows, norm))

    def final_norm(self, x: Array, y: Array, bias: Vector, norm: LayerNorm) -> Array:
        return np.concatenate(self._by_rows(x + (y + bias.values), lambda rows: layer_norm(rows, norm)))

    def gelu(self, x: Array, bias: Vector, form: Gelu) -> Quantized[Array]:
        return self._quantized(x, lambda rows: gelu(rows + bias.values, form))

    def attend(self, qkv: Array, bias: Vector, heads: Heads, tiles: int, rope: tuple[Array, Array] | None) -> Array:
        qkv = qkv.reshape(tiles, -1, 3, heads.count, heads.width)
        biases = bias.values.reshape(3, heads.count, heads.width)
        count = qkv.shape[1]
        turns = rope and np.concatenate([cos_sin(axis, rope[1]) for axis in rope[0][:count].T], axis=-1)
        out = np.empty((tiles, count, heads.count, heads.width), f32)

        def work(task: tuple[int, int]) -> None:
            tile, head = task
            queries, keys, values = (qkv[tile, :, :, head] + biases[:, head]).swapaxes(0, 1)
            if turns is not None:
                queries, keys = _rotate(queries, *turns), _rotate(keys, *turns)
            segments = [_Segment(keys[part], values[part]) for part in _slices(count, numerics.PATCH_SEGMENT)]
            for rows in _slices(count, _QUERIES):
                out[tile, rows, head] = _attend(queries[rows], segments, heads.query_scale)

        self._workers.map(work, list(product(range(tiles), range(heads.count))))
        return out.reshape(tiles * count, -1)

    def _quantized(self, x: Array, function: Callable[[Array], Array]) -> Quantized[Array]:
        parts = self._by_rows(x, lambda rows: quantize_activations(function(rows)))
        return Quantized(*map(np.concatenate, zip(*parts, strict=True)))

    def _by_rows(self, x: Array, function: Callable[[Array], Any]) -> list[Any]:
        return self._workers.map(function, [x[rows] for rows in _slices(len(x), max(_TASK_VALUES // x.shape[1], 1))])


def layer_norm(x: Array, norm: LayerNorm) -> Array:
    unit = binade(peak(x))
    mean = unfixed(fixed(x * (f32(1) / unit)).sum(axis=-1, keepdims=True)) / f32(x.shape[-1]) * unit
    return np.asarray(normalize(x - mean, norm.weight.values, norm.epsilon) + norm.bias.values)


def gelu(x: Array, form: Gelu) -> Array:
    if form == "tanh":
        return activate(x, np.ones((), f32), "gelu")
    t = f32(1) / (np.abs(x) * f32(numerics.NORMAL_TAIL_SLOPE) + f32(1))
    tail = polynomial(t, numerics.NORMAL_TAIL) * t * exp(x * x * f32(-0.5))
    return np.asarray(x * np.where(x < 0, tail, f32(1) - tail))


class _Segment:
    """Keys as int16 with one scale for all, and values as int8 with a scale for each column."""

    def __init__(self, keys: Array, values: Array) -> None:
        codes, self.key_scale = quantize(keys.reshape(-1), numerics.WIDE)
        high, low = _split_bytes(codes.reshape(keys.shape))
        self.high, self.crossed = high.T, np.hstack([low, high]).T
        codes, scales = quantize(values.T, numerics.NARROW)
        # A last column of ones makes the product sum the weights too.
        self.values = np.vstack([codes, np.ones(len(values))]).T
        self.value_scales = np.append(scales, f32(1))


def _attend(queries: Array, segments: list[_Segment], query_scale: float) -> Array:
    """BLAS only adds integers that its floats hold: below 2**24 for the scores' two parts, and 2**53 for the values."""
    codes, scales = quantize(queries, numerics.WIDE)
    high, low = _split_bytes(codes)
    shifted, crossed, scales = high * f32(256), np.hstack([high, low]), scales * f32(query_scale)
    top = np.full((len(queries), 1), numerics.NO_SCORE, f32)
    total = np.zeros((len(queries), queries.shape[1] + 1), f32)
    for segment in segments:
        scores = shifted @ segment.high
        scores += crossed @ segment.crossed
        scores *= scales * segment.key_scale
        own_top = np.ceil(scores.max(axis=1, keepdims=True))
        scores -= own_top
        mixed = (_weights(scores).astype(np.float64) @ segment.values).astype(f32) * segment.value_scales
        new_top = np.maximum(top, own_top)
        total = total * _rescaling(top, new_top) + mixed * (_rescaling(own_top, new_top) + (own_top - own_top))
        top = new_top
    return np.asarray(total[:, :-1] / total[:, -1:] + f32(0))


def _weights(x: Array) -> Array:
    """round(WIDE * 2**x), for x <= 0."""
    x = np.maximum(x, f32(numerics.LEAST_PATCH_SCORE), out=x)
    whole = rounded(x)
    x -= whole.astype(f32)
    weights = polynomial(x, numerics.PATCH_EXP2)
    weights.view(np.int32)[...] += whole << 23
    return np.rint(weights, out=weights)


def _rescaling(top: Array, new_top: Array) -> Array:
    return two_to(np.maximum(top - new_top, f32(-127)).astype(np.int32))


def _split_bytes(codes: Array) -> tuple[Array, Array]:
    high = np.floor((codes + f32(128)) * f32(1 / 256))
    return high, codes - high * f32(256)


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = np.split(x, 2, axis=1)
    return np.hstack([first * cos - second * sin, second * cos + first * sin])


def _slices(count: int, size: int) -> list[slice]:
    return [slice(first, first + size) for first in range(0, count, size)]
