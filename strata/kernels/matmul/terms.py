"""The sum that defines a matrix product, shared by the kernels for few rows, for more, and for long steps.

Quantized weights: each group's integer dot product s gives the term round(s * (dw * dx)), and a type with offsets
gives another from the group's sum of activations. Terms are added as int32, with the rounder's bits still in them.
Wide weights: three int32 sums of byte products (high by high, high by low, low by low).
Either way the order of the sum, and so any tiling, is free.
"""

import triton
import triton.language as tl

from strata.kernels.arithmetic import as_bits, sigmoid, two_to
from strata.kernels.constants import FINE, ROUNDER, ROUNDER_BITS
from strata.kernels.decode import row_exponents


@triton.jit
def term(exact: tl.tensor, dw: tl.tensor, dx: tl.tensor, fine: tl.constexpr) -> tl.tensor:
    """A `fine` sum counts FINE-ths. Dividing dw instead is exact wherever the term is not 0 anyway."""
    if fine:
        dw = dw * (1 / FINE)
    return as_bits(exact.to(tl.float32) * (dw * dx) + ROUNDER)


@triton.jit
def offset_term(sums: tl.tensor, scale: tl.tuple, dx: tl.tensor, halves: tl.constexpr) -> tl.tensor:
    """From the activations' two int16 sums, read as one word, and what decode_scale gave for the offsets."""
    first, second = sums << 16 >> 16, sums >> 16
    return term(first * scale[0] + second * scale[1] if halves else first + second, scale[2], dx, False)


@triton.jit
def load_unit(units: tl.tensor, scheme: tl.constexpr) -> tl.tensor:
    """The one of a row's two units that goes with these weights."""
    return tl.load(units + (1 if scheme.codes == "wide" else 0))


@triton.jit
def add_up(totals: tl.tuple) -> tl.tensor:
    """The terms' total, or the three of wide weights as one int64."""
    total = totals[0]
    if len(totals) == 3:
        total = (total.to(tl.int64) << 16) + (totals[1].to(tl.int64) << 8) + totals[2].to(tl.int64)
    return total


@triton.jit
def scale_back(
    total: tl.tensor, groups: tl.constexpr, exponent: tl.tensor, unit: tl.tensor, scheme: tl.constexpr
) -> tl.tensor:
    """The product, from the total of `groups` groups. The rounder's bits come off here, modulo 2**32."""
    if scheme.codes != "wide":
        terms: tl.constexpr = 2 * groups if scheme.offset_reach else groups
        total -= (terms * ROUNDER_BITS + 2**31) % 2**32 - 2**31
    return total.to(tl.float32) * two_to(exponent) * unit


@triton.jit
def store_product(
    x: tl.tuple,
    total: tl.tensor,
    row: tl.tensor,
    real: tl.tensor,
    column: tl.tensor,
    matrix: tl.tuple,
    gated: tl.tensor,
    result: tl.tuple,
    layout: tl.constexpr,
    ROW_USES: tl.constexpr,
) -> None:
    """Scale a tile of totals back and write its `real` rows. `row` is [rows, 1], and `column` [1, outputs]."""
    scheme: tl.constexpr = layout.scheme
    G: tl.constexpr = layout.groups
    base, outputs = matrix
    out, first_column, pitch = result
    exponent = row_exponents(base, tl.minimum(column, outputs - 1), layout)
    product = scale_back(total, G, exponent, load_unit(x.units + row // ROW_USES * 2, scheme), scheme)
    at, inside = row.to(tl.int64) * pitch + first_column + column, (column < outputs) & real
    tl.store(out + at, product if gated is None else sigmoid(product) * tl.load(gated + at, inside, 0.0), inside)
