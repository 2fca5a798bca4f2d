"""The order in which sequences have a claim to slots and pages."""

from collections import OrderedDict
from itertools import islice

from strata.engine.sequence import Sequence

WAITING_GROUPS = 1024  # that take turns, beyond one for each slot. Choosing a step takes time for each of them


class FairQueue:
    """Every unfinished sequence, running or not. Groups take turns: the first of each, then the second of each.

    A group goes to the back when its first sequence ends. So each group's turn comes, and none can starve.
    Where there are too many groups, the later ones join as others end.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self.groups: dict[int, dict[Sequence, None]] = {}
        self._backlog: OrderedDict[int, dict[Sequence, None]] = OrderedDict()
        self._ranks: dict[Sequence, int] | None = None

    def add(self, seq: Sequence) -> None:
        joins = seq.group in self.groups or len(self.groups) < self._slots + WAITING_GROUPS
        (self.groups if joins else self._backlog).setdefault(seq.group, {})[seq] = None
        self._ranks = None

    def remove(self, seq: Sequence) -> None:
        groups = self.groups if seq.group in self.groups else self._backlog
        group = groups[seq.group]
        was_first = seq is next(iter(group))
        del group[seq]
        if was_first:
            del groups[seq.group]
            if group:
                groups[seq.group] = group
            elif self._backlog and groups is self.groups:
                self.groups.update([self._backlog.popitem(last=False)])
        self._ranks = None

    @property
    def ranks(self) -> dict[Sequence, int]:
        """The sequences in order, each with its rank. A group has no more sequences here than there are slots."""
        if self._ranks is None:
            turns = [turn for group in self.groups.values() for turn in enumerate(islice(group, self._slots))]
            turns.sort(key=lambda turn: turn[0])
            self._ranks = {seq: rank for rank, (_, seq) in enumerate(turns)}
        return self._ranks
