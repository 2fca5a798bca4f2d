"""Which tokens of which jobs make the next step, and who holds which pages. No choice here can reach a logit."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from strata.engine.job import Job
from strata.engine.plan import Plan
from strata.engine.prefixes import Match, PrefixCache
from strata.numerics import SEGMENT
from strata.ops import FEW_ROWS, LOGIT_ROWS, Backend

_SHARED_ROWS = 1024  # of prompts, in a step that answers wait for
_LONG_ROWS, _ANSWER_STEPS = 256, 8  # after so many rows of prompts, answers get so many steps to themselves


class Scheduler:
    """First come, first served. When pages run out, the youngest job gives its own up and resumes later."""

    def __init__(self, plan: Plan, backend: Callable[[], Backend]) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.step_rows = plan.capacity.step_rows
        self._plan = plan
        self._new_cache = partial(PrefixCache, plan.capacity.pages, plan.prompt_cache or 0, plan.state > 0, backend)
        self.cache = self._new_cache()
        self._answer_steps = 0

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def remove(self, job: Job, *, sound: bool = True) -> None:
        """The state of a job that is `sound` is offered to the prefix cache first."""
        with self._guarded():
            try:
                (self.running if job in self.running else self.waiting).remove(job)
                if job.begun:
                    job.cached, job.replay = job.cached + 1, 0
                if sound and job.cached > job.checkpointed + FEW_ROWS * (self._plan.state > 0):
                    self._checkpoint(job)
                for page in job.pages.tolist():
                    self.cache.pages.release(page)
            finally:
                job.unseat()

    def evict(self, job: Job, *, sound: bool = True) -> None:
        """Take a running job's pages, and put it first in the queue."""
        try:
            self.remove(job, sound=sound)
        finally:
            self.waiting.appendleft(job)

    def reset(self) -> None:
        """Forget every page and checkpoint. Running jobs are read again."""
        while self.running:
            self.waiting.appendleft(job := self.running.pop())
            job.unseat()
        self.cache = self._new_cache()

    def next_step(self) -> list[tuple[Job, int]]:
        """Jobs with the rows that each may use, drafts included. Answers go before prompts, so that they flow."""
        if begun := [(job, 1) for job in self.running if job.begun]:
            self._answer_steps = max(self._answer_steps - 1, 0)
            return begun
        with self._guarded():
            for job in self.running:  # evictions shorten the list only from this job on
                while job in self.running and not self._cover(job):
                    self.evict(self.running[-1])
            while self.waiting and len(self.running) < self._plan.capacity.sequences and self._admit(self.waiting[0]):
                pass

        step: list[tuple[Job, int]] = []
        rows, logit_rows = self.step_rows, LOGIT_ROWS
        for job in sorted(self.running, key=lambda job: not job.answering):
            room = min(rows, logit_rows) if job.request.logits else rows
            if job.answering:  # all of its window or nothing, or the load would reach its drafts
                count = (1 + job.window) * (job.window < room)
            elif step and step[0][0].answering:
                count = min(job.chunk, room, _SHARED_ROWS) * (not self._answer_steps)
            else:
                count = min(job.chunk, room)
            if count:
                step.append((job, count))
                rows, logit_rows = rows - count, logit_rows - count * job.request.logits
        read = sum(count for job, count in step if not job.answering)
        self._answer_steps = _ANSWER_STEPS if read >= _LONG_ROWS else max(self._answer_steps - 1, 0)
        return step

    def can_go_onward(self, jobs: Sequence[Job]) -> bool:
        """Whether the step after one of these jobs would be the same jobs again, each reading the token it chose."""
        if len(jobs) < len(self.running) or (self.waiting and len(jobs) < self._plan.capacity.sequences):
            return False
        return all(job.can_go_onward and not self._due(job, job.cached + 1) for job in jobs)

    def stepped(self, job: Job) -> None:
        """After a running job's step: take a checkpoint where one was planned, or where the last is far behind."""
        if self._due(job, job.cached):
            with self._guarded():
                self._checkpoint(job)

    def _due(self, job: Job, cached: int) -> bool:
        return cached in job.stops or cached >= job.checkpointed + max(self._plan.capacity.step_rows, SEGMENT)

    def _caches(self, job: Job) -> bool:
        budget = self._plan.prompt_cache
        return budget is not None and budget >= self._plan.state and job.request.cache_prompt

    def _checkpoint(self, job: Job) -> None:
        if self._caches(job):
            self.cache.keep(job.request.cache_salt, job.tokens[: job.cached], job.pages.tolist(), job.slot, job.replay)
        job.checkpointed = job.cached

    def _admit(self, job: Job) -> bool:
        match = self.cache.find(job.request.cache_salt, job.tokens[: job.reusable]) if self._caches(job) else Match()
        if self.cache.cost(match, job.pages_needed) > self.cache.pages.spare:
            return False
        slot = min({*range(self._plan.capacity.sequences)} - {other.slot for other in self.running})
        self.running.append(self.waiting.popleft())
        job.start_clock()
        pages, replay = self.cache.resume(match, slot)
        job.seat(slot, pages, match.length, replay)
        if self._caches(job):
            job.stops = job.checkpoint_places(match.seen) if self._plan.state else [len(job.tokens)]
        return self._cover(job)

    def _cover(self, job: Job) -> bool:
        """Give the job pages for all its tokens and its next drafts, if there are enough."""
        missing = job.pages_needed - len(job.pages)
        if missing > self.cache.pages.spare:
            return False
        if missing > 0:
            job.pages = np.append(job.pages, [self.cache.take() for _ in range(missing)]).astype(np.int32)
        return True

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A copy that fails or is interrupted leaves the books half written."""
        try:
            yield
        except BaseException:
            self.reset()
            raise
