"""Quantizing activations for matrix products."""

import numpy as np

from strata import numerics
from strata.cpu.arithmetic import Array, binade, const, f32, in_steps
from strata.ops import Quantized

_HALF = np.ones(numerics.GROUP // 2, f32)


def quantize_activations(x: Array, *, wide: bool = True) -> Quantized[Array]:
    """Quantize f32 [rows, inputs]. Scales are divided by the binade of the row's peak, which becomes its unit.

    Without `wide`, that field has no columns.
    """
    rows, inputs = x.shape
    if spare := -inputs % numerics.GROUP:
        x = np.concatenate([x, np.zeros((rows, spare), f32)], axis=1)
    tops = _group_peaks(x)
    top = np.maximum.reduce(tops, axis=1)
    units = np.concatenate([binade(top), top * const(1 / numerics.WIDE)], axis=1)

    exact, steps = in_steps(x.reshape(rows, -1, numerics.GROUP), numerics.NARROW, tops)
    exact = exact.reshape(rows, -1)
    narrow = np.rint(exact)
    exact -= narrow
    exact *= const(float(numerics.FINE))
    planes = np.empty((rows, 2, x.shape[1] if wide else 0), np.int8)
    if wide:
        whole = np.rint(x * (const(float(numerics.WIDE)) / top)).astype(np.int32)
        planes[:, 0], planes[:, 1] = whole + const(128) >> const(8), whole
    return Quantized(
        codes=narrow.astype(np.int8),
        rests=np.rint(exact, exact).astype(np.int8),
        scales=steps[..., 0] * (const(1.0) / units[:, :1]),
        sums=(narrow.reshape(-1, len(_HALF)) @ _HALF).astype(np.int16).reshape(rows, -1, 2),
        wide=planes,
        units=units,
    )


def _group_peaks(x: Array) -> Array:
    """The `peak` of each group, [rows, groups, 1]. Magnitudes order like their bits, on which numpy is far quicker."""
    bits = np.abs(x).reshape(-1).view(np.int32)
    peaks = np.maximum.reduceat(bits, np.arange(0, len(bits), numerics.GROUP)).view(f32)
    return np.asarray(np.maximum(peaks, const(numerics.TINY)).reshape(len(x), -1, 1))


def take_rows(x: Quantized[Array], rows: Array | slice) -> Quantized[Array]:
    return Quantized(*(field[rows] for field in x))
