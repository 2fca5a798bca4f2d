"""The ggml weight types that Strata reads, and a tensor stored in one of them."""

from dataclasses import dataclass
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from strata.mapping import read_rows


class WeightType(Enum):
    """A ggml type: its id in a GGUF header, and how many values and bytes make one block."""

    F32 = (0, 1, 4)
    F16 = (1, 1, 2)
    BF16 = (30, 1, 2)
    Q8_0 = (8, 32, 34)
    Q4_0 = (2, 32, 18)
    Q4_1 = (3, 32, 20)
    Q5_0 = (6, 32, 22)
    Q5_1 = (7, 32, 24)
    Q2_0 = (42, 64, 18)
    Q2_K = (10, 256, 84)
    Q3_K = (11, 256, 110)
    Q4_K = (12, 256, 144)
    Q5_K = (13, 256, 176)
    Q6_K = (14, 256, 210)
    IQ4_NL = (20, 32, 18)
    IQ4_XS = (23, 256, 136)
    IQ3_S = (21, 256, 110)
    IQ3_XXS = (18, 256, 98)
    IQ2_S = (22, 256, 82)
    IQ2_XS = (17, 256, 74)
    IQ2_XXS = (16, 256, 66)
    IQ1_M = (29, 256, 56)
    MXFP4 = (39, 32, 17)
    IQ1_S = (19, 256, 50)
    TQ1_0 = (34, 256, 54)
    TQ2_0 = (35, 256, 66)

    def __init__(self, ggml_id: int, block_values: int, block_bytes: int) -> None:
        self.ggml_id = ggml_id
        self.block_values = block_values
        self.block_bytes = block_bytes

    @property
    def quantized(self) -> bool:
        return self.block_values > 1

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_values * self.block_bytes


@dataclass(frozen=True, slots=True, eq=False)
class StoredTensor:
    """A tensor as a file holds it.

    shape  outermost axis first, as in numpy: [experts, outputs, inputs]. GGUF headers list it reversed.
    data   uint8 [*shape[:-1], type.row_bytes(shape[-1])], usually a read-only view of the mapped file
    """

    name: str
    type: WeightType
    shape: tuple[int, ...]
    data: NDArray[np.uint8]

    def __getitem__(self, index: int) -> "StoredTensor":
        """One slice along the outermost axis, such as one expert."""
        return StoredTensor(self.name, self.type, self.shape[1:], self.data[index])

    def rows(self, which: slice | NDArray[np.integer]) -> "StoredTensor":
        """Some slices along the outermost axis: rows of a matrix, or experts."""
        data = self.data[which] if isinstance(which, slice) else read_rows(self.data, which)
        return StoredTensor(self.name, self.type, (len(data), *self.shape[1:]), data)

    @staticmethod
    def blank(kind: WeightType, inputs: int) -> "StoredTensor":
        """One row of zeros."""
        return StoredTensor("blank", kind, (1, inputs), np.zeros((1, kind.row_bytes(inputs)), np.uint8))
