"""Chooses the drafts of a whole step, for the most tokens a second. In `match` mode nothing here can change a token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from strata.spec.costs import HOST_SECONDS, Costs, CostTable, RoundShape

_MEMORY = 64  # the drafts that an acceptance rate averages over
_LOYALTY = 1.03  # another length of chain must be so much faster, since a change wastes what was launched early
_TRIAL_ROUNDS = 5  # the first may be in flight already, and the next is not timed
_TRIAL_SHARE = 0.006  # of the time, which trials may lose
_LEAST_LOSS = 0.05  # of a trial's time is counted as lost, however good it looks
_BENEFIT_OF_DOUBT = 1.15  # in picking a trial, for a shape that only the table knows


@dataclass(slots=True)
class Acceptance:
    """A moving average of how often a draft is right if those before it are. It rests on `weight` drafts."""

    rate: float = 0.0
    weight: int = 0

    def add(self, accepted: int, tested: int) -> None:
        if tested:
            self.weight = min(self.weight + tested, _MEMORY)
            self.rate += (accepted - tested * self.rate) / self.weight


class Prospect(NamedTuple):
    """The most drafts that one sequence can get from each drafter, and their acceptance rates."""

    from_head: int
    head_rate: float
    from_lookup: int
    lookup_rate: float


class Option(NamedTuple):
    """A way to run a round: each sequence's number of drafts from either drafter, and the tokens to expect in all."""

    shape: RoundShape
    tokens: float
    from_head: Sequence[int]
    from_lookup: Sequence[int]


class Policy:
    """Takes the fastest option. Its estimates of the others would never improve, so now and then one gets a trial."""

    def __init__(self, table: CostTable) -> None:
        self.costs = Costs(table)
        self._chain = 0  # of the last option that was taken on its merits
        self._savings = 0.0  # the time that the next trial may lose
        self._trial: list[RoundShape] = []  # its rounds that are still to come
        self._trials = 0

    def choose(self, prospects: Sequence[Prospect]) -> Option:
        plain, *drafted = _options(prospects)
        drafted = [option for option in drafted if option.shape.rows < len(self.costs.table.steps)]
        if not drafted:
            return plain
        options = [plain, *drafted]
        if self._trial:
            shape = self._trial.pop()
            if tried := next((option for option in options if option.shape == shape), None):
                return tried
        best = max(options, key=self._merit)
        self._chain = best.shape.chain
        self._save_for_trial(best, [option for option in options if option is not best])
        return best

    def _speed(self, option: Option) -> float:
        return option.tokens / self.costs.estimate(option.shape)

    def _merit(self, option: Option) -> float:
        return self._speed(option) * (_LOYALTY if option.shape.chain == self._chain else 1)

    def _promise(self, option: Option) -> float:
        return self._speed(option) * (1 if option.shape in self.costs.factors else _BENEFIT_OF_DOUBT)

    def _save_for_trial(self, best: Option, rivals: list[Option]) -> None:
        """The further a rival is behind, the longer it waits."""
        if not best.shape.chain:  # an idle head goes first, since only a trial can show that it has become right
            rivals = [option for option in rivals if option.shape.chain] or rivals
        elif self._trials % 2 == 0:  # in case drafts are really slower than none
            rivals = [option for option in rivals if option.shape.rows == option.shape.sequences]
        rival = max(rivals, key=self._promise)
        loss = max(1 - self._speed(rival) / self._speed(best), _LEAST_LOSS)
        self._savings += _TRIAL_SHARE * self.costs.estimate(best.shape)
        if self._savings >= _TRIAL_ROUNDS * loss * self.costs.estimate(rival.shape) + HOST_SECONDS:
            self._savings, self._trial = 0.0, [rival.shape] * _TRIAL_ROUNDS
            self._trials += 1


def _options(prospects: Sequence[Prospect]) -> Iterator[Option]:
    """First the plain step."""
    count = len(prospects)
    none = [0] * count
    yield Option(RoundShape(count, count), count, none, none)

    # The lookup alone, with one more draft each time: the likeliest to be accepted.
    chances = [
        (prospect.lookup_rate ** (1 + depth), index)
        for index, prospect in enumerate(prospects)
        for depth in range(prospect.from_lookup)
    ]
    tokens, from_lookup = float(count), none.copy()
    for rows, (chance, index) in enumerate(sorted(chances, reverse=True), count + 1):
        tokens += chance
        from_lookup[index] += 1
        yield Option(RoundShape(count, rows, overlaps=False), tokens, none, from_lookup.copy())

    # One chain of the head for all, which overlaps its verification, or for those who have no better lookup.
    prefer_lookup = [prospect.from_lookup > 0 and prospect.lookup_rate > prospect.head_rate for prospect in prospects]
    for length in range(1, 1 + max(prospect.from_head for prospect in prospects)):
        yield _with_chain(prospects, length, [False] * count)
        if any(prefer_lookup) and not all(prefer_lookup):
            yield _with_chain(prospects, length, prefer_lookup)


def _with_chain(prospects: Sequence[Prospect], length: int, look_up: Sequence[bool]) -> Option:
    tokens, from_head, from_lookup = 0.0, [], []
    for prospect, looks_up in zip(prospects, look_up, strict=True):
        from_head.append(0 if looks_up else min(length, prospect.from_head))
        from_lookup.append(min(length, prospect.from_lookup) if looks_up else 0)
        rate = prospect.lookup_rate if looks_up else prospect.head_rate
        for depth in range(1 + from_head[-1] + from_lookup[-1]):
            tokens += rate**depth
    rows = len(prospects) + sum(from_head) + sum(from_lookup)
    return Option(RoundShape(len(prospects), rows, length, min(from_head) == length), tokens, from_head, from_lookup)
