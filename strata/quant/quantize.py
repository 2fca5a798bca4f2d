"""Quantize weights for conversion, with the `gguf` package's port of ggml's rounding."""

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray

from strata.quant.types import WeightType

_PEAK_CODES = {WeightType.Q8_0: 127, WeightType.Q4_0: 8}  # a block's scale is its largest magnitude over this
_TINY = 1e-36  # one value above this in a block keeps 1 / scale finite


def encode(values: NDArray[np.float32], kind: WeightType) -> bytes:
    """Whole blocks of finite values as F32, F16, BF16, Q8_0 or Q4_0."""
    if kind.quantized and (np.abs(values.reshape(-1, kind.block_values)[:, 0]) < _TINY).any():
        # If 1 / scale overflows, the library casts infinities to integers, and the result depends on the processor.
        # Such a scale is zero in f16 anyway, so the block is flushed to zeros with the sign of its largest value.
        blocks = values.reshape(-1, kind.block_values)
        peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
        with np.errstate(divide="ignore", over="ignore"):
            values = np.where(np.isinf(1 / (peaks / _PEAK_CODES[kind])), 0 * peaks, blocks)
    return quants.quantize(values.reshape(-1), GGMLQuantizationType(kind.ggml_id)).tobytes()
