"""Reading rows of a packed table."""

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import two_to
from strata.kernels.constants import GROUP
from strata.kernels.decode import (
    await_codebook,
    decode_codes,
    decode_scale,
    fetch,
    fetch_codebook,
    row_exponents,
    split_stepped,
    unpack,
)
from strata.kernels.launch import cdiv, launch
from strata.kernels.matmul.panels import Panel
from strata.kernels.pdl import wait_for_inputs

_GROUPS = 32


def embed(weights: Tensor, panel: Panel, tokens: Tensor, out: Tensor) -> None:
    """out [rows, width] f32 = the table's rows for int32 tokens [rows]."""
    grid = (len(out), cdiv(panel.layout.groups, _GROUPS))
    launch(_embed, grid, weights, panel.codebook, tokens, out, layout=panel.layout, WIDTH=out.shape[1], BG=_GROUPS)


@triton.jit
def _embed(
    weights: tl.tensor,
    codebook: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    layout: tl.constexpr,
    WIDTH: tl.constexpr,
    BG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    book = fetch_codebook(codebook, layout)
    wait_for_inputs(PDL)
    token = tl.load(tokens + tl.program_id(0))
    wanted = tl.program_id(1) * BG + tl.arange(0, BG)[:, None]
    group, within = tl.minimum(wanted, layout.groups - 1), tl.arange(0, GROUP)[None, :]
    raw = fetch(weights, token, group, layout)
    quads = decode_codes(raw, await_codebook(book, layout), layout)
    if layout.scheme.codes == "wide":
        values = _wide(quads) * two_to(row_exponents(weights, token, layout))
    else:
        exponent = tl.zeros_like(token)  # only products need a row's unit, in which e8m0 scales can underflow
        values = _scaled(quads, decode_scale(raw, group, exponent, layout, False), layout.scheme.halves)
        if layout.scheme.offset_reach:
            ones = (tl.full(group.shape, 0x01010101, tl.int32),) * 8
            values += _scaled(ones, decode_scale(raw, group, exponent, layout, True), layout.scheme.halves)
    column = wanted * GROUP + within
    tl.store(out + tl.program_id(0) * WIDTH + column, values, column < WIDTH)


@triton.jit
def _wide(quads: tl.tuple) -> tl.tensor:
    return (256 * unpack(quads[:8]).to(tl.int32) + unpack(quads[8:]).to(tl.int32)).to(tl.float32)


@triton.jit
def _scaled(quads: tl.tuple, scale: tl.tuple, halves: tl.constexpr) -> tl.tensor:
    return (_wide(split_stepped(quads, scale)) if halves else unpack(quads).to(tl.float32)) * scale[2]
