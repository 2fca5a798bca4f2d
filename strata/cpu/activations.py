"""Quantizing activations for matrix products."""

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, binade, f32, in_steps, peak, quantize
from strata.ops import Quantized


def quantize_activations(x: Array) -> Quantized[Array]:
    """Quantize f32 [rows, inputs]. Scales are divided by the binade of the row's peak, which becomes its unit."""
    rows, inputs = x.shape
    if spare := -inputs % numerics.GROUP:
        x = np.pad(x, ((0, 0), (0, spare)))
    exact, steps = in_steps(x.reshape(rows, -1, numerics.GROUP), numerics.NARROW)
    narrow = np.rint(exact)
    wide, wide_unit = quantize(x, numerics.WIDE)
    unit = binade(peak(x))
    codes, whole = narrow.astype(np.int8), wide.astype(np.int16)
    return Quantized(
        codes=codes.reshape(rows, -1),
        rests=np.rint((exact - narrow) * f32(numerics.FINE)).astype(np.int8).reshape(rows, -1),
        scales=steps[..., 0] * (f32(1) / unit),
        sums=codes.reshape(rows, -1, 2, numerics.GROUP // 2).sum(axis=-1, dtype=np.int16),
        wide=np.stack([whole + 128 >> 8, whole], axis=1).astype(np.int8),
        units=np.hstack([unit, wide_unit]),
    )


def take_rows(x: Quantized[Array], rows: Array | slice) -> Quantized[Array]:
    return Quantized(*(field[rows] for field in x))
