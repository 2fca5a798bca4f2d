"""Quantizing activations for matrix products."""

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, binade, f32, in_steps, peak, quantize, sigmoid, silu
from strata.ops import Operand


def make_operand(x: Array) -> Operand[Array]:
    """Quantize f32 [rows, inputs]. Scales are divided by the binade of the row's peak, which becomes its unit."""
    rows, inputs = x.shape
    if spare := -inputs % numerics.GROUP:
        x = np.pad(x, ((0, 0), (0, spare)))
    exact, steps = in_steps(x.reshape(rows, -1, numerics.GROUP), numerics.NARROW)
    narrow = np.rint(exact)
    wide, wide_unit = quantize(x, numerics.WIDE)
    unit = binade(peak(x))
    codes, whole = narrow.astype(np.int8), wide.astype(np.int16)
    return Operand(
        codes=codes.reshape(rows, -1),
        rests=np.rint((exact - narrow) * f32(numerics.FINE)).astype(np.int8).reshape(rows, -1),
        scales=steps[..., 0] * (f32(1) / unit),
        sums=codes.reshape(rows, -1, 2, numerics.GROUP // 2).sum(axis=-1, dtype=np.int16),
        wide=np.stack([whole + 128 >> 8, whole], axis=1).astype(np.int8),
        units=np.hstack([unit, wide_unit]),
    )


def swiglu(gate_up: Array) -> Operand[Array]:
    width = gate_up.shape[1] // 2
    return make_operand(silu(gate_up[:, :width]) * gate_up[:, width:])


def gate_heads(x: Array, qkv: Array, width: int) -> Operand[Array]:
    """Each head of x times the sigmoid of the logits that follow its query in qkv."""
    logits = qkv[:, : 2 * x.shape[1]].reshape(len(x), -1, 2, width)[:, :, 1]
    return make_operand(x * sigmoid(logits.reshape(x.shape)))


def take_rows(x: Operand[Array], rows: Array | slice) -> Operand[Array]:
    return Operand(*(field[rows] for field in x))
