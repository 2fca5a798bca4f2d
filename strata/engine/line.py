"""The order in which jobs have a claim to slots and pages."""

from itertools import islice

from strata.engine.sequence import Job


class Line:
    """Every unfinished job, running or not. Groups take turns: first the first job of each, then the second of each.

    A group goes to the back when its first job ends. So no job is ever overtaken in its own turn, and none can starve.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self.groups: dict[int, dict[Job, None]] = {}
        self._places: dict[Job, int] | None = None

    def add(self, job: Job) -> None:
        self.groups.setdefault(job.group, {})[job] = None
        self._places = None

    def remove(self, job: Job) -> None:
        group = self.groups[job.group]
        was_first = job is next(iter(group))
        del group[job]
        if was_first:
            del self.groups[job.group]
            if group:
                self.groups[job.group] = group
        self._places = None

    @property
    def places(self) -> dict[Job, int]:
        """The jobs in order, each with its place. A group has no more jobs here than there are slots."""
        if self._places is None:
            turns = [turn for group in self.groups.values() for turn in enumerate(islice(group, self._slots))]
            turns.sort(key=lambda turn: turn[0])
            self._places = {job: place for place, (_, job) in enumerate(turns)}
        return self._places
