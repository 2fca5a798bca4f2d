"""A stored matrix as planes (see `blocks`), with each row's fixed-point exponent for its dot products."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.errors import ModelError
from strata.mapping import in_memory
from strata.quant.blocks import Array, split_blocks
from strata.quant.schemes import SCHEMES, Scheme
from strata.quant.types import StoredTensor, WeightType

LEAST_EXPONENT = -100  # keeps a row's unit and its inverse normal numbers
_MARGIN = 1.01  # room for the roundings in a term's scale
_E8M0 = np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)


@dataclass(frozen=True, slots=True, eq=False)
class Planes:
    """Every plane is [rows, groups / span], with a span of 1, 2 or 8 groups.

    scales     as they are stored: see `scale_values`
    exponents  int8 [rows]. A row's products are added as integer multiples of 2**exponent.
               In a row of floats re-coded as int16, 2**exponent is also the codes' scale.
    """

    type: WeightType
    words: list[NDArray[np.uint32]]
    bytes: list[NDArray[np.uint8]]
    scales: list[Array]
    exponents: NDArray[np.int8]


def read_floats(tensor: StoredTensor) -> NDArray[np.float32]:
    """The values of an F32, F16 or BF16 tensor."""
    if tensor.type is WeightType.BF16:
        values = (in_memory(tensor.data).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif tensor.type.quantized:
        raise ModelError(
            f"Tensor {tensor.name} is {tensor.type.name}, but must be F32, F16 or BF16. Convert the model again."
        )
    else:
        stored = np.float32 if tensor.type is WeightType.F32 else np.float16
        values = in_memory(tensor.data).view(stored).astype(np.float32)
    _require_finite(tensor, values)
    return values


def read_planes(matrix: StoredTensor) -> Planes:
    """Split a [rows, inputs] matrix into planes. Those of floats hold the high, then the low bytes of `read_wide`."""
    if not matrix.type.quantized:
        codes, exponents = read_wide(matrix)
        halves = ((codes + 128 >> 8).astype(np.int8), codes.astype(np.int8))
        words = [half.view(np.uint32)[:, quad::8] for half in halves for quad in range(8)]
        return Planes(matrix.type, words, [], [], exponents)
    rows = matrix.shape[0]
    fields = split_blocks(matrix.type, in_memory(matrix.data).reshape(-1, matrix.type.block_bytes))
    words, byte_planes, scales = ([plane.reshape(rows, -1) for plane in planes] for planes in fields)
    scheme = SCHEMES[matrix.type]
    peaks = scale_values(scheme, np.array([_largest_scales(scheme, plane) for plane in scales]))
    _require_finite(matrix, peaks)
    exponents = term_exponents(scheme, peaks.astype(np.float64), matrix.shape[1] // numerics.GROUP)
    return Planes(matrix.type, words, byte_planes, scales, exponents)


def scale_values(scheme: Scheme, stored: Array) -> NDArray[np.float32]:
    """Stored scales as f32, which holds all of them exactly."""
    return _E8M0.take(stored) if scheme.scale == "e8m0" else stored.astype(np.float32)


def _largest_scales(scheme: Scheme, plane: Array) -> Array:
    """Each row's largest magnitude, as it is stored. An infinity or a NaN counts as the largest."""
    if scheme.scale == "e8m0":
        return np.asarray(plane.max(axis=1))
    # Magnitudes order like their bit patterns, and numpy's f16 maximum is far slower.
    return np.asarray((plane.view(np.uint16) & 0x7FFF).max(axis=1)).view(np.float16)


def term_exponents(scheme: Scheme, peaks: NDArray[np.float64], groups: int) -> NDArray[np.int8]:
    """Each row's lowest exponent at which every group's product fits in TERM_BITS, and their sum in an int32."""
    reach = np.array([scheme.reach * scheme.factor, scheme.offset_reach])[: len(peaks), None]
    bound = (peaks * reach).max(axis=0) * (numerics.GROUP * 2 * _MARGIN)  # normalised activations are below 2
    bits = min(numerics.TERM_BITS, 31 - (groups * len(peaks) - 1).bit_length())
    return np.asarray(np.maximum(np.frexp(bound)[1] - bits, LEAST_EXPONENT), np.int8)


def read_wide(matrix: StoredTensor) -> tuple[NDArray[np.int16], NDArray[np.int8]]:
    """Floats as int16 multiples of a power of two for each row, padded to whole groups, and the rows' exponents."""
    values = read_floats(matrix)
    rows, inputs = values.shape
    peaks = np.abs(values).max(axis=1).astype(np.float64)
    exponents = np.maximum(np.frexp(peaks / numerics.WIDE)[1], LEAST_EXPONENT)
    codes = np.zeros((rows, numerics.whole_groups(inputs) * numerics.GROUP), np.int16)
    codes[:, :inputs] = np.rint(values * np.ldexp(np.float32(1), -exponents)[:, None])
    return codes, exponents.astype(np.int8)


def _require_finite(tensor: StoredTensor, values: NDArray[np.floating]) -> None:
    if not np.isfinite(values).all():
        raise damage(tensor)


def damage(tensor: StoredTensor) -> ModelError:
    return ModelError(
        f"Tensor {tensor.name} holds a NaN or an infinity, so the file is damaged. Fetch or convert it again."
    )
