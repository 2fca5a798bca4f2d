"""What a round of decoding costs: a table that is timed while the model loads, and its corrections from real rounds."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from statistics import median
from typing import NamedTuple, Self

import numpy as np

from strata.ops import Backend, Capacity, SamplingParams, Span

HOST_SECONDS = 0.001  # about what the host adds to a round whose launches do not overlap

_GUESSED_ROW, _GUESSED_DRAFT = 0.2, 0.05  # in plain steps: one more row, and one draft of the head
_TIMING_SECONDS = 0.6  # no longer step is timed after this. Under a cap, that leaves only the first few
_TIMINGS = 3  # of each step. The quickest counts, since a graph's first replay is slow
_COMPARED = 3  # so many rounds after a change of shape are compared with those before it
_REMEMBERED = 9  # samples in a median


class RoundShape(NamedTuple):
    """Rounds of one shape cost about the same."""

    sequences: int
    rows: int
    chain: int = 0  # the length of the head's chain
    overlaps: bool = True


@dataclass(frozen=True, slots=True)
class CostTable:
    """Seconds. Only their ratios matter."""

    steps: Sequence[float]  # by the number of rows. Drafts never make a step longer than the table
    drafts: Sequence[float]  # for one link of the head's chain, by the number of sequences

    @classmethod
    def guess(cls, most_rows: int) -> Self:
        counts = range(most_rows + 1)
        return cls([1 + _GUESSED_ROW * (rows - 1) for rows in counts], [_GUESSED_DRAFT for _ in counts])

    def seconds(self, shape: RoundShape) -> float:
        seconds = self.steps[shape.rows] + shape.chain * self.drafts[shape.sequences]
        return seconds if shape.overlaps else seconds + HOST_SECONDS


def time_costs(
    backend: Backend, capacity: Capacity, vocabulary: int, clock: Callable[[], float], *, head: bool
) -> CostTable:
    """Run real steps and chains on random tokens. They overwrite slots and pages, which must still be unused.

    A step's time jumps where a bucket starts, and then grows with the experts of its real rows. So both ends of each
    bucket are timed.
    """
    rng, window = np.random.default_rng(0), 1 + capacity.drafts
    most_rows = min(capacity.graph_rows, capacity.sequences * window)

    def span(slot: int, rows: int) -> Span:
        tokens = rng.integers(vocabulary, size=rows).tolist()
        sampling = [SamplingParams(draft=token) for token in (*tokens[1:], -1)]
        return Span(tokens, 0, np.array([slot % capacity.pages], np.int32), sampling, slot, rows - 1)

    def step(rows: int) -> None:
        spans = [span(slot, min(window, rows - first)) for slot, first in enumerate(range(0, rows, window))]
        backend.sample(backend.launch(spans), spans).result()

    def chain(sequences: int) -> None:
        backend.draft([span(slot, 1) for slot in range(sequences)], capacity.drafts).result()

    def quickest(work: Callable[[], None]) -> float:
        times = [clock()]
        for _ in range(_TIMINGS):
            work()
            times.append(clock())
        return float(np.diff(times).min())

    steps: dict[int, float] = {}
    drafts = {1: 0.0}
    with backend.uncounted():
        deadline = clock() + _TIMING_SECONDS
        for rows in _bucket_ends(capacity.buckets, most_rows):
            if len(steps) < 2 or clock() < deadline:
                steps[rows] = quickest(partial(step, rows))
        steps[1] = min(steps[1], quickest(partial(step, 1)))  # again, now that the GPU and its expert cache are warm
        if head:
            counts = _bucket_ends(capacity.chain_buckets, min(capacity.sequences, most_rows // 2))
            drafts = {count: quickest(partial(chain, count)) / capacity.drafts for count in counts}
    return CostTable(_filled(steps, most_rows), _filled(drafts, most_rows))


def _bucket_ends(buckets: Sequence[int], most: int) -> list[int]:
    return sorted({1, *(min(bucket + more, most) for bucket in buckets for more in (0, 1))})


def _filled(timed: dict[int, float], most: int) -> list[float]:
    """A time for every count from 0 to `most`. One that exceeds a larger count's was disturbed, and is lowered."""
    counts, times = list(timed), list(accumulate(reversed(timed.values()), min))[::-1]
    if 1 < counts[-1] < most:
        times.append(times[0] + (times[-1] - times[0]) * (most - 1) / (counts[-1] - 1))
        counts.append(most)
    return [float(seconds) for seconds in np.interp(range(most + 1), counts, times)]


class Costs:
    """The table, with a factor for each shape that has been compared with another.

    All rounds slow down as contexts grow, and speed up as an expert cache warms. So times are only compared across a
    change of shape, where both sides ran under the same conditions.
    """

    def __init__(self, table: CostTable) -> None:
        self.table = table
        self.factors: dict[RoundShape, float] = {}
        self._samples: dict[RoundShape, deque[float]] = {}  # of each factor
        self._paces: deque[float] = deque(maxlen=_REMEMBERED)  # the latest rounds' times, over their estimates
        self._shape: RoundShape | None = None
        self._to_compare = 0

    def estimate(self, shape: RoundShape) -> float:
        return self.table.seconds(shape) * self.factors.get(shape, 1)

    def add(self, shape: RoundShape | None, seconds: float) -> None:
        """Every step, in order. One that is no round of decoding has no shape."""
        before, self._shape = self._shape, shape
        if not (shape and before and shape.sequences == before.sequences < len(self.table.steps) and seconds > 0):
            self._paces.clear()
            self._to_compare = 0
        elif shape != before:  # not timed, since the round before did not launch it early
            self._to_compare = _COMPARED if len(self._paces) >= _COMPARED else 0
        elif self._to_compare:
            self._to_compare -= 1
            samples = self._samples.setdefault(shape, deque([1.0], _REMEMBERED))
            samples.append(seconds / median(self._paces) / self.table.seconds(shape))
            if len(samples) > _COMPARED:
                self.factors[shape] = median(samples)
        else:
            self._paces.append(seconds / self.estimate(shape))
