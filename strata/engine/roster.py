"""Which jobs run and which wait: their slots, their pages, and their use of the prefix cache."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from strata.cache.prefix import Match, PrefixCache, common_length
from strata.engine.line import Line
from strata.engine.sequence import Job
from strata.memory.plan import Plan
from strata.numerics import PAGE_TOKENS
from strata.ops import Backend

_FEW_TOKENS = 16  # reading so many again is cheaper than a checkpoint of recurrent state, or than waiting for one
_BORROWER_TOKENS = 256  # a prompt up to this long may use pages that a longer one has yet to fill


@dataclass(frozen=True, slots=True)
class _Outlook:
    """What a waiting job needed when it was last looked up. It waits for a `leader` to read up to `fork`."""

    unread: int
    pages: int
    leader: Job | None = None
    fork: int = 0


class Roster:
    """A job's claim to pages depends only on those ahead of it in line, and it preempts those behind it to get them.

    So anyone may pass a job that waits for pages, and cannot keep it waiting. Pages are taken as they are filled.
    """

    def __init__(self, plan: Plan, backend: Callable[[], Backend]) -> None:
        self.running: dict[Job, None] = {}
        self.waiting: dict[Job, _Outlook | None] = {}
        self.newest_id = -1
        self._plan = plan
        self._slots = plan.capacity.sequences
        self._line = Line(self._slots)
        self._new_cache = partial(PrefixCache, plan.capacity.pages, plan.prompt_cache or 0, plan.state > 0, backend)
        self.cache = self._new_cache()

    def add(self, job: Job) -> None:
        self.newest_id = job.id
        self._line.add(job)
        self.waiting[job] = None

    def remove(self, job: Job, *, sound: bool = True) -> None:
        """For a job that has ended. Its state is offered to the prefix cache if it is `sound`."""
        try:
            if job in self.running:
                self.evict(job, sound=sound)
        finally:
            del self.waiting[job]
            self._line.remove(job)

    def evict(self, job: Job, *, sound: bool = True) -> None:
        """Preempt a running job: take its slot and its pages. It keeps its place in line."""
        with self.guarded():
            if job.begun:
                job.cached, job.replay = job.cached + 1, 0
            if sound and job.cached > job.checkpointed + (_FEW_TOKENS if self._plan.state else 0):
                self._checkpoint(job)
            for page in job.pages.tolist():
                self.cache.pages.release(page)
            self._unseat(job)

    def reset(self) -> None:
        """Forget every page and checkpoint. Running jobs are read again."""
        for job in [*self.running, *self.waiting]:
            self._unseat(job)
        self.cache = self._new_cache()

    def readers(self) -> list[Job]:
        """In the order of the line, the jobs that have a prompt to read. Those that wait count if a slot may be had."""
        if self._slot_in_reach():
            return [job for job in self._line.places if not job.answering]
        return sorted((job for job in self.running if not job.answering), key=self._line.places.__getitem__)

    def unread(self, job: Job) -> int:
        """How many tokens a job has left to read. For one that waits, this is an estimate."""
        return job.length - job.cached if job in self.running else self._outlook(job).unread

    def follows(self, job: Job) -> bool:
        """Whether a job waits for another to read the opening that they share."""
        return self._outlook(job).leader is not None

    def may_pass(self, job: Job) -> bool:
        """Whether a waiting job seems to fit in the pages that no other needs. This is quicker than `admit`."""
        outlook = self._outlook(job)
        if outlook.leader or outlook.pages > self.cache.pages.spare:
            return False
        return outlook.pages + _promised([*self.running], outlook.unread) <= self.cache.pages.spare

    def admit(self, job: Job, longest: int) -> bool:
        """Start a waiting job, if it can have a slot and its pages, and has at most `longest` tokens to read."""
        while True:
            full = len(self.running) == self._slots
            if full and not self._slot_donor(job):
                return False
            match, outlook = self._look_up(job)
            if outlook.leader or outlook.unread > longest or not self._fits(job, match):
                return False
            if full and (donor := self._slot_donor(job)):
                self.evict(donor)
            elif self.cache.cost(match, _pages_for(match.length)) > self.cache.pages.spare:
                self.evict(self._last_in_line())
            else:
                break

        slot = min({*range(self._slots)} - {other.slot for other in self.running})
        job.start_clock()
        pages, replay = self.cache.resume(match, slot)
        job.seat(slot, pages, match.length, replay)
        self.running[job] = None
        del self.waiting[job]
        if self._caches(job):
            job.stops = job.checkpoint_places(match.seen) if self._plan.state else [job.length]
        return True

    def cover(self, job: Job, tokens: int) -> bool:
        """Give a running job the pages for so many tokens. False if it had to give up its own instead."""
        missing = _pages_for(tokens) - len(job.pages)
        while missing > self.cache.pages.spare:
            self.evict(last := self._last_in_line())
            if last is job:
                return False
        if missing > 0:
            job.pages = np.append(job.pages, [self.cache.take() for _ in range(missing)]).astype(np.int32)
        return True

    def prepare_onward(self, jobs: Sequence[Job]) -> bool:
        """Whether the step after one of these jobs can be the same jobs again, each reading the token it chose.

        If so, they are given the pages for that token now. Only spare pages are used, so no job is preempted.
        """
        if len(jobs) < len(self.running) or self._slot_in_reach():
            return False
        if not all(job.can_go_onward and not self._due(job, job.cached + 1) for job in jobs):
            return False
        full = [job for job in jobs if _pages_for(job.length + 1) > len(job.pages)]
        if len(full) > self.cache.pages.spare:
            return False
        for job in full:
            with self.guarded():
                self.cover(job, job.length + 1)
        return True

    def stepped(self, job: Job) -> None:
        """After a running job's step: take a checkpoint where one was planned, or where the last is far behind."""
        if self._due(job, job.cached):
            with self.guarded():
                self._checkpoint(job)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """A copy that fails or is interrupted leaves the books half written."""
        try:
            yield
        except BaseException:
            self.reset()
            raise

    def _unseat(self, job: Job) -> None:
        self.running.pop(job, None)
        self.waiting[job] = None
        job.unseat()

    def _last_in_line(self) -> Job:
        return max(self.running, key=self._line.places.__getitem__)

    def _slot_in_reach(self) -> bool:
        """Whether any waiting job could have a slot."""
        if not self.waiting or len(self.running) < self._slots:
            return bool(self.waiting)
        held = Counter(job.group for job in self.running)
        most = max(held.values())
        return most > 1 and any(held[group] < min(len(jobs), most - 1) for group, jobs in self._line.groups.items())

    def _slot_donor(self, job: Job) -> Job | None:
        """Groups share the slots evenly: one that holds two more than this job's gives up its last."""
        held = Counter(other.group for other in self.running)
        donor = max(self.running, key=lambda other: (held[other.group], self._line.places[other]))
        return donor if held[donor.group] > held[job.group] + 1 else None

    def _fits(self, job: Job, match: Match) -> bool:
        """Whether the jobs ahead of this one leave it enough pages."""
        places = self._line.places
        ahead = [other for other in self.running if places[other] < places[job]]
        held = {page for other in ahead for page in other.pages.tolist()}
        needed = job.pages_needed - sum(node.page in held for node in match.shared)
        return len(held) + _promised(ahead, job.length - match.length) + needed <= self._plan.capacity.pages

    def _outlook(self, job: Job) -> _Outlook:
        """As last looked up, unless its leader has since arrived or left."""
        outlook = self.waiting[job]
        if outlook and (not outlook.leader or outlook.leader.heads_for(outlook.fork)):
            return outlook
        return self._look_up(job)[1]

    def _look_up(self, job: Job) -> tuple[Match, _Outlook]:
        match, leader, fork = Match(), None, 0
        if self._caches(job):
            match = self.cache.find(job.request.cache_salt, job.tokens[: job.reusable])
            leader, fork = self._leader(job, match)
        outlook = _Outlook(job.length - match.length, self.cache.cost(match, job.pages_needed), leader, fork)
        self.waiting[job] = outlook
        return match, outlook

    def _leader(self, job: Job, match: Match) -> tuple[Job | None, int]:
        """A running job that is about to read most of what this one would, and where it will leave a checkpoint."""
        for other in self.running:
            if other.answering or other.request.cache_salt != job.request.cache_salt or not self._caches(other):
                continue
            shared = min(common_length(job.tokens, other.tokens), job.reusable)
            if shared - match.length <= max(_FEW_TOKENS, job.length - shared):
                continue
            reach = shared if self._plan.state else shared + PAGE_TOKENS  # only recurrent state cannot be cut back
            fork = max((stop for stop in other.stops if shared - PAGE_TOKENS < stop <= reach), default=shared)
            if fork > other.cached:
                if fork not in other.stops:
                    other.stops.append(fork)
                return other, fork
        return None, 0

    def _due(self, job: Job, cached: int) -> bool:
        return cached in job.stops or cached >= job.checkpointed + max(self._plan.capacity.step_rows, PAGE_TOKENS)

    def _caches(self, job: Job) -> bool:
        budget = self._plan.prompt_cache
        return budget is not None and budget >= self._plan.state and job.request.cache_prompt

    def _checkpoint(self, job: Job) -> None:
        if self._caches(job):
            self.cache.keep(job.request.cache_salt, job.tokens[: job.cached], job.pages.tolist(), job.slot, job.replay)
        job.checkpointed = job.cached


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _promised(jobs: Sequence[Job], unread: int) -> int:
    """The pages that these jobs have yet to fill, and that a job with so much to read must leave to them."""
    return sum(max(job.pages_needed - len(job.pages), 0) for job in jobs) if unread > _BORROWER_TOKENS else 0
