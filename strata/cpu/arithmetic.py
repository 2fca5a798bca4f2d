"""Elementary functions and quantizers, from single f32 operations and integer sums. The kernels mirror them."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.errors import NumericsError

if TYPE_CHECKING:  # helper processes import this module, so it imports little
    from strata.ops import Activation

Array = NDArray[Any]
f32 = np.float32


@lru_cache(maxsize=1024, typed=True)
def const(value: float) -> Array:
    """An f32, or an int32 for an int. On a short row, numpy takes twice as long with a scalar as with this array."""
    array = np.array(value, np.int32 if isinstance(value, int) else f32)
    array.flags.writeable = False
    return array


def require_ieee() -> None:
    """Fail if some library has switched this thread to flushing subnormals or to another rounding."""
    least = np.array([1, 1], np.int32).view(f32)
    ties = np.array([0.5, 1.5], f32) + f32(numerics.ROUNDER) - f32(numerics.ROUNDER)
    if (least + least).view(np.int32).tolist() != [2, 2] or ties.tolist() != [0, 2]:
        raise NumericsError(
            "This process flushes subnormal floats to zero or does not round to nearest, which would change the "
            "logits. Remove the call (such as torch.set_flush_denormal) or the -ffast-math library that set this."
        )


@lru_cache
def _constants(values: tuple[float, ...]) -> list[Array]:
    return [const(float(value)) for value in values]


def polynomial(x: Array, coefficients: tuple[float, ...]) -> Array:
    """Horner's rule, rounding after every product and every sum."""
    first, *middle, last = _constants(coefficients)
    total: Array = x * first
    for coefficient in middle:
        total += coefficient
        total *= x
    total += last
    return total


def rounded(x: Array) -> Array:
    """int32: round half to even, for |x| <= 2**22."""
    return (x + const(numerics.ROUNDER)).view(np.int32) - const(numerics.ROUNDER_BITS)


def two_to(n: Array) -> Array:
    """f32 2**n for int32 n; 0 at -127 and infinity at 128."""
    return np.asarray((n + const(127)) << const(23)).view(f32)


def exp2(x: Array) -> Array:
    x = np.minimum(np.maximum(x, const(-127.0)), const(128.0))
    whole = np.rint(x)
    x -= whole
    power = polynomial(x, numerics.EXP2)
    whole += const(numerics.ROUNDER + 127)  # its low bits are now the exponent field of 2**whole
    power *= (whole.view(np.int32) << const(23)).view(f32)
    return power


def exp(x: Array) -> Array:
    return exp2(x * const(numerics.LOG2_E))


def log_ratio(z: Array) -> Array:
    """log((1 + z) / (1 - z)), for |z| < 0.18."""
    return np.asarray(polynomial(z * z, numerics.ATANH) * z)


def log(x: Array) -> Array:
    """The natural logarithm of normal, positive numbers."""
    exponent = (x.view(np.int32) - numerics.SQRT_HALF_BITS) >> 23
    mantissa = (x.view(np.int32) - (exponent << 23)).view(f32)
    return np.asarray(exponent.astype(f32) * f32(numerics.LN_2) + log_ratio((mantissa - f32(1)) / (mantissa + f32(1))))


def silu(x: Array) -> Array:
    return np.asarray(x / (const(1.0) + exp(-x)))


def sigmoid(x: Array) -> Array:
    return np.asarray(const(1.0) / (const(1.0) + exp(-x)))


def activate(gate: Array, up: Array, activation: "Activation") -> Array:
    if activation == "silu":
        return np.asarray(silu(gate) * up)
    if activation == "gelu":
        logit = gate * (gate * gate * f32(numerics.GELU_CUBIC) + f32(numerics.GELU_LINEAR))
    else:
        limit = f32(numerics.CLAMPED_LIMIT)
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit) + f32(1)
        logit = gate * f32(numerics.CLAMPED_SLOPE)
    return np.asarray(gate / (f32(1) + exp(-logit)) * up)


def soft_cap(x: Array, cap: float) -> Array:
    """cap * tanh(x / cap), where tanh(y) = 2 * sigmoid(2 * y) - 1."""
    tanh = sigmoid((x + x) / f32(cap)) * f32(2) - f32(1)
    return np.where(np.abs(x) < f32(numerics.UNCAPPED), tanh * f32(cap), x)


def softplus(x: Array) -> Array:
    """max(x, 0) + log(1 + exp(-|x|)), keeping the precision of small results."""
    small = exp(-np.abs(x))
    return np.where(x < 0, f32(0), x) + np.where(
        small < 0.375, log_ratio(small / (small + f32(2))), log(small + f32(1))
    )


def cos_sin(positions: Array, rates: Array) -> tuple[Array, Array]:
    """[rows, rates] each, given a position for each row, or for each row and rate.

    A rate is in 2**-64 turns, so integer overflow is the exact range reduction.
    """
    ticks = ((positions.astype(np.int64).reshape(len(positions), -1) * rates) >> 32).astype(np.int32)
    quarter = (ticks + (1 << 29)) >> 30
    x = (ticks - (quarter << 30)).astype(f32) * f32(numerics.RADIANS_PER_TICK)
    cos, sin = polynomial(x * x, numerics.COS), polynomial(x * x, numerics.SIN) * x
    cos, sin = np.where(quarter & 1, -sin, cos), np.where(quarter & 1, cos, sin)
    return np.where(quarter & 2, -cos, cos), np.where(quarter & 2, -sin, sin)


def fixed(x: Array) -> Array:
    """int64: x in units of 1 / FIXED_ONE, truncated."""
    return (x * const(numerics.FIXED_ONE)).astype(np.int64)


def unfixed(total: Array) -> Array:
    return total.astype(f32) * const(1 / numerics.FIXED_ONE)


def peak(x: Array, floor: float = numerics.TINY) -> Array:
    """The largest magnitude along the last axis, which is kept, and at least `floor`. A NaN wins."""
    return np.asarray(np.maximum.reduce(np.abs(x), axis=-1, keepdims=True, initial=floor))


def binade(x: Array) -> Array:
    """The power of two at or below |x|; infinity for a non-finite x."""
    return (x.view(np.int32) & const(0x7F800000)).view(f32)


def in_steps(x: Array, limit: int, top: Array) -> tuple[Array, Array]:
    """x in steps of which its peak, `top`, has `limit`, and what one step is worth."""
    return x * (const(float(limit)) / top), top * const(1 / limit)


def quantize(x: Array, limit: int) -> tuple[Array, Array]:
    """`in_steps` of the peak along the last axis, rounded to whole numbers that are still f32."""
    exact, step = in_steps(x, limit, peak(x))
    return np.rint(exact), step


def split_bytes(codes: Array) -> Array:
    """int8 [2, ...]: high and low bytes, with codes = 256 * high + low."""
    whole = codes.astype(np.int16)
    return np.stack([whole + 128 >> 8, whole]).astype(np.int8)


def join_bytes(planes: Array) -> Array:
    """The inverse of `split_bytes`. One plane is int8 codes."""
    if len(planes) == 1:
        return np.asarray(planes[0])
    whole = np.multiply(planes[0], 256, dtype=np.int16)
    whole += planes[1]
    return np.asarray(whole)


def normalize(x: Array, weight: Array, epsilon: float) -> Array:
    """RMS norm along the last axis."""
    shrink = 1.0 / _scalar_if_one(binade(peak(x, numerics.NORM_TINY)))
    y = x * shrink
    total = _scalar_if_one(np.add.reduce(fixed(y * y), axis=-1, keepdims=True))
    mean = f32(total) * (1 / numerics.FIXED_ONE) / x.shape[-1]
    y *= 1.0 / np.sqrt(mean + float(epsilon) * shrink * shrink)
    return np.asarray(y * weight)


def _scalar_if_one(x: Array) -> Any:
    """numpy rounds scalars as it does arrays, in a tenth of the time."""
    return x.flat[0] if x.size == 1 else x


def similarity_gate(keys: Array, queries: Array, value: Array) -> Array:
    """The value once for each stream, times the sigmoid of the signed root of its key . query / sqrt(width)."""
    rows, width = value.shape
    products = (keys * queries).reshape(rows, -1, width)
    unit = binade(peak(products))
    score = unfixed(fixed(products * (f32(1) / unit)).sum(axis=-1, keepdims=True)) * unit / np.sqrt(f32(width))
    root = np.sqrt(np.maximum(np.abs(score), f32(1e-6))) * np.sign(score)
    return np.asarray(sigmoid(root) * value[:, None]).reshape(keys.shape)


def ordered(x: Array) -> Array:
    """int32 keys that sort as the floats do, with -0 equal to +0."""
    bits = (x + const(0.0)).view(np.int32)
    return np.asarray(bits ^ (bits >> const(31) & const(0x7FFFFFFF)))


def best(x: Array, count: int) -> Array:
    """The indices of the `count` greatest values along the last axis: greatest first and, in a tie, the lower index."""
    if not count:
        return np.empty((*x.shape[:-1], 0), np.int64)
    keys = (~ordered(x)).astype(np.int64) << 32 | np.arange(x.shape[-1])  # distinct, and the least is the best
    if count < x.shape[-1]:
        keys.partition(count - 1)
        keys = keys[..., :count]
    keys.sort()
    return np.asarray(keys & 0x7FFFFFFF)
