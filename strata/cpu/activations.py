"""Quantizing activations for matrix products: to the floats that BLAS reads, or to the integers that a GPU does."""

from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, binade, const, f32, in_steps, quantize, split_bytes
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
    """Quantize f32 [rows, inputs] to one form, laid out as `multiply_slab` reads it."""
    x = _padded(x)
    if form == "wide":
        return np.concatenate(quantize(x, numerics.WIDE), axis=1, dtype=np.float64)
    exact, scales, unit = _in_group_steps(x)
    if form == "fine":
        return np.concatenate([_round_finely(exact), scales, unit], axis=1)
    codes = np.rint(exact, exact)
    return np.concatenate([codes, scales, _half_sums(codes), unit], axis=1)


def quantize_activations(x: Array) -> Quantized[Array]:
    """Quantize f32 [rows, inputs] to all three forms, as integers."""
    x = _padded(x)
    exact, scales, unit = _in_group_steps(x)
    codes = np.rint(exact)
    rests = _round_finely(exact)
    rests -= codes
    rests *= const(float(numerics.FINE))
    wide, wide_unit = quantize(x, numerics.WIDE)
    return Quantized(
        codes=codes.astype(np.int8),
        rests=rests.astype(np.int8),
        scales=scales,
        sums=_half_sums(codes).astype(np.int16).reshape(len(x), -1, 2),
        wide=split_bytes(wide).swapaxes(0, 1).copy(),
        units=np.concatenate([unit, wide_unit], axis=1),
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


def _padded(x: Array) -> Array:
    if spare := -x.shape[1] % numerics.GROUP:
        return np.concatenate([x, np.zeros((len(x), spare), f32)], axis=1)
    return x


def _in_group_steps(x: Array) -> tuple[Array, Array, Array]:
    """The unrounded int8 codes of x, its groups' scales, and each row's unit.

    The unit is the binade of the row's peak, and the scales are divided by it.
    """
    rows = len(x)
    bits = np.abs(x).ravel().view(np.int32)  # magnitudes order like their bits, on which numpy is far quicker
    tops = np.maximum(np.maximum.reduceat(bits, _group_starts(len(bits))).view(f32), const(numerics.TINY))
    unit = binade(np.maximum.reduce(tops.reshape(rows, -1), axis=1, keepdims=True))
    exact, steps = in_steps(x.reshape(-1, numerics.GROUP), numerics.NARROW, tops[:, None])
    return exact.reshape(rows, -1), steps.reshape(rows, -1) / unit, unit


def _round_finely(exact: Array) -> Array:
    """To multiples of 1 / FINE, in place. That is each code plus its rest."""
    rounder = const(numerics.ROUNDER / numerics.FINE)
    exact += rounder
    exact -= rounder
    return exact


def _half_sums(codes: Array) -> Array:
    return np.asarray(codes.reshape(-1, len(_HALF)) @ _HALF).reshape(len(codes), -1)


@lru_cache(maxsize=16)
def _group_starts(values: int) -> Array:
    return np.arange(0, values, numerics.GROUP)
