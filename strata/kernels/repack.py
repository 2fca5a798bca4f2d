"""From a file's rows to tiles, on the GPU, at about the cost of the copy. quant/planes.py is the numpy form."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import as_bits, as_float, rounded, split_bytes, two_to
from strata.kernels.constants import GROUP, TILE_ROWS, WIDE
from strata.kernels.launch import cdiv, launch
from strata.quant import planes, repack_tables
from strata.quant.blocks import EXPANSIONS
from strata.quant.tiles import TileLayout, tile_layout
from strata.quant.types import WeightType

_NO_EXPONENT, _DAMAGED, _MAGNITUDES = map(
    tl.constexpr, (repack_tables.NO_EXPONENT, repack_tables.DAMAGED, repack_tables.MAGNITUDES)
)
_LEAST_EXPONENT = tl.constexpr(planes.LEAST_EXPONENT)
_BLOCK = 128


@dataclass(frozen=True, slots=True)
class Repacker:
    """For rows of one type and length.

    tables     those of `RepackTables`; float types need none
    expansion  the type's table in `EXPANSIONS`, if it has one
    """

    kind: WeightType
    inputs: int
    layout: TileLayout
    tables: tuple[Tensor, ...] = ()
    blank: int = 0
    expansion: Tensor | None = None

    @classmethod
    def make(cls, kind: WeightType, inputs: int, device: torch.device) -> "Repacker":
        if not kind.quantized:
            return cls(kind, inputs, tile_layout(kind, inputs))
        found = repack_tables.find_repack_tables(kind, inputs)
        tables = (found.sources, found.flips, found.places, found.exponents)
        on_device = tuple(torch.tensor(table, device=device) for table in tables)
        expansion = torch.tensor(EXPANSIONS[kind], device=device) if kind in EXPANSIONS else None
        return cls(kind, inputs, tile_layout(kind, inputs), on_device, found.blank, expansion)

    def __call__(self, stored: Tensor, out: Tensor, damaged: Tensor) -> None:
        """Write uint8 [matrices, rows, row bytes] as tiles to out [matrices, bytes]. Rows past the last are zeros.

        Sets int32 `damaged` [1] to 1 if a weight or a scale is not finite.
        """
        (matrices, rows, row_bytes), layout = stored.shape, self.layout
        grid = (cdiv(rows, TILE_ROWS.value), matrices)
        common = (stored, out, damaged, rows, out.stride(0), layout.size, layout.exponents.start)
        if self.tables:
            first = layout.scales[0]
            scales = (first.start, len(layout.scales), layout.groups // first.span, layout.scheme.scale_bytes)
            launch(
                _rewire,
                grid,
                *common,
                *self.tables,
                self.expansion,
                row_bytes,
                len(self.tables[1]),
                *scales,
                self.blank,
                GROWTH=1 if self.expansion is None else self.expansion.shape[1],
                BLOCK=_BLOCK,
                warps=8,
            )
        else:
            launch(_widen, grid, *common, self.inputs, KIND=self.kind.name, BLOCK=_BLOCK)


_PLACE = ["damaged", "rows", "pitch", "size", "exponents_at"]


@triton.jit
def _tile(out: tl.tensor, rows: tl.tensor, pitch: tl.tensor, size: tl.tensor) -> tl.tuple:
    """This program's tile, its rows within it and among all the stored ones, and which of them exist."""
    tile, matrix, within = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1).to(tl.int64),
        tl.arange(0, TILE_ROWS)[:, None],
    )
    row = tile * TILE_ROWS + within
    return out + matrix * pitch + tile * size, within, matrix * rows + row, row < rows


@triton.jit(do_not_specialize=[*_PLACE, "row_bytes", "count", "scales_at", "planes", "scales", "scale_bytes", "blank"])
def _rewire(
    stored: tl.tensor,
    out: tl.tensor,
    damaged: tl.tensor,
    rows: tl.int32,
    pitch: tl.int64,
    size: tl.int32,
    exponents_at: tl.int32,
    sources: tl.tensor,
    flips: tl.tensor,
    places: tl.tensor,
    exponents: tl.tensor,
    expansion: tl.tensor,
    row_bytes: tl.int32,
    count: tl.int32,
    scales_at: tl.int32,
    planes: tl.int32,
    scales: tl.int32,
    scale_bytes: tl.int32,
    blank: tl.int32,
    GROWTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, within, row, exists = _tile(out, rows, pitch, size)
    bit = tl.arange(0, 8)[:, None, None]
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)[None, :]
        inside = index < count
        source = tl.load(sources + bit * count + index[None, :, :], inside[None, :, :], -1)
        at = (stored + row * row_bytes)[None, :, :] + (source >> 3) // GROWTH
        wanted = exists[None, :, :] & (source >= 0)
        found = tl.load(at, wanted, 0)
        if expansion is not None:
            found = tl.load(expansion + (found.to(tl.int32) * GROWTH + (source >> 3) % GROWTH), wanted, 0)
        byte = tl.sum((found.to(tl.int32) >> (source & 7) & 1) << bit, 0) ^ tl.load(flips + index, inside, 0)
        place = tl.load(places + index, inside, 0) + within * tl.load(places + count + index, inside, 0)
        tl.store(tile + place, byte.to(tl.uint8), inside)
    tl.debug_barrier()

    exponent = tl.full((TILE_ROWS, 1), _NO_EXPONENT, tl.int32)
    for plane in range(planes):
        if scale_bytes == 1:  # no constexpr, so that MXFP4 needs no kernel of its own
            top = _largest_scales(tile + scales_at, plane, scales, within, BLOCK)
        else:
            top = _largest_scales((tile + scales_at).to(tl.pointer_type(tl.int16)), plane, scales, within, BLOCK)
        exponent = tl.maximum(exponent, tl.load(exponents + top + _MAGNITUDES.value * plane).to(tl.int32))
    tl.store(tile + exponents_at + within, tl.where(exponent == _NO_EXPONENT, blank, exponent).to(tl.uint8))
    tl.store(damaged, 1, tl.max(exponent) == _DAMAGED)


@triton.jit
def _largest_scales(
    planes: tl.tensor, plane: tl.tensor, scales: tl.tensor, within: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The bits of each row's largest magnitude, in one of a tile's planes of `scales` scales a row."""
    top = tl.zeros((TILE_ROWS, 1), tl.int32)
    for first in range(0, scales, BLOCK):
        item = first + tl.arange(0, BLOCK)[None, :]
        scale = tl.load(planes + (item + plane * scales) * TILE_ROWS + within, item < scales, 0).to(tl.int32)
        top = tl.maximum(top, tl.max(scale & 0x7FFF, 1, keep_dims=True))
    return top


@triton.jit
def _floats(stored: tl.tensor, at: tl.tensor, wanted: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "BF16":
        values = as_float(tl.load(stored.to(tl.pointer_type(tl.int16)) + at, wanted, 0).to(tl.int32) << 16)
    else:
        values = tl.load(stored.to(tl.pointer_type(tl.float16 if KIND == "F16" else tl.float32)) + at, wanted, 0.0)
    return values.to(tl.float32)


@triton.jit(do_not_specialize=[*_PLACE, "inputs"])
def _widen(
    stored: tl.tensor,
    out: tl.tensor,
    damaged: tl.tensor,
    rows: tl.int32,
    pitch: tl.int64,
    size: tl.int32,
    exponents_at: tl.int32,
    inputs: tl.int32,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, within, row, exists = _tile(out, rows, pitch, size)
    top, groups = tl.zeros((TILE_ROWS, 1), tl.int32), tl.cdiv(inputs, GROUP)
    for first in range(0, inputs, BLOCK):
        index = first + tl.arange(0, BLOCK)[None, :]
        values = _floats(stored, row * inputs + index, exists & (index < inputs), KIND)
        top = tl.maximum(top, tl.max(as_bits(values) & 0x7FFFFFFF, 1, keep_dims=True))
    # The least power of two above top / WIDE. Floats order as their bits do, so the difference counts binades.
    exponent = (top - as_bits(tl.full((), WIDE, tl.float32)) >> 23) + 1
    exponent = tl.where(top == 0, 0, tl.maximum(exponent, _LEAST_EXPONENT))
    exponent = tl.where(top >= 0x7F800000, _DAMAGED, exponent)
    tl.store(tile + exponents_at + within, exponent.to(tl.uint8))
    tl.store(damaged, 1, tl.max(exponent) == _DAMAGED)

    for first in range(0, inputs, BLOCK):
        index = first + tl.arange(0, BLOCK)[None, :]
        values = _floats(stored, row * inputs + index, exists & (index < inputs), KIND)
        high, low = split_bytes(rounded(values * two_to(-exponent)))
        place = tile + ((index % GROUP // 4 * groups + index // GROUP) * TILE_ROWS + within) * 4 + index % 4
        tl.store(place, high.to(tl.uint8), index < groups * GROUP)
        tl.store(place + groups * GROUP * TILE_ROWS, low.to(tl.uint8), index < groups * GROUP)
