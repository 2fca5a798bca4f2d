"""Which tokens of which jobs make the next step, and who holds which pages. No choice here can reach a logit."""

from collections import deque

import numpy as np

from strata.engine.job import Job
from strata.numerics import SEGMENT
from strata.ops import LOGIT_ROWS, Capacity


class Scheduler:
    """First come, first served. When pages run out, the youngest job gives its own up and is later read again."""

    def __init__(self, capacity: Capacity) -> None:
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.free_pages = list(reversed(range(capacity.pages)))
        self.step_rows = capacity.step_rows
        self._sequences = capacity.sequences

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def remove(self, job: Job) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        self.free_pages += job.pages.tolist()
        job.pages, job.cached = job.pages[:0], 0

    def evict(self, job: Job) -> None:
        """Take a running job's pages, and put it first in the queue."""
        self.remove(job)
        self.waiting.appendleft(job)

    def next_step(self) -> list[tuple[Job, int]]:
        """Jobs with the number of tokens that each reads. Answers go before prompts, so that they keep flowing."""
        for job in self.running:  # evictions shorten the list only from this job on
            while job in self.running and not self._cover(job):
                self.evict(self.running[-1])
        while self.waiting and len(self.running) < self._sequences and self._cover(self.waiting[0]):
            self.waiting[0].slot = min({*range(self._sequences)} - {job.slot for job in self.running})
            self.running.append(self.waiting.popleft())

        step, rows, logit_rows = [], self.step_rows, LOGIT_ROWS
        for job in sorted(self.running, key=lambda job: job.unread > 1):
            if count := min(job.unread, rows, logit_rows if job.request.logits else rows):
                step.append((job, count))
                rows -= count
                logit_rows -= count * job.request.logits
        return step

    def _cover(self, job: Job) -> bool:
        """Give the job pages for all its tokens, if there are enough."""
        missing = -(-len(job.tokens) // SEGMENT) - len(job.pages)
        if missing > len(self.free_pages):
            return False
        if missing:
            job.pages = np.append(job.pages, [self.free_pages.pop() for _ in range(missing)]).astype(np.int32)
        return True
