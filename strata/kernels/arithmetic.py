"""Elementary functions and quantizers, step for step as in cpu/arithmetic.py, which documents them."""

import triton
import triton.language as tl

from strata.kernels.constants import (
    ATANH,
    CLAMPED_LIMIT,
    CLAMPED_SLOPE,
    COS,
    EXP2,
    FIXED_ONE,
    GELU_CUBIC,
    GELU_LINEAR,
    LAST_INDEX,
    LN_2,
    LOG2_E,
    NORM_TINY,
    RADIANS_PER_TICK,
    ROUNDER,
    ROUNDER_BITS,
    SIN,
    SQRT_HALF_BITS,
    TINY,
    UNCAPPED,
)


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def over(numerator: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(x.shape, numerator, tl.float32), x)


@triton.constexpr_function
def _length(values: tuple[float, ...]) -> int:
    return len(values)


@triton.constexpr_function
def halvings(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def column_of(table: tl.tuple, index: tl.constexpr) -> tl.tuple:
    """One item of each tuple in a tuple."""
    items: tl.tuple = ()
    for i in tl.static_range(len(table)):
        items += (table[i][index],)
    return items


@triton.jit
def side_by_side(parts: tl.tuple) -> tl.tensor:
    """Stack a power of two of tensors along new last axes of length two, so that one reduction serves them all."""
    for _ in tl.static_range(halvings(len(parts))):
        pairs: tl.tuple = ()
        for i in tl.static_range(len(parts) // 2):
            pairs += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = pairs
    return parts[0]


@triton.jit
def polynomial(x: tl.tensor, coefficients: tl.constexpr) -> tl.tensor:
    total = x * coefficients[0] + coefficients[1]
    for i in tl.static_range(2, _length(coefficients)):
        total = total * x + coefficients[i]
    return total


@triton.jit
def rounded(x: tl.tensor) -> tl.tensor:
    return as_bits(x + ROUNDER) - ROUNDER_BITS


@triton.jit
def two_to(n: tl.tensor) -> tl.tensor:
    return as_float(n + 127 << 23)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    x = tl.maximum(x, -127.0, propagate_nan=tl.PropagateNan.ALL)
    x = tl.minimum(x, 128.0, propagate_nan=tl.PropagateNan.ALL)
    return polynomial(x - (x + ROUNDER - ROUNDER), EXP2) * two_to(rounded(x))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return exp2(x * LOG2_E)


@triton.jit
def log_ratio(z: tl.tensor) -> tl.tensor:
    return polynomial(z * z, ATANH) * z


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    exponent = as_bits(x) - SQRT_HALF_BITS >> 23
    mantissa = as_float(as_bits(x) - (exponent << 23))
    return exponent.to(tl.float32) * LN_2 + log_ratio(tl.div_rn(mantissa - 1.0, mantissa + 1.0))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, 1.0 + exp(-x))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return over(1.0, 1.0 + exp(-x))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        logit = gate
    elif ACTIVATION == "gelu":
        logit = gate * (gate * gate * GELU_CUBIC + GELU_LINEAR)
    else:
        gate = tl.minimum(gate, CLAMPED_LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.minimum(up, CLAMPED_LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.maximum(up, -CLAMPED_LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1.0
        logit = gate * CLAMPED_SLOPE
    return tl.div_rn(gate, 1.0 + exp(-logit)) * up


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    tanh = sigmoid(tl.div_rn(x + x, tl.full(x.shape, cap, tl.float32))) * 2.0 - 1.0
    return tl.where(tl.abs(x) < UNCAPPED, tanh * cap, x)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = exp(-tl.abs(x))
    return tl.where(x < 0, 0.0, x) + tl.where(small < 0.375, log_ratio(tl.div_rn(small, small + 2.0)), log(small + 1.0))


@triton.jit
def cos_sin(position: tl.tensor, rates: tl.tensor) -> tl.tuple:
    ticks = (position.to(tl.int64) * rates >> 32).to(tl.int32)
    quarter = ticks + (1 << 29) >> 30
    x = (ticks - (quarter << 30)).to(tl.float32) * RADIANS_PER_TICK
    cos, sin = polynomial(x * x, COS), polynomial(x * x, SIN) * x
    cos, sin = tl.where(quarter & 1 != 0, -sin, cos), tl.where(quarter & 1 != 0, cos, sin)
    return tl.where(quarter & 2 != 0, -cos, cos), tl.where(quarter & 2 != 0, -sin, sin)


@triton.jit
def fixed(x: tl.tensor) -> tl.tensor:
    return (x * FIXED_ONE).to(tl.int64)


@triton.jit
def unfixed(total: tl.tensor) -> tl.tensor:
    return total.to(tl.float32) * (1 / FIXED_ONE)


@triton.jit
def peak(x: tl.tensor, axis: tl.constexpr, floor: tl.constexpr = TINY) -> tl.tensor:
    """Along one axis, or all for None. Compared as integers, since a float maximum would drop a NaN."""
    least = as_bits(tl.full((), floor, tl.float32))
    return as_float(tl.maximum(tl.max(as_bits(x) & 0x7FFFFFFF, axis, keep_dims=axis is not None), least))


@triton.jit
def binade(x: tl.tensor) -> tl.tensor:
    return as_float(as_bits(x) & 0x7F800000)


@triton.jit
def over_binade(x: tl.tensor) -> tl.tensor:
    """1 / binade(x) for x >= TINY, exactly and without the latency of a division."""
    return as_float(0x7F800000 - (as_bits(x) & 0x7F800000)) * 0.5


@triton.jit
def quantize(x: tl.tensor, top: tl.tensor, limit: tl.constexpr) -> tl.tuple:
    """int32 codes and their step, given the peak of x."""
    return rounded(x * over(limit, top)), top * (1 / limit)


@triton.jit
def split_bytes(codes: tl.tensor) -> tl.tuple:
    """int8 high and low, with codes = 256 * high + low."""
    return (codes + 128 >> 8).to(tl.int8), codes.to(tl.int8)


@triton.jit
def norm_factors(x: tl.tensor, axis: tl.constexpr, epsilon: tl.tensor, length: tl.constexpr) -> tl.tuple:
    """The RMSNorm of `length` values, padded with zeros, is x * first * second * weight."""
    return norm_factors_of_parts((x,), axis, epsilon, length)


@triton.jit
def norm_factors_of_parts(parts: tl.tuple, axis: tl.constexpr, epsilon: tl.tensor, length: tl.constexpr) -> tl.tuple:
    shrink = over_binade(peak(largest(parts), axis, NORM_TINY))
    squares = tl.zeros(parts[0].shape, tl.int64)
    for i in tl.static_range(len(parts)):
        y = parts[i] * shrink
        squares += fixed(y * y)
    total = unfixed(tl.sum(squares, axis, keep_dims=axis is not None))
    mean = tl.div_rn(total, tl.full(total.shape, length, tl.float32))
    return shrink, over(1.0, tl.sqrt_rn(mean + epsilon * shrink * shrink))


@triton.jit
def largest(parts: tl.tuple) -> tl.tensor:
    """The greatest magnitude at each place of some tensors, compared as in `peak`."""
    top = as_bits(parts[0]) & 0x7FFFFFFF
    for i in tl.static_range(1, len(parts)):
        top = tl.maximum(top, as_bits(parts[i]) & 0x7FFFFFFF)
    return as_float(top)


@triton.jit
def ordered(x: tl.tensor) -> tl.tensor:
    bits = as_bits(x + 0.0)
    return bits ^ bits >> 31 & 0x7FFFFFFF


@triton.jit
def unordered(key: tl.tensor) -> tl.tensor:
    return as_float(key ^ key >> 31 & 0x7FFFFFFF)


@triton.jit
def ranking_key(x: tl.tensor, index: tl.tensor) -> tl.tensor:
    return ordered(x).to(tl.int64) << 32 | (index ^ LAST_INDEX).to(tl.int64)


@triton.jit
def key_value(key: tl.tensor) -> tl.tensor:
    return unordered((key >> 32).to(tl.int32))


@triton.jit
def key_index(key: tl.tensor) -> tl.tensor:
    return (key & LAST_INDEX ^ LAST_INDEX).to(tl.int32)
