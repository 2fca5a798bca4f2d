"""Values to the bytes of a weight type, with ggml's roundings and with no step that depends on the processor."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from strata.quant.types import WeightType

_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("levels", "i1", 32)])
_Q4_0_BLOCK = np.dtype([("scale", "<f2"), ("levels", "u1", 16)])
_FLOATS = {WeightType.F32: np.float32, WeightType.F16: np.float16, WeightType.BF16: ml_dtypes.bfloat16}
_UNDER_HALF = np.float32(0.5 - 2**-25)


def encode(values: NDArray[np.float32], kind: WeightType) -> bytes:
    """Whole blocks of values as F32, F16, BF16, Q8_0 or Q4_0."""
    if not kind.quantized:
        return values.astype(_FLOATS[kind]).tobytes()
    quantize = {WeightType.Q8_0: _q8_0, WeightType.Q4_0: _q4_0}[kind]
    return quantize(values.reshape(-1, kind.block_values)).tobytes()


def _q8_0(blocks: NDArray[np.float32]) -> NDArray[np.void]:
    scales = np.abs(blocks.T, order="C").max(axis=0) / np.float32(127)  # numpy is slow along a short last axis
    levels = blocks * _inverses(scales)
    levels += np.copysign(_UNDER_HALF, levels)  # so that truncation rounds halves away from zero
    packed = np.empty(len(blocks), _Q8_0_BLOCK)
    packed["scale"], packed["levels"] = scales, levels.astype(np.int8)
    return packed


def _q4_0(blocks: NDArray[np.float32]) -> NDArray[np.void]:
    """The first value of the greatest magnitude gets the level -8, which has no positive twin."""
    scales = blocks[np.arange(len(blocks)), np.abs(blocks).argmax(axis=1)] / np.float32(-8)
    levels = blocks * _inverses(scales)
    levels += np.float32(8.5)
    codes = np.minimum(levels, np.float32(15), out=levels).astype(np.uint8).view(np.uint64)
    packed = np.empty(len(blocks), _Q4_0_BLOCK)
    packed["scale"], packed["levels"] = scales, (codes[:, :2] | codes[:, 2:] << np.uint64(4)).view(np.uint8)
    return packed


def _inverses(scales: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(divide="ignore", over="ignore"):
        inverses = np.reciprocal(scales)
    inverses[np.isinf(inverses)] = 0  # such a scale is zero in f16, and casting an infinity is undefined
    return inverses[:, None]
