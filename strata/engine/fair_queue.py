"""The order in which sequences have a claim to slots and pages."""

from itertools import islice

from strata.engine.sequence import Sequence


class FairQueue:
    """Every unfinished sequence, running or not. Groups take turns: the first of each, then the second of each.

    A group goes to the back when its first sequence ends. So each group's turn comes, and none can starve.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self.groups: dict[int, dict[Sequence, None]] = {}
        self._ranks: dict[Sequence, int] | None = None

    def add(self, seq: Sequence) -> None:
        self.groups.setdefault(seq.group, {})[seq] = None
        self._ranks = None

    def remove(self, seq: Sequence) -> None:
        group = self.groups[seq.group]
        was_first = seq is next(iter(group))
        del group[seq]
        if was_first:
            del self.groups[seq.group]
            if group:
                self.groups[seq.group] = group
        self._ranks = None

    @property
    def ranks(self) -> dict[Sequence, int]:
        """The sequences in order, each with its rank. A group has no more sequences here than there are slots."""
        if self._ranks is None:
            turns = [turn for group in self.groups.values() for turn in enumerate(islice(group, self._slots))]
            turns.sort(key=lambda turn: turn[0])
            self._ranks = {seq: rank for rank, (_, seq) in enumerate(turns)}
        return self._ranks
