"""What drafts are worth and what they cost. In `match` mode nothing here can reach a token."""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from statistics import linear_regression, median_low

MAX_VERIFY_ROWS = 32  # drafts never make a step longer than this, so that a GPU replays it as a graph

_MEMORY = 0.9  # of a request's acceptance, from one round to the next
_PRIOR_DRAFTS = 2.0  # what other requests' acceptance counts for
_SAMPLES, _LEAST_SAMPLES = 9, 3  # a median of three already ignores one slow step
_PLAIN_EVERY = 128
_STALE_AFTER = 256  # steps. A shape that was dear once is not run again, so nothing else would correct its time
_FIRST_GUESS = 0.2, 0.05


@dataclass(slots=True)
class Acceptance:
    """A fading count of one drafter's drafts that were kept, among those whose predecessors were."""

    kept: float = 0.0
    judged: float = 0.0

    def add(self, kept: int, judged: int, memory: float = _MEMORY) -> None:
        self.kept, self.judged = self.kept * memory + kept, self.judged * memory + judged

    def rate(self, prior: float) -> float:
        return (self.kept + prior * _PRIOR_DRAFTS) / (self.judged + _PRIOR_DRAFTS)


def best_length(rate: float, cost: float, most: int) -> tuple[float, int]:
    """The most tokens for a plain step's time, and the number of drafts that gives them, if each costs `cost` steps."""
    best, tokens = (1.0, 0), 1.0
    for length in range(1, most + 1):
        tokens += rate**length
        if (speed := tokens / (1 + cost * length)) > best[0]:
            best = speed, length
    return best


class Costs:
    """Measured times of the rounds of one number of sequences. Expert misses are part of them."""

    def __init__(self) -> None:
        self._steps: defaultdict[int, deque[float]] = defaultdict(partial(deque, maxlen=_SAMPLES))
        self._head: deque[float] = deque(maxlen=_SAMPLES)
        self._count = 0
        self._last: dict[int, int] = {}  # the count at each shape's latest step

    @property
    def wants_plain(self) -> bool:
        """Whether the next round should go without drafts, to measure what the others are compared with."""
        return len(self._steps[0]) < _LEAST_SAMPLES or self._count - self._last[0] >= _PLAIN_EVERY

    def add_step(self, drafts: int, seconds: float) -> None:
        self._steps[drafts].append(seconds)
        self._last[drafts] = self._count = self._count + 1
        for stale in [own for own, last in self._last.items() if self._count - last > _STALE_AFTER]:
            del self._steps[stale], self._last[stale]

    def add_head(self, seconds: float) -> None:
        """For one draft of each sequence."""
        self._head.append(seconds)

    def relative(self, sequences: int) -> tuple[float, float]:
        """In plain steps: verifying one more draft of each sequence, and having the head make them."""
        times = {drafts: median_low(own) for drafts, own in self._steps.items() if len(own) >= _LEAST_SAMPLES}
        row, head = _FIRST_GUESS
        if (plain := times.get(0, 0)) > 0:
            if len(times) > 1:
                slope = linear_regression(
                    [*times], [own / plain - 1 for own in times.values()], proportional=True
                ).slope
                row = min(max(slope * sequences, 0.02), 0.9)  # below 1, so that a sure draft can correct a slow spell
            if len(self._head) >= _LEAST_SAMPLES:
                head = min(max(median_low(self._head) / plain, 0), 1)
        return row, head
