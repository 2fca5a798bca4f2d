"""The KV cache of a layer with a sliding window: a ring of each sequence's last tokens."""

from collections.abc import Mapping, Sequence

import numpy as np

from strata.cpu.arithmetic import Array
from strata.cpu.convolution import by_span, write_ring
from strata.cpu.segments import first_segment
from strata.numerics import SEGMENT
from strata.ops import Span


def slide(
    entries: Mapping[str, Array], rings: Mapping[str, Array], spans: Sequence[Span], window: int
) -> tuple[dict[str, Array], list[Array]]:
    """Put a step's entries, one for each row, into the rings.

    Returns temporary pages with all that the rows see, and each span's page table. A ring may be too short for that.
    """
    pages = {}
    for name, ring in rings.items():
        unrolled = []
        for span, rows in by_span(entries[name], spans):
            unrolled.append(_unroll(ring[span.slot], span, rows, window))
            write_ring(ring, span, rows)
        pages[name] = np.moveaxis(np.concatenate(unrolled), 1, 3 if name == "codes" else 2)
    tables, used = [], 0
    for span in spans:
        tables.append(np.arange(-(-span.stop // SEGMENT)) - first_segment(span.start, window) + used)
        used = tables[-1][-1] + 1
    return pages, tables


def _unroll(ring: Array, span: Span, rows: Array, window: int) -> Array:
    """[segments, SEGMENT, ...] from the span's `first_segment` on: what its window holds, and then its own rows."""
    origin = first_segment(span.start, window) * SEGMENT
    earlier = np.arange(max(span.start - window + 1, 0), span.start)
    tokens = np.zeros((-(-(span.stop - origin) // SEGMENT) * SEGMENT, *ring.shape[1:]), ring.dtype)
    tokens[earlier - origin] = ring[earlier % len(ring)]
    tokens[span.start - origin : span.stop - origin] = rows
    return tokens.reshape(-1, SEGMENT, *ring.shape[1:])
