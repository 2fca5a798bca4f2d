"""The activations of a long step's routes, copied into the order in which the tensor cores take them.

Read in place, each of a warp's loads touches eight rows that lie far apart, and L1 then bounds the product. A fragment
has one group of a run of eight routes. Its planes are in the order of `mma.py`'s parts: 64 words of codes and 8 of
scales, then any rests or sums. A wide fragment has 64 words of high bytes and 64 of low ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.arithmetic import as_float
from strata.kernels.decode import quads_adjoin
from strata.kernels.launch import cdiv, launch
from strata.kernels.matmul.panels import BLOCK_WORDS, Panel, Routes
from strata.kernels.pdl import wait_for_inputs
from strata.ops import Quantized
from strata.quant.schemes import Scheme

_GROUPS = 16  # for each program


@triton.constexpr_function
def fragment_words(scheme: Scheme) -> int:
    return 128 if scheme.codes == "wide" else 72 + 64 * scheme.fine + 8 * (scheme.offset_reach > 0)


def arrange(x: Quantized[Tensor], panel: Panel, routes: Routes, block_rows: int) -> Tensor:
    """int32 [runs, groups, words]. A product may read a whole block from any run on, so there are some to spare."""
    assert routes.blocks is not None and routes.counts is not None
    layout, count, runs = panel.layout, routes.choices.numel(), block_rows // 8
    partial = min(len(routes.counts), count)  # each expert may end in a run of one route
    shape = partial + (count - partial) // 8 + runs, layout.groups, fragment_words(layout.scheme)
    out = x.units.new_empty(shape, dtype=torch.int32)
    grid, uses = (len(routes.blocks) * runs, cdiv(layout.groups, _GROUPS)), count // len(x.codes)
    launch(_arrange, grid, x, routes.blocks, routes.lists, out, layout=layout, ROW_USES=uses, RUNS=runs, BG=_GROUPS)
    return out


@triton.jit
def _copy_quads(codes: tl.tensor, source: tl.tensor, target: tl.tensor, real: tl.tensor, scheme: tl.constexpr) -> None:
    """The two quads that go with a quarter of the weights become neighbours."""
    quad = tl.arange(0, 8)[None, None, :]
    words = tl.load(codes.to(tl.pointer_type(tl.int32)) + source * 8 + quad, real)
    if not quads_adjoin(scheme):
        words = tl.reshape(tl.permute(tl.reshape(words, (words.shape[0], 8, 2, 4)), 0, 1, 3, 2), words.shape)
    tl.store(target + tl.arange(0, 8)[None, :, None] * 8 + quad, words, real)


@triton.jit
def _arrange(
    x: tl.tuple,
    blocks: tl.tensor,
    lists: tl.tensor,
    out: tl.tensor,
    layout: tl.constexpr,
    ROW_USES: tl.constexpr,
    RUNS: tl.constexpr,
    BG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has BG groups of one run of a block. Places past the block's end repeat its last route."""
    G: tl.constexpr = layout.groups
    scheme: tl.constexpr = layout.scheme
    wait_for_inputs(PDL)
    entry, run = blocks + tl.program_id(0) // RUNS * BLOCK_WORDS, tl.program_id(0) % RUNS
    length = tl.load(entry + 2)
    if 8 * run < length:
        group, place = tl.program_id(1) * BG + tl.arange(0, BG)[:, None, None], tl.arange(0, 8)[None, :, None]
        row = tl.load(lists + tl.load(entry + 1) + tl.minimum(8 * run + place, length - 1)).to(tl.int64) // ROW_USES
        at, real = out + ((tl.load(entry + 3) + run).to(tl.int64) * G + group) * fragment_words(scheme), group < G
        if scheme.codes == "wide":
            _copy_quads(x.wide, 2 * row * G + group, at, real, scheme)
            _copy_quads(x.wide, (2 * row + 1) * G + group, at + 64, real, scheme)
        else:
            source = row * G + group
            _copy_quads(x.codes, source, at, real, scheme)
            tl.store(at + 64 + place, tl.load(x.scales.to(tl.pointer_type(tl.int32)) + source, real), real)
            if scheme.fine:
                _copy_quads(x.rests, source, at + 72, real, scheme)
            if scheme.offset_reach:
                tl.store(at + 72 + place, tl.load(x.sums.to(tl.pointer_type(tl.int32)) + source, real), real)


@triton.jit
def _two_words(at: tl.tensor) -> tl.tuple:
    pair = tl.load(at)
    return pair.to(tl.int32), (pair >> 32).to(tl.int32)


@triton.jit
def load_fragments(
    first: tl.tensor, thread: tl.tensor, layout: tl.constexpr, RUNS: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tuple:
    """A thread's parts of GROUPS groups, and in each of RUNS runs, from the fragment at `first` on."""
    scheme: tl.constexpr = layout.scheme
    pairs = first.to(tl.pointer_type(tl.int64))
    groups: tl.tuple = ()
    for group in tl.static_range(GROUPS):
        runs: tl.tuple = ()
        for run in tl.static_range(RUNS):
            distance = (run * layout.groups + group) * (fragment_words(scheme) // 2)
            quads, factors = pairs + thread % 32 + distance, pairs + thread % 4 + distance
            if scheme.codes == "wide":
                parts: tl.tuple = _two_words(quads), _two_words(quads + 32)
            else:
                scales = _two_words(factors + 32)
                parts = _two_words(quads), (as_float(scales[0]), as_float(scales[1]))
                if scheme.fine:
                    parts += (_two_words(quads + 36),)
                if scheme.offset_reach:
                    parts += (_two_words(factors + 36),)
            runs += (parts,)
        groups += (runs,)
    return groups
