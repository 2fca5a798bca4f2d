"""Moving a batch of single rows on to the next position, so that a chain of drafts never waits for the host."""

import triton
import triton.language as tl
from torch import Tensor

from strata.kernels.launch import launch
from strata.kernels.places import SPAN_WORDS, Places
from strata.kernels.records import POSITION, RECORD_WORDS
from strata.kernels.turns import await_turn

_SPAN_WORDS = tl.constexpr(SPAN_WORDS)


def step_on(places: Places, records: Tensor) -> None:
    launch(_step_on, (len(records),), places, records, warps=1)


@triton.jit
def _step_on(places: tl.tuple, records: tl.tensor, CHAINED: tl.constexpr) -> None:
    await_turn(CHAINED)
    row = tl.program_id(0)
    position = tl.load(places.positions + row) + 1
    tl.store(places.positions + row, position)
    tl.store(places.spans + row * _SPAN_WORDS + 2, position)
    tl.store(records + row * RECORD_WORDS + POSITION, position + 1)
