"""The KV cache of a layer with a sliding window: a ring of each sequence's last tokens.

A step's own keys and values go to a temporary first, since a long step would overwrite ones that its first rows still
see. Attention reads both, and a later kernel copies the step's last rows to the ring.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from strata import numerics
from strata.kernels.batch import BatchMetadata, load_span
from strata.kernels.launch import launch, warps_for
from strata.kernels.pdl import wait_before_exit, wait_unless_beside


class Entries(NamedTuple):
    """Keys and values, laid out as `Attention.state` declares them."""

    codes: Tensor
    scales: Tensor


def step_entries(rings: Entries, rows: int) -> Entries:
    """Room for a step's rows, each like one token of a ring."""
    return Entries(*(ring.new_empty((rows, *ring.shape[2:])) for ring in rings))


def slide(step: Entries, rings: Entries, meta: BatchMetadata, *, beside: bool = False) -> None:
    """Put each span's last rows in its ring, once no kernel has to read the ring any more."""
    _, ring, heads = rings.scales.shape
    size = step.codes.stride(0)
    block = numerics.power_of_two(size)
    shape = {"RING": ring, "HEADS": heads, "SIZE": size, "BLOCK": block, "BESIDE": beside}
    launch(_slide, (len(step.codes),), step, rings, meta, **shape, warps=warps_for(block, 16))


@triton.jit
def first_key(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """The position of the first key that a position sees."""
    return tl.maximum(position - (WINDOW - 1), 0)


@triton.jit
def locate_in_window(
    step: tl.tuple,
    rings: tl.tuple,
    span: tl.tuple,
    positions: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_CODES: tl.constexpr,
    RING: tl.constexpr,
) -> tl.tuple:
    """The offsets from the rings of some tokens' key codes and key scales, which may lie in the step's temporary.

    A token that is in neither gets another's, which the caller must mask.
    """
    first, length, start, slot = span
    is_new = positions >= start
    token = tl.where(is_new, first + tl.minimum(positions - start, length - 1), slot * RING + positions % RING)
    head = token * (2 * KV_HEADS) + kv_head
    codes_shift = (step.codes.to(tl.int64) - rings.codes.to(tl.int64)) >> 4  # in units of 16, to show the alignment
    scales_shift = (step.scales.to(tl.int64) - rings.scales.to(tl.int64)) >> 2
    return head * HEAD_CODES + tl.where(is_new, codes_shift, 0) * 16, head + tl.where(is_new, scales_shift, 0)


@triton.jit
def _slide(
    step: tl.tuple,
    rings: tl.tuple,
    meta: tl.tuple,
    RING: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BESIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(meta.positions + row)
    _, length, start, slot = load_span(meta, tl.load(meta.owners + row))
    wait_unless_beside(BESIDE, PDL)
    if position >= tl.maximum(start + length - RING, 0):
        kept = slot * RING + position % RING
        i, head = tl.arange(0, BLOCK), tl.arange(0, triton.next_power_of_2(HEADS))
        tl.store(rings.codes + kept * SIZE + i, tl.load(step.codes + row * SIZE + i, i < SIZE), i < SIZE)
        scales = tl.load(step.scales + row * HEADS + head, head < HEADS)
        tl.store(rings.scales + kept * HEADS + head, scales, head < HEADS)
    wait_before_exit(PDL)
