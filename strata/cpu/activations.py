"""Quantizing activations for matrix products: to the floats that BLAS reads, or to the integers that a GPU does."""

from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, binade, const, f32, in_steps, peak, split_bytes
from strata.ops import Quantized

Form = Literal["narrow", "fine", "wide"]
"""What a type of weights reads: int8 codes, those with their rests, or int16 codes."""

_HALF = np.ones(numerics.GROUP // 2, f32)


class Deferred(NamedTuple):
    """f32 rows that stand in for `Quantized` ones. A product quantizes them, to the one form that it reads."""

    rows: Array


Inputs = TypeVar("Inputs", Quantized[Array], Deferred)


def take_rows(x: Inputs, rows: Array | slice) -> Inputs:
    return type(x)(*(field[rows] for field in x))


def to_factors(x: Array, form: Form) -> Array:
    """Quantize f32 [rows, inputs] to one of `Product.factors`.

    Scales are divided by the binade of the row's peak, which becomes its unit.
    """
    rows, inputs = x.shape
    if spare := -inputs % numerics.GROUP:
        x = np.concatenate([x, np.zeros((rows, spare), f32)], axis=1)
    if form == "wide":
        factors = np.empty((rows, x.shape[1] + 1))
        codes, factors[:, -1:] = in_steps(x, numerics.WIDE, peak(x))
        factors[:, :-1] = np.rint(codes, codes)
        return factors

    tops = _group_peaks(x)
    unit = binade(np.maximum.reduce(tops, axis=1))
    codes, steps = in_steps(x.reshape(rows, -1, numerics.GROUP), numerics.NARROW, tops)
    codes, scales = codes.reshape(rows, -1), steps.reshape(rows, -1) / unit
    if form == "fine":
        rounder = const(numerics.ROUNDER / numerics.FINE)
        codes += rounder
        codes -= rounder
        return np.concatenate([codes, scales, unit], axis=1)
    np.rint(codes, codes)
    sums = codes.reshape(-1, len(_HALF)) @ _HALF
    return np.concatenate([codes, scales, sums.reshape(rows, -1), unit], axis=1)


def quantize_activations(x: Array) -> Quantized[Array]:
    """All three forms of f32 [rows, inputs], as integers."""
    narrow, fine, wide = to_factors(x, "narrow"), to_factors(x, "fine"), to_factors(x, "wide")
    groups = numerics.whole_groups(x.shape[1])
    inputs = groups * numerics.GROUP
    codes = narrow[:, :inputs]
    return Quantized(
        codes=codes.astype(np.int8),
        rests=((fine[:, :inputs] - codes) * const(float(numerics.FINE))).astype(np.int8),
        scales=narrow[:, inputs : inputs + groups].copy(),
        sums=narrow[:, inputs + groups : -1].astype(np.int16).reshape(-1, groups, 2),
        wide=split_bytes(wide[:, :-1]).swapaxes(0, 1).copy(),
        units=np.concatenate([narrow[:, -1:], wide[:, -1:]], axis=1, dtype=f32),
    )


def unpack_factors(x: Quantized[Array], form: Form) -> Array:
    """What `to_factors` gives, from activations that are already integers."""
    if form == "wide":
        planes = x.wide.astype(f32)
        return np.concatenate([planes[:, 0] * const(256.0) + planes[:, 1], x.units[:, 1:]], axis=1, dtype=np.float64)
    if form == "fine":
        codes = x.rests * const(1 / numerics.FINE) + x.codes
        return np.concatenate([codes, x.scales, x.units[:, :1]], axis=1)
    return np.concatenate([x.codes, x.scales, x.sums.reshape(len(x.sums), -1), x.units[:, :1]], axis=1, dtype=f32)


def _group_peaks(x: Array) -> Array:
    """The `peak` of each group, [rows, groups, 1]. Magnitudes order like their bits, on which numpy is far quicker."""
    bits = np.abs(x).ravel().view(np.int32)
    peaks = np.maximum.reduceat(bits, _group_starts(len(bits))).view(f32)
    return np.asarray(np.maximum(peaks, const(numerics.TINY)).reshape(len(x), -1, 1))


@lru_cache(maxsize=16)
def _group_starts(values: int) -> Array:
    return np.arange(0, values, numerics.GROUP)
