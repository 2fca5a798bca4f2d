"""Exact products of decoded weights and quantized activations. BLAS only ever adds integers that its floats hold."""

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, f32
from strata.cpu.decode import Groups
from strata.ops import Operand

_BLOCK_TERMS = 1 << 17  # terms in flight: enough to outweigh a call's overhead, few enough to stay in cache
_BLOCK_WEIGHTS = 1 << 19


def product(x: Operand[Array], weights: Groups) -> Array:
    """f32 [rows, outputs].

    Quantized: each group's integer dot product s gives the term round(s * (dw * dx)), and its sum of codes another
    for a type with offsets. Terms are added as int32, so no blocking can change a bit.
    Wide: one exact integer dot product a row.
    """
    if weights.scales is None:
        codes = x.wide[:, 0].astype(np.float64) * 256 + x.wide[:, 1]
        total = codes @ weights.codes.astype(np.float64).T + 0.0
        return np.asarray(total.astype(f32) * weights.units * x.units[:, 1:])

    rows, (groups, outputs) = len(x.codes), weights.scales.shape
    codes = x.codes.reshape(rows, groups, -1).transpose(1, 0, 2).astype(f32, order="C")
    dx = x.scales.T[:, :, None]
    total = np.zeros((rows, outputs), np.int32)
    stride = min(max(min(_BLOCK_TERMS // total.size, _BLOCK_WEIGHTS // (outputs * numerics.GROUP)), 1), groups)
    dots, scales = np.empty((2, stride, rows, outputs), f32)

    def add_terms(exact: Array, dw: Array, block: slice) -> None:
        exact *= np.multiply(dw[block, None], dx[block], out=scales[: len(exact)])
        exact += f32(numerics.ROUNDER)
        terms = exact.view(np.int32)
        np.add(total, terms[0] if len(terms) == 1 else terms.sum(axis=0, dtype=np.int32), out=total)

    for first in range(0, groups, stride):
        block, out = slice(first, first + stride), dots[: groups - first]
        np.matmul(codes[block], weights.codes[block].astype(f32).transpose(0, 2, 1), out=out)
        add_terms(out, weights.scales, block)
        if weights.offset_scales is not None:
            sums = x.sums[:, block].transpose(1, 0, 2).astype(f32)
            if weights.offset_steps is None:
                out[...] = sums.sum(axis=-1, keepdims=True)
            else:
                np.matmul(sums, weights.offset_steps[block].astype(f32).transpose(0, 2, 1), out=out)
            add_terms(out, weights.offset_scales, block)

    count = groups * (1 if weights.offset_scales is None else 2)
    total -= np.int64(count * numerics.ROUNDER_BITS).astype(np.int32)
    return np.asarray(total.astype(f32) * weights.units * x.units[:, :1])
