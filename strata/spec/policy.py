"""How often drafts are accepted, and what they cost. In `match` mode nothing here can change a token."""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from statistics import linear_regression, median_low

MAX_VERIFY_ROWS = 32  # drafts never make a step longer than this, so that a GPU replays it as a graph

_DECAY = 0.9  # of a request's acceptance, from one round to the next
_PRIOR_DRAFTS = 2.0  # what other requests' acceptance counts for
_SAMPLES, _LEAST_SAMPLES = 9, 3  # a median of three already ignores one slow step
_PLAIN_EVERY = 128  # steps
_STALE_AFTER = 256  # steps. A number of drafts that was slow once is avoided, so only forgetting corrects its time
_FIRST_GUESS = 0.2, 0.05  # of what `Costs.relative` returns


@dataclass(slots=True)
class Acceptance:
    """Decaying counts of one drafter's accepted drafts, and of those `tested`: all up to the first wrong one."""

    accepted: float = 0.0
    tested: float = 0.0

    def add(self, accepted: int, tested: int, decay: float = _DECAY) -> None:
        self.accepted, self.tested = self.accepted * decay + accepted, self.tested * decay + tested

    def rate(self, prior: float) -> float:
        return (self.accepted + prior * _PRIOR_DRAFTS) / (self.tested + _PRIOR_DRAFTS)


def best_length(rate: float, cost: float, most: int) -> tuple[float, int]:
    """The best speed relative to plain decoding, and its number of drafts, if a draft costs `cost` plain steps."""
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
        self._last: dict[int, int] = {}  # by the number of drafts: the count at its latest step

    @property
    def wants_plain(self) -> bool:
        """Whether the next round should go without drafts, to measure what the others are compared with."""
        return len(self._steps[0]) < _LEAST_SAMPLES or self._count - self._last[0] >= _PLAIN_EVERY

    def add_step(self, drafts: int, seconds: float) -> None:
        self._steps[drafts].append(seconds)
        self._last[drafts] = self._count = self._count + 1
        for stale in [count for count, last in self._last.items() if self._count - last > _STALE_AFTER]:
            del self._steps[stale], self._last[stale]

    def add_head(self, seconds: float) -> None:
        """For one draft of each sequence."""
        self._head.append(seconds)

    def relative(self, sequences: int) -> tuple[float, float]:
        """In plain steps: verifying one more draft of each sequence, and having the head make them."""
        times = {drafts: median_low(seen) for drafts, seen in self._steps.items() if len(seen) >= _LEAST_SAMPLES}
        row, head = _FIRST_GUESS
        if (plain := times.get(0, 0)) > 0:
            if len(times) > 1:
                extra = [seconds / plain - 1 for seconds in times.values()]
                slope = linear_regression([*times], extra, proportional=True).slope
                row = min(max(slope * sequences, 0.02), 0.9)  # below 1, so that a sure draft can correct a slow spell
            if len(self._head) >= _LEAST_SAMPLES:
                head = min(max(median_low(self._head) / plain, 0), 1)
        return row, head
