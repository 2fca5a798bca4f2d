"""How kernels are told about weights and routes."""

from dataclasses import dataclass
from typing import Any

import triton.language as tl
from torch import Tensor

from strata.ops import Quantized
from strata.quant.tiles import TileLayout

BLOCK_WORDS = tl.constexpr(4)


@dataclass(frozen=True, slots=True, kw_only=True)
class Panel:
    """A run of tiles of one type: `outputs` rows, `offset` bytes into a matrix or an expert.

    column    of the product, where its outputs start
    codebook  int32, as `packed_codebook` gives it
    """

    layout: TileLayout
    outputs: int
    offset: int
    column: int
    codebook: Tensor

    def arguments(self, x: Quantized[Tensor], out: Tensor) -> dict[str, Any]:
        """The arguments that all product kernels take. ROW_USES is how many rows of `out` read each row of x."""
        where = {"outputs": self.outputs, "offset": self.offset, "first_column": self.column, "pitch": out.shape[1]}
        return {"layout": self.layout, "ROW_USES": len(out) // len(x.codes), **where}


@dataclass(frozen=True, slots=True, kw_only=True)
class Routes:
    """The experts of a step's rows. Route row * top_k + rank is that row's use of its rank-th expert.

    choices  int32 [rows, top_k]    -1 in a row of padding
    gates    f32   [rows, top_k]
    partners int32 [rows, top_k]    in a step of a few rows, an expert's routes are paired. The first of a pair has the
                                    second's number, which has -1. A route that is left over has 0
    counts   int32 [experts]        how many routes each expert has, if they were listed
    lists    int32 [experts, rows]  and which, in no particular order
    blocks   int32 [blocks, 4]      the lists cut into pieces: an expert, a place in `lists`, a length (0: unused), and
                                    how many runs of up to eight routes come before
    """

    choices: Tensor
    gates: Tensor
    counts: Tensor | None
    lists: Tensor | None
    partners: Tensor | None = None
    blocks: Tensor | None = None
