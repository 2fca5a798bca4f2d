"""The contract between a vision encoder and the back ends. docs/arithmetic.md defines how each operation rounds."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.ops.parts import Inventory, Matrix, Vector
from strata.ops.primitives import Quantized, T
from strata.quant.tiles import tiled_bytes

ALIGNMENT = 128  # of a matrix in a GPU's memory

Gelu = Literal["tanh", "erf"]


@dataclass(frozen=True, slots=True)
class LayerNorm:
    weight: Vector
    bias: Vector
    epsilon: float


@dataclass(frozen=True, slots=True)
class Heads:
    """Of attention without a mask or a cache, in which each patch sees all those of its tile."""

    count: int
    width: int

    @property
    def query_scale(self) -> float:
        """Gives scores in powers of two. It includes the 256 by which the sum of byte products falls short."""
        return float(np.float32(256 * numerics.LOG2_E / math.sqrt(self.width)))

    @property
    def key_width(self) -> int:
        """Of a query or a key on a GPU, where each half is padded for the tensor cores."""
        return numerics.whole_groups(self.width) * numerics.GROUP

    @property
    def value_width(self) -> int:
        """Of a value on a GPU, with a 1 after it and then padding."""
        return (self.width // 16 + 1) * 16


class VisionOps(Protocol[T]):
    """Operations on f32 [patches, width] arrays. A product leaves its bias to the operation that reads it."""

    def array(self, values: NDArray[Any]) -> T:
        """A host array, on the device."""

    def scale_pixels(self, pixels: T, scale: Vector, shift: Vector) -> Quantized[T]:
        """pixels * scale + shift, from uint8."""

    def interpolate(self, table: Vector, corners: T, weights: T) -> T:
        """For each patch, the sum of four rows of a table, times their weights. Both are [patches, 4]."""

    def quantize(self, x: T) -> Quantized[T]: ...

    def matmul(self, x: Quantized[T], matrix: Matrix) -> T:
        """Matrices must come in the order of the encoder's inventory, so that a GPU can fetch them ahead."""

    def add_bias(self, x: T, bias: Vector) -> T: ...

    def add_norm(self, x: T, y: T, bias: Vector, norm: LayerNorm) -> tuple[T, Quantized[T]]:
        """x + (y + bias), and its LayerNorm."""

    def final_norm(self, x: T, y: T, bias: Vector, norm: LayerNorm) -> T:
        """As `add_norm`, but only the LayerNorm, before it is quantized."""

    def gelu(self, x: T, bias: Vector, form: Gelu) -> Quantized[T]: ...

    def attend(self, qkv: T, bias: Vector, heads: Heads, tiles: int, rope: tuple[T, T] | None) -> T:
        """Attention within each tile, from rows of [all q | all k | all v].

        `rope` is each patch's row and column, int32 [patches, 2], and the int64 rates of a quarter of a head. Value i
        is paired with i + width / 2. The first half of the pairs turn with the row, and the others with the column.
        """


class Encoder(Protocol):
    """A vision encoder as the memory plan and the back ends see it."""

    inventory: Inventory  # vectors, and matrices without biases in the order of their use
    heads: Heads
    patch_size: int
    merge: int  # a square of merge x merge patches becomes one token

    def most_patches(self, max_tokens: int | None) -> int:
        """Of one image, given `--image-max-tokens`."""

    def encode(self, ops: VisionOps[T], tiles: NDArray[np.uint8]) -> T:
        """[tokens, the model's width], from pixels [tiles, height, width, 3]."""

    def encode_in_parts(self, ops: VisionOps[T], tiles: NDArray[np.uint8]) -> Generator[None, None, T]:
        """The same, but it yields between the blocks of a large image."""


def weight_slot_bytes(encoder: Encoder) -> int:
    """A GPU keeps the matrices in RAM, and passes them through two slots of this size."""
    return max(-(-tiled_bytes(matrix.parts) // ALIGNMENT) * ALIGNMENT for matrix in encoder.inventory.matrices)


def decoded_bytes(encoder: Encoder, patches: int) -> int:
    """For a GPU's product: up to 80 bytes for a group of weights, in blocks of 128 rows, and 8 for one of inputs."""
    shapes = {(numerics.whole_groups(matrix.inputs), matrix.outputs) for matrix in encoder.inventory.matrices}
    return max(groups * (80 * (outputs + 128) + 8 * patches) + 256 for groups, outputs in shapes)


def activation_bytes(encoder: Encoder, patches: int) -> int:
    """The most that an image's temporaries take at once, with a quarter more for the gaps between them."""
    heads, matrices, pixels = encoder.heads, encoder.inventory.matrices, 3 * encoder.patch_size**2
    width = heads.count * heads.width
    hidden = max(matrix.outputs for matrix in matrices if matrix.inputs == width)
    code = 5 if any(part.type.quantized for matrix in matrices for part in matrix.parts) else 2  # bytes of an input
    kept = 8 * width + code * (width + pixels)  # the residual, a block's output and input, and the pixels
    attention = 16 * width + heads.count * (4 * heads.key_width + heads.value_width + 16)
    widest = max(attention, (4 + code) * hidden, 5 * pixels)
    return (patches + numerics.PATCH_SEGMENT) * (kept + widest) * 5 // 4


def scratch_bytes(encoder: Encoder, patches: int) -> int:
    """All that a GPU needs while it encodes an image."""
    return 2 * weight_slot_bytes(encoder) + decoded_bytes(encoder, patches) + activation_bytes(encoder, patches)
