"""Moving a batch of single rows on to later positions, so that a chain of drafts never waits for the host."""

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.batch import BatchMetadata, store_start
from strata.kernels.launch import launch
from strata.kernels.pdl import wait_for_inputs
from strata.kernels.sampling.records import ACCEPTED, POSITION, RECORD_WORDS, RESULT_WORDS


def next_position(meta: BatchMetadata, records: Tensor) -> None:
    launch(_next_position, (len(records),), meta, records, warps=1)


def skip_accepted(results: Tensor, tokens: Tensor, meta: BatchMetadata, records: Tensor) -> None:
    """Each row has equally many verified results. Move it past its accepted drafts, to the token after them."""
    launch(_skip_accepted, (len(records),), results, tokens, meta, records, len(results) // len(records), warps=1)


@triton.jit
def _move(meta: tl.tuple, records: tl.tensor, distance: tl.tensor) -> None:
    row = tl.program_id(0)
    position = tl.load(meta.positions + row)
    if position >= 0:  # padding stays padding
        tl.store(meta.positions + row, position + distance)
        store_start(meta, row, position + distance)
        tl.store(records + row * RECORD_WORDS + POSITION, position + distance + 1)


@triton.jit
def _next_position(meta: tl.tuple, records: tl.tensor, PDL: tl.constexpr) -> None:
    wait_for_inputs(PDL)
    _move(meta, records, 1)


@triton.jit(do_not_specialize=["window"])
def _skip_accepted(results: tl.tensor, tokens: tl.tensor, meta: tl.tuple, records: tl.tensor, window: tl.int32) -> None:
    results, accepted = results + tl.program_id(0) * window * RESULT_WORDS, tl.zeros((), tl.int32)
    while (accepted < window - 1) & (tl.load(results + accepted * RESULT_WORDS + ACCEPTED) != 0):
        accepted += 1
    tl.store(tokens + tl.program_id(0), tl.maximum(tl.load(results + accepted * RESULT_WORDS), 0))
    _move(meta, records, accepted)
